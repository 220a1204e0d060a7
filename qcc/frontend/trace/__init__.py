"""Traces a Python function into a graph, by calling it on tensors that record."""
