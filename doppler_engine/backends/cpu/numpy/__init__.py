"""`kernels=numpy`: a plain fallback for machines without LLVM, on weights in float32."""
