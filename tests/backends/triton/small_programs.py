"""What the tests of single operations share."""

import numpy as np

from headlong.backends.executor import Step
from headlong.core.batch import GIVEN, SequenceRows
from headlong.models import operations as op

ANY_KV = [op.KVShape(1, 2)]


def stored(weights, dtype):
    return (weights.view(np.uint32) >> 16 if dtype is np.uint16 else weights).astype(dtype)


def random_blocks(blocks, rows, inputs, seed=0):
    """Any codes and small scales, under factors that give weights of about one size."""
    rng, count = np.random.default_rng(seed), inputs // blocks.weights
    raw = rng.integers(0, 256, (rows, count, blocks.bytes), np.uint8)
    if blocks.name == "MXFP4":
        raw[..., 0] = rng.integers(120, 124, (rows, count))
    else:
        start = 208 if blocks.name == "Q6_K" else 0
        factors = 2 if blocks.name in ("Q5_1", "Q4_K", "Q5_K") else 1
        values = rng.standard_normal((rows, count, factors)) / blocks.weights**1.5
        raw[..., start : start + 2 * factors] = values.astype(np.float16).view(np.uint8)
    return raw.view(blocks.dtype)[..., 0]


def chain(count, first=0):
    """Rows that follow the slots before them."""
    own, end = range(first, first + count), first + count
    prefixes = [position + 1 for position in own]
    return SequenceRows(
        None, [GIVEN] * count, own, own, range(end), prefixes, [()] * count, (), count
    )


def as_steps(operations):
    return [one if type(one) is Step else Step(one) for one in operations]


def runner(executor, steps, cache=None):
    program = executor.compile(as_steps(steps), cache or executor.kv_cache(ANY_KV, "full"))
    return lambda *given: {name: executor.to_host(one) for name, one in program(*given).items()}


def assert_close(found, expected, tolerance):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())
