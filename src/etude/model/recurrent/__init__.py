"""Layers that carry a state from token to token in place of attention. They serve CPUs and GPUs alike."""
