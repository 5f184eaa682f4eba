"""Images as files: finding them, checking them, and decoding them as a person sees them. No torch."""
