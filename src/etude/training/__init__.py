"""The training loop, the trainer's state, and the collectors that give each step its groups."""
