"""Takes a source and its options through the passes to machine code, and caches that."""
