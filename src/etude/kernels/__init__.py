"""Kernels for the CPU and for CUDA. Each stands beside the plain torch that it must equal."""
