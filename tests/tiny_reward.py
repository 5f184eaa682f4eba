"""The tiny runs' reward. Every run reads and hashes its reward's file with all that it imports, so this one is bare."""


def digits(reply, task):
    """Easy to learn, and seldom the same for a whole group."""
    return sum(character.isdigit() for character in reply) / 6
