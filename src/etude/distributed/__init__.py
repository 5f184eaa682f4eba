"""Several processes as one run. Each has all of the small state, and only the heavy work is divided."""
