"""Pure functions: advantages, losses, KL estimates and token weights."""
