"""The engine for CUDA: a paged cache, and decoding steps that are replayed as CUDA graphs."""
