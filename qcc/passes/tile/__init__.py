"""Passes on buffers and tiles."""
