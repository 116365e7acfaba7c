"""Convolve and Scan, against plain NumPy and against other walks."""

from dataclasses import replace

import numpy as np
import pytest
from backends.numpy_executor import NumpyExecutor
from backends.triton.small_programs import ANY_KV, assert_close, chain, runner

from headlong.backends.executor import FORK, NONE, ZEROS, Output, Walks
from headlong.backends.triton import recurrence
from headlong.models import operations as op

GIVEN = op.Buffer(80)


def convolution(normal, taps, **settings):
    return op.Convolve(GIVEN.columns(3, 40), op.Buffer(40), normal(taps, 40), 0, **settings)


def scan(normal, **settings):
    """Four heads on two keys, with states of 6 x 11."""
    inputs = [GIVEN.columns(*one) for one in [(1, 12), (13, 12), (25, 44), (69, 4)]]
    return op.Scan(*inputs, op.Buffer(44), 2, -np.exp(normal(4)), normal(4), 0, **settings)


OPERATIONS = {
    "four taps": lambda normal: convolution(normal, 4, bias=normal(40), activation="silu"),
    "three taps": lambda normal: convolution(normal, 3),
    "one tap": lambda normal: convolution(normal, 1),
    "Mamba-2": lambda normal: scan(normal, skip=normal(4)),
    "the delta rule": lambda normal: scan(normal, betas=GIVEN.columns(75, 4), tiled=True),
}


def walking(executor, operation):
    cache = executor.kv_cache(ANY_KV, "bfloat16", [operation.shape])
    run = runner(executor, [op.Load(GIVEN), operation, Output("out", operation.out)], cache)

    def walk(x, *walks, forks=0):
        starts = np.cumsum([0, *map(len, walks)]).tolist()
        steps = np.array([step for one in walks for step in one], np.int32)
        return run([chain(len(x))], x, Walks(steps, starts, forks))["out"]

    return walk


@pytest.mark.parametrize("name", OPERATIONS)
def test_trees_snapshots_and_records_give_the_bits_of_a_chain(executor, normal, monkeypatch, name):
    monkeypatch.setattr(recurrence, "_PARALLEL_WALKS", 2)
    monkeypatch.setattr(recurrence, "_STATE_FLOATS", 64)
    operation, x = OPERATIONS[name](normal), normal(8, 80) / 2
    ours, naive = walking(executor, operation), walking(NumpyExecutor(), operation)
    plain = [(row, NONE, NONE if row else ZEROS, NONE) for row in range(6)]
    expected = ours(x[:6], plain)
    assert_close(expected, naive(x[:6], plain), 1e-5)

    # Rows 0 to 4 of the chain, with a wrong sibling before each of the last two.
    tree = [
        (0, NONE, ZEROS, NONE),
        (1, NONE, NONE, 1),
        (2, 5, NONE, FORK),
        (5, 0, NONE, NONE),
        (3, 3, FORK, FORK - 1),
        (6, 1, NONE, NONE),
        (4, 2, FORK - 1, NONE),
    ]
    others = [[(row, NONE, ZEROS, FORK)] for row in (7, 8)]
    found = ours(x[[0, 1, 2, 3, 4, 6, 7, 7, 0]], others[0], tree, others[1], forks=2)
    assert found[[0, 1, 2, 3, 4, 8]].tobytes() == expected[[0, 1, 2, 3, 4, 0]].tobytes()

    # Both pools grow, and keep what they held.
    replay = [(NONE, 5, 1, NONE), (NONE, 3, NONE, NONE), (NONE, 2, NONE, 9), (0, 99, NONE, NONE)]
    assert ours(x[5:6], replay).tobytes() == expected[5].tobytes()
    assert ours(x[5:6], [(0, NONE, 9, NONE)]).tobytes() == expected[5].tobytes()


def test_a_short_time_step_keeps_its_digits(executor, normal):
    operation = replace(scan(normal), time_step_bias=np.float32([-12, -18, -30, 40]))
    x, step = normal(1, 80), [(0, NONE, ZEROS, NONE)]
    found, expected = (walking(one, operation)(x, step) for one in (executor, NumpyExecutor()))
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize(
    "steps",
    [
        [(0, NONE, ZEROS, NONE)],
        [(0, NONE, ZEROS, NONE), (0, NONE, NONE, NONE)],
        [(0, NONE, ZEROS, NONE), (2, NONE, NONE, NONE)],
        [(0, NONE, NONE, NONE), (1, NONE, NONE, NONE)],
        [(0, NONE, 0, NONE), (1, NONE, NONE, NONE)],
        [(0, NONE, ZEROS, FORK - 1), (1, NONE, NONE, NONE)],
        [(0, NONE, ZEROS, ZEROS), (1, NONE, NONE, NONE)],
        [(0, -2, ZEROS, NONE), (1, NONE, NONE, NONE)],
        [(0, NONE, ZEROS, NONE), (NONE, 0, NONE, NONE), (1, NONE, NONE, NONE)],
        [(0, NONE, ZEROS, NONE), (NONE, NONE, NONE, NONE), (1, NONE, NONE, NONE)],
    ],
    ids=str,
)
def test_a_walk_that_is_out_of_range_never_reaches_a_kernel(executor, normal, steps):
    with pytest.raises(ValueError, match="out of range"):
        walking(executor, convolution(normal, 2))(normal(2, 80), steps, forks=1)
