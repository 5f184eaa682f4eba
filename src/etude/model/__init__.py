"""The forward pass: loading, packing, shared-prefix attention and log-probs."""
