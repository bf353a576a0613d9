"""The CUDA driver. It runs the WGSL kernels, translated, and those of kernels/cuda/ for tensor cores."""
