"""Small kernels in C for CPUs, each beside the plain torch that it must equal, and that runs wherever it cannot."""
