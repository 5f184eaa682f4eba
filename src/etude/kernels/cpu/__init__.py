"""Small CPU kernels in C. Each has a plain torch equivalent that it must match, and that serves as its fallback."""
