"""The run folder, and everything that reads or writes it. Nothing here imports torch."""
