"""The sampler's noise, written out in NumPy. Seeded answers must stay as they are."""

import numpy as np

GOLDEN = 0x9E3779B97F4A7C15


def scramble(words):
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def gumbel_noise(seed, position, tokens):
    key = scramble(np.array([(seed + GOLDEN) % 2**64], np.uint64))
    key = scramble(key + np.uint64((position + 1) * GOLDEN % 2**64))
    words = scramble(key + (tokens.astype(np.uint64) + np.uint64(1)) * np.uint64(GOLDEN))
    return -np.log(-np.log(((words >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52))
