"""`kernels=compiled`: the heavy ops as machine code for this CPU, built through LLVM when a model loads."""
