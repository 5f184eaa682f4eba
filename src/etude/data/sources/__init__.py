"""Chooses the tasks of each step."""
