"""Procedural tasks with exact answers, each in levels of difficulty."""
