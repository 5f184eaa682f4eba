"""Defines the frozen tree of settings that YAML files, the command line and Python all share."""
