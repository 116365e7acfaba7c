"""Weights in GGML's blocks, against the values that the package gguf gives them."""

from dataclasses import replace

import numpy as np
import pytest
from backends import numpy_executor as naive
from backends.triton.small_programs import assert_close, chain, random_blocks, runner

from headlong.backends.executor import Output, Step
from headlong.checkpoint.block_formats import BLOCK_FORMATS, dequantize
from headlong.checkpoint.tensors import widen
from headlong.core.batch import GIVEN
from headlong.models import operations as op

each_format = pytest.mark.parametrize("blocks", BLOCK_FORMATS.values(), ids=BLOCK_FORMATS)


def linear(executor, matrix, projection):
    source, out = op.Buffer(matrix.inputs), op.Buffer(matrix.outputs)
    steps = [op.Load(source), Step(op.Linear(projection, source, out), matrix), Output("out", out)]
    run = runner(executor, steps)
    return lambda x: run([chain(len(x))], x)["out"]


@each_format
def test_any_bytes_keep_their_values_at_about_their_size(executor, blocks):
    raw = np.random.default_rng(0).integers(0, 256, (4, 768 // blocks.weights, blocks.bytes))
    raw[0, :3, 0] = 0, 1, 255
    given = raw.astype(np.uint8).view(blocks.dtype)[..., 0]
    matrix = executor.pack([given[:1], given[1:]], False, "int4", None)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(matrix.read([3, 0, 1, 2]), dequantize(given)[[3, 0, 1, 2]])
    assert matrix.exact
    assert given.nbytes <= matrix.bytes <= 1.035 * given.nbytes


@each_format
def test_a_product(executor, normal, blocks):
    """Where the format allows it, the last tile is not full."""
    inputs = max(160, blocks.weights * 2)
    given, x = random_blocks(blocks, 70, inputs), normal(3, inputs)
    run = linear(executor, executor.pack([given], False, "full", None), op.Projection(()))
    assert_close(run(x), x.astype(np.float64) @ dequantize(given).T, 2e-6)


@pytest.mark.parametrize(
    ("names", "gated", "precision"),
    [
        (["Q4_K", "Q4_K"], True, "full"),
        (["Q4_K", "Q4_K", "Q6_K"], False, "bfloat16"),
        (["Q5_1", "F16"], True, "int8"),
    ],
)
def test_fused_parts(executor, normal, names, gated, precision):
    inputs = 1280
    parts = [
        random_blocks(BLOCK_FORMATS[name], 9, inputs, seed)
        if name in BLOCK_FORMATS
        else (normal(9, inputs) / 30).astype(np.float16)
        for seed, name in enumerate(names)
    ]
    weights, x = np.concatenate([*map(widen, parts)]), normal(17, inputs)
    norm = op.Norm(normal(inputs), 1e-5)
    projection = op.Projection((), norm, normal(len(weights)), "silu", gated, scale=0.7)
    matrix = executor.pack(parts, gated, precision, None)
    assert matrix.parts[0].tiling.splits > 1
    assert sorted(matrix.read(range(matrix.rows)).tolist()) == sorted(weights.tolist())
    expected = naive.linear(naive.Matrix(weights, 32), projection, x.astype(np.float64))
    run = linear(executor, matrix, projection)
    found = run(x)
    assert_close(found, expected, 0.01 if precision == "bfloat16" else 3e-6)
    assert run(x[-1:]).tobytes() == found[-1].tobytes()

    copy = executor.quantize(matrix, "int8", np.ones(inputs, np.float32))
    order = np.arange(len(weights)).reshape(2 if gated else 1, -1).T.ravel()
    assert_close(copy.read(range(copy.rows)), weights[order], 0.02)


def test_a_table_that_is_also_the_head(executor, normal):
    given, rows = random_blocks(BLOCK_FORMATS["Q5_0"], 80, 96), op.Buffer(96)
    matrix, weights, x = (
        executor.pack([given], False, "full", None),
        dequantize(given),
        normal(1, 96),
    )
    steps = [
        Step(op.Embed(None, 2.0, rows), matrix),
        Step(op.AddPositions(None, 7, rows), matrix),
        Output("out", rows),
    ]
    found = runner(executor, steps)([replace(chain(3), tokens=[79, GIVEN, 0])], x)["out"]
    assert (found == np.array([2 * weights[79], x[0], 2 * weights[0]]) + weights[7:10]).all()

    head = executor.lm_head(matrix, op.Projection(()))
    with executor.device.running():
        hidden = executor.device.tensor(x)
    assert head.prepare(hidden) == [True]
    assert_close(head.logits(0), weights @ x[0], 2e-6)
    assert head.logits_of(hidden, 0, [79, 3]) == head.logits(0)[[79, 3]].tolist()
