"""Utilities that are not particular to a compiler: errors, files, aligned memory, progress."""
