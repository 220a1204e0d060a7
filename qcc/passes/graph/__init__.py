"""Passes on graph ops, which work on whole tensors."""
