"""Experts and recurrent layers against NumPy, in sizes that the tiny models do not reach."""

import random

import numpy as np
import pytest
from backends.numpy_executor import NumpyExecutor
from support import random_tree

from headlong.backends.cache_programs import cache_programs
from headlong.backends.executor import Output, Step
from headlong.backends.native.executor import KERNELS_VARIABLE, NativeExecutor
from headlong.backends.packing import Packer
from headlong.checkpoint.tensors import Tensor
from headlong.core import _native
from headlong.kvcache.prefix_cache import PrefixCache
from headlong.kvcache.sequence import CachedSequence
from headlong.kvcache.slots import SlotAllocator
from headlong.models import operations as op

TOKENS = 50


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def matrix(rows, inputs, scale=1.0):
    return Tensor(f"{rows}x{inputs}x{scale}", "F32", normal(rows, inputs) * np.float32(scale))


def recurrent_layers(delta, tiled):
    source, mixed, out = op.Buffer(700), op.Buffer(690), op.Buffer(4 * 150)
    scan = op.Scan(
        *(mixed.columns(first, width) for first, width in [(0, 40), (40, 40), (85, 600)]),
        time_steps=source.columns(0, 4),
        out=out,
        key_heads=2,
        rates=-np.abs(normal(4)) / 9,
        time_step_bias=normal(4, 1).ravel(),
        state_layer=1,
        betas=source.columns(4, 4) if delta else None,
        skip=None if delta else normal(4),
        tiled=tiled,
    )
    convolve = op.Convolve(
        source.columns(10), mixed, normal(4, 690) / 9, 0, normal(690) / 9, "silu"
    )
    return [op.Embed(matrix(TOKENS, 700), 1.0, source), convolve, scan], out


def mixture():
    """An expert's 600 outputs start inside a panel, and take several chunks."""
    hidden, logits, routes, inner = map(op.Buffer, [70, 3, 4, 1200])
    gates, values = (matrix(1800, 70, scale) for scale in (0.1, 0.2))
    up = op.Projection((gates, values), None, normal(3600), "clamped_swiglu", gated=True)
    down = op.Projection((matrix(210, 600, 0.05),), None, normal(210), scale=0.5)
    return [
        op.Embed(matrix(TOKENS, 70), 1.0, hidden),
        op.Linear(op.Projection((matrix(3, 70, 0.1),), quantizable=False), hidden, logits),
        op.Route(logits, routes, False, normal(3)),
        op.Linear(up, hidden, inner, routing=op.Routing(routes, 3)),
        op.Linear(down, inner, hidden, True, op.Routing(routes, 3, sums=True)),
    ], hidden


def outputs(executor, operations, out, precision="full", chunks=(300, 1, 3, 9, 1)):
    """Of the same tokens, however they are cut into passes. Each pass also has a tree."""
    steps = Packer(executor, precision, {}).program(op.Program(operations, out)).steps
    states = [one.shape for one in operations if isinstance(one, op.Convolve | op.Scan)]
    cache = cache_programs(executor, steps, [op.KVShape(1, 1)], states, precision)
    program, slots = cache.compile([*steps, Step(Output("out", out))]), SlotAllocator()
    sequence, found = CachedSequence(None, slots, PrefixCache(slots, 0)), []
    tokens = iter(random.Random(0).choices(range(TOKENS), k=sum(chunks)))
    for count in chunks:
        tree = random_tree(random.Random(0), 9, TOKENS)
        rows = sequence.rows([next(tokens) for _ in range(count)], tree)
        found.append(executor.to_host(program([rows], None)["out"]))
        sequence.accept()
    return np.array(found)


@pytest.mark.parametrize(
    "layers",
    [recurrent_layers(True, False), recurrent_layers(False, True), mixture()],
    ids=["delta", "mamba", "experts"],
)
def test_every_kernel_set_agrees_with_numpy_and_with_itself(layers, monkeypatch):
    expected = outputs(NumpyExecutor(), *layers)
    for kernels in _native.kernel_sets():
        monkeypatch.setenv(KERNELS_VARIABLE, kernels)
        found = outputs(NativeExecutor(3), *layers)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
        for precision in ("full", "int4"):
            cuts = [(1, (300, 1, 3, 9, 1)), (2, (7, 200, 107))]
            first, second = (outputs(NativeExecutor(n), *layers, precision, c)[-1] for n, c in cuts)
            assert first.tobytes() == second.tobytes()
