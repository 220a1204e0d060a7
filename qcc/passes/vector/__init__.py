"""Passes on one thread's vectors."""
