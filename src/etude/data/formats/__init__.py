"""Turns a row into a task, whichever trainer's layout it has."""
