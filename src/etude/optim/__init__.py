"""How fast the weights move."""
