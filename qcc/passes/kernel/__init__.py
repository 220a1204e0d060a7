"""Passes on kernels: parallel loops around a scalar body, still on tensors."""
