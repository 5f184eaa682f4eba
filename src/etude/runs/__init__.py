"""The run folder, and everything that reads or writes it. No torch."""
