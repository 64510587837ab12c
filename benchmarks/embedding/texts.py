"""Ordinary English that every Python has."""

import random
from pydoc_data.topics import topics

WORDS = " ".join(topics.values()).split()


def texts_of_about(words, count):
    """Stretches of Python's reference manual, with log-normal lengths around a median."""
    rng = random.Random(words)
    lengths = [min(150, 1 + int(words * rng.lognormvariate(0, 0.8))) for _ in range(count)]
    starts = [rng.randrange(len(WORDS) - length) for length in lengths]
    return [" ".join(WORDS[at : at + n]) for at, n in zip(starts, lengths, strict=True)]
