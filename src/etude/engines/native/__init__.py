"""The fast engine: each prompt is prefilled once, and its keys and values are held once for all its samples."""
