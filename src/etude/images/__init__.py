"""Finds, checks and decodes image files, without importing torch."""
