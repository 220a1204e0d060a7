"""From the `vec` dialect to LLVM IR, and from that to machine code."""
