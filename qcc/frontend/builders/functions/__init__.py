"""Pointwise functions that are formulas of those that the IR has."""
