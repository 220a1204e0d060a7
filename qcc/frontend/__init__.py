"""Traces a Python function into a graph of plain data, and emits that as `qcc` IR."""
