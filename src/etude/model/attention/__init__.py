"""Attention over a pack of groups, with a file for each back end."""
