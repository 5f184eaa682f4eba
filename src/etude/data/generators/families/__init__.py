"""Generates procedural tasks with exact answers, in levels of difficulty."""
