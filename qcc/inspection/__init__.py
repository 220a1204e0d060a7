"""Shows what the compiler did, whether the result is right, and how fast it is."""
