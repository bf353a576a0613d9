"""`kernels=numpy`: the heavy ops in NumPy alone, on weights in float32."""
