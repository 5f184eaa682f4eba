"""What answers a model's turn: tools, and environments."""
