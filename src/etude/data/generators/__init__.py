"""Tasks that are made during a run, from how the earlier ones went."""
