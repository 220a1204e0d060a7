"""Builds the LLVM IR that CPUs and GPUs have in common, and runs LLVM's code generator."""
