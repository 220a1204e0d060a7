"""Builds the operators on tensors that have a scale for each block."""
