"""The engine for CPUs, with a dense cache in which a prompt is held once for all its samples. MPS uses it too."""
