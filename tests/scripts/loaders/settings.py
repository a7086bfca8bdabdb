"""A module that `epochs.py` changes."""

SHIFT = 0


def shift():
    return SHIFT
