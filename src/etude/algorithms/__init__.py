"""Each algorithm wires objectives to a learner."""
