"""Reads and generates the tasks that a run trains on."""
