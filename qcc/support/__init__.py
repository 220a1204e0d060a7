"""Errors, files, aligned memory and progress: what is not particular to a compiler."""
