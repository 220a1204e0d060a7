"""Builds graph ops with NumPy's semantics. The tracer and the importers share these."""
