"""Native code: the CPU extension and the CUDA kernels."""
