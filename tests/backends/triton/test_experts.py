"""Routing and the experts' products, against plain NumPy and against other passes."""

import numpy as np
import pytest
from backends.numpy_executor import NumpyExecutor
from backends.triton.small_programs import (
    ANY_KV,
    assert_close,
    chain,
    random_blocks,
    runner,
    stored,
)

from headlong.backends.executor import Output, Step
from headlong.checkpoint.block_formats import BLOCK_FORMATS
from headlong.models import operations as op

EXPERTS, ACTIVE, WIDTH = 5, 3, 32


@pytest.mark.parametrize("renormalise", [False, True])
def test_ties_go_to_the_lowest_expert(executor, normal, renormalise):
    logits, routes = op.Buffer(70), op.Buffer(8)
    route = op.Route(logits, routes, renormalise, None if renormalise else normal(70))
    steps, x = [op.Load(logits), route, Output("out", routes)], normal(9, 70).round()
    x[1], x[2], x[3, ::2], x[3, 1::2] = 0, x[2] - 500, -0.0, 0
    found, expected = (
        runner(one, steps)([chain(9)], x)["out"] for one in (executor, NumpyExecutor())
    )
    assert (found[:, :4] == expected[:, :4]).all()
    np.testing.assert_allclose(found[:, 4:], expected[:, 4:], rtol=1e-4)


def mixture(executor, weights, precision, arrays, fused):
    """Its input is a row's hidden state, and then its router's logits."""
    (norm, up_bias, down_bias), inner = arrays, len(weights[0]) // EXPERTS
    given, hidden, logits = op.Buffer(WIDTH + EXPERTS), op.Buffer(WIDTH), op.Buffer(EXPERTS)
    routes, middle = op.Buffer(2 * ACTIVE), op.Buffer(ACTIVE * inner)
    smoothing = [np.ones(n, np.float32) if "int" in precision else None for n in (WIDTH, inner)]
    up = executor.pack(weights[:2], True, precision, smoothing[0])
    down = executor.pack(weights[2:], False, precision, smoothing[1])
    first = op.Projection((), op.Norm(norm, 1e-5), up_bias, "clamped_swiglu", True)
    second = op.Projection((), None, down_bias, scale=0.3)
    return runner(
        executor,
        [
            op.Load(given),
            op.Multiply(given.columns(0, WIDTH), hidden.columns()),
            op.Multiply(given.columns(WIDTH), logits.columns()),
            op.Route(logits, routes),
            Step(op.Linear(first, hidden, middle, routing=op.Routing(routes, EXPERTS)), up),
            *([] if fused else [op.Multiply(middle.columns(), middle.columns(), scale=2)]),
            Step(op.Linear(second, middle, hidden, True, op.Routing(routes, EXPERTS, True)), down),
            Output("out", hidden),
        ],
        executor.kv_cache(ANY_KV, precision),
    )


@pytest.mark.parametrize(
    ("name", "precision", "fused"),
    [
        ("float32", "full", True),
        ("float32", "bfloat16", False),
        ("float32", "int4", True),
        ("MXFP4", "full", True),
    ],
)
def test_a_mixture(executor, normal, name, precision, fused):
    """An expert's rows fill no whole tile. One expert gets more rows than a tile, and one none."""
    inner = 64 if name in BLOCK_FORMATS else 35
    shapes = [(EXPERTS * inner, WIDTH)] * 2 + [(EXPERTS * WIDTH, inner)]
    if blocks := BLOCK_FORMATS.get(name):
        weights = [random_blocks(blocks, *shape, seed) for seed, shape in enumerate(shapes)]
    else:
        weights = [stored(normal(*shape), np.float32) for shape in shapes]
    arrays = normal(WIDTH), 4 * normal(2 * EXPERTS * inner), normal(EXPERTS * WIDTH)
    x = normal(34, WIDTH + EXPERTS)
    x[:, -2], x[:, -4] = 2, -9
    run = mixture(executor, weights, precision, arrays, fused)
    found = run([chain(34)], x)["out"]
    expected = mixture(NumpyExecutor(), weights, "full", arrays, fused)([chain(34)], x)["out"]
    assert_close(found, expected, {"full": 3e-6, "bfloat16": 0.02, "int4": 0.25}[precision])

    # Beside a row whose logits are not numbers, and which still must name experts that exist.
    x[32] = np.nan
    beside = run([chain(2)], x[32:])["out"]
    assert beside[1].tobytes() == found[33].tobytes()
    assert np.isnan(beside[0]).all()
