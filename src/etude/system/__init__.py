"""Provides worker processes, loading of the user's code, text files, HTTP, the hub, folders and seeds."""
