"""The forward pass of the fast families on a GPU, made of `kernels/ops.py` and matrix products."""
