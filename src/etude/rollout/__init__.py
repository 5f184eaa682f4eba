"""Rolls tasks out as episodes of one turn or of several."""
