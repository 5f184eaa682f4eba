"""Collects the groups that a run learns from."""
