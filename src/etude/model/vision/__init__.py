"""The parts of a vision-language model that a text model does not need."""
