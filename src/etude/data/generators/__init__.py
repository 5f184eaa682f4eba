"""Generates tasks during a run, guided by the results of earlier ones."""
