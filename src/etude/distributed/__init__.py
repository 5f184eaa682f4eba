"""Runs several processes as one run. Each rank holds all of the small state, and only the heavy work is divided."""
