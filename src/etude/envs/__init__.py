"""Runs the tools and environments that respond to a model's turns."""
