"""One frozen tree of settings, for YAML, the command line and Python alike."""
