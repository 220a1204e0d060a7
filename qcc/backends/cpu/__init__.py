"""The CPU back end: kernels, their workers, and a program's entry points."""
