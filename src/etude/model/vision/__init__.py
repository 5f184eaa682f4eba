"""What a model that reads images needs beyond one that reads text."""
