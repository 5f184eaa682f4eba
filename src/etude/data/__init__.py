"""Reads and makes the tasks that a run trains on."""
