"""The back ends lower the `vec` dialect to LLVM IR, and that to machine code."""
