"""Links CPU objects into this process, and calls them on a thread pool."""
