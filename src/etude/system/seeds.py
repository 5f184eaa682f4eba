"""Derives the seed of every random draw from the run's seed and a place in the run, never from global state."""

import hashlib


def derive_seed(*place: int | str) -> int:
    """Returns a 63-bit seed that depends on each part of `place` and on their order, and is the same on any machine."""
    digest = hashlib.blake2b(repr(place).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
