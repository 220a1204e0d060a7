"""The IR: the `qcc`, `tile` and `vec` dialects, and the means to build, read and check it."""
