"""Weights in GGML's blocks: their size, their values, and their products against numpy."""

import numpy as np
import pytest
from blocks import random_blocks

from headlong.backends.executor import Output, Step
from headlong.backends.native.executor import KERNELS_VARIABLE, NativeExecutor
from headlong.checkpoint.block_formats import BLOCK_FORMATS, dequantize
from headlong.checkpoint.tensors import widen
from headlong.core import _native
from headlong.core.batch import GIVEN, SequenceRows
from headlong.models import operations as op

GROUP = 32
each_format = pytest.mark.parametrize("name", BLOCK_FORMATS)


@pytest.fixture(params=_native.kernel_sets(), autouse=True)
def _kernels(request, monkeypatch):
    monkeypatch.setenv(KERNELS_VARIABLE, request.param)


def run(executor, steps, out, tokens, vectors=None):
    cache = executor.kv_cache([op.KVShape(1, 2)], "full")
    program = executor.compile([*steps, Step(Output("out", out))], cache)
    count = len(tokens)
    slots = list(range(count))
    rows = SequenceRows(
        runner=None,
        tokens=tokens,
        positions=[0] * count,
        slots=slots,
        table=_native.SlotTable(slots),
        prefixes=[1] * count,
        extras=[[]] * count,
        outputs=count,
    )
    return program([rows], vectors)["out"]


def multiplier(parts, precision="full", threads=1, add_to_out=False, **fields):
    executor, projection = NativeExecutor(threads), op.Projection((), **fields)
    matrix = executor.pack(parts, projection.gated, precision, None)
    source = op.Buffer(matrix.inputs)
    out = op.Buffer(matrix.rows // (1 + projection.gated))
    steps = [Step(op.Load(source)), Step(op.Linear(projection, source, out), matrix)]
    steps += [Step(op.Linear(projection, source, out, True), matrix)] * add_to_out
    return lambda rows: run(executor, steps, out, [GIVEN] * len(rows), np.ascontiguousarray(rows))


def uneven(rng, rows, columns):
    sizes = np.exp(rng.normal(0, 2, (rows, 1)) + rng.normal(0, 1, (1, columns)))
    return (rng.normal(size=(rows, columns)) * sizes).astype(np.float32)


def largest_in_group(values):
    groups = np.abs(values).reshape(len(values), -1, GROUP)
    return np.repeat(groups.max(2), GROUP, axis=1).astype(np.float64)


@each_format
def test_any_bits_are_held_at_their_size_and_value(name):
    blocks = BLOCK_FORMATS[name]
    raw = np.random.default_rng(0).integers(0, 256, (256, 2, blocks.bytes), np.uint8)
    raw[:, 0, 0] = range(256)
    stored = raw.view(blocks.dtype)[..., 0]
    matrix = NativeExecutor(1).pack([stored[:99], stored[99:]], False, "int4", None)
    assert (matrix.bytes, matrix.exact) == (stored.nbytes, True)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(matrix.read(range(256)), dequantize(stored))


@each_format
def test_a_table_gives_its_rows(name):
    stored = random_blocks(np.random.default_rng(1), name, 45, 256)
    executor, out = NativeExecutor(1), op.Buffer(256)
    step = Step(op.Embed(None, 1.0, out), executor.pack([stored], False, "full", None))
    tokens = [44, 0, 17, 32]
    np.testing.assert_array_equal(run(executor, [step], out, tokens), dequantize(stored)[tokens])


@each_format
@pytest.mark.parametrize(("precision", "top"), [("full", 127 * 256), ("int8", 127)])
def test_products_are_those_of_the_rounded_inputs(name, precision, top):
    rng = np.random.default_rng(2)
    inputs = 768 if BLOCK_FORMATS[name].weights > GROUP else 17 * GROUP
    stored = random_blocks(rng, name, 71, inputs)
    # Whole steps leave no doubt about the rounding, and the extremes would show an overflow.
    codes = rng.integers(-top, top + 1, (35, inputs))
    codes[:, 5::GROUP] = top
    codes[0], codes[1], codes[2], codes[3, 6::GROUP] = top, -top, 0, 128 - top
    stored[:2].view(np.uint8).reshape(2, stored.shape[1], -1)[..., 4:-2] = [[[255]], [[128]]]
    steps = np.repeat(uneven(rng, 35, inputs // GROUP), GROUP, axis=1)
    off = rng.uniform(-0.4, 0.4, codes.shape) * (np.abs(codes) < top) * (codes != 0)
    weights = dequantize(stored).astype(np.float64)
    multiply = multiplier([stored], precision)
    ours = multiply(rows := ((codes + off) * steps).astype(np.float32))
    np.testing.assert_array_equal(multiply(rows[:5]), ours[:5])
    slack = 3e-7 * largest_in_group(codes * steps) @ largest_in_group(weights).T
    assert (np.abs(ours - codes * steps @ weights.T) <= slack).all()


@each_format
@pytest.mark.parametrize("precision", ["full", "int8"])
def test_a_rows_bits_depend_on_no_other_row_and_no_thread(name, precision):
    rng = np.random.default_rng(3)
    parts = [random_blocks(rng, name, 83, 256) for _ in range(2)]
    rows = uneven(rng, 97, 256)
    rows[6, 40] = np.nan
    fields = {"gated": True, "activation": "silu", "norm": op.Norm(rows[0], 1e-5)}
    alone, together = (multiplier(parts, precision, threads, **fields) for threads in (1, 2))
    expected = together(rows)
    for row in (0, 49, 96):
        np.testing.assert_array_equal(alone(rows[row : row + 1])[0], expected[row])
    assert np.isnan(expected).any(1).nonzero()[0].tolist() == [6]
    for count in (3, 29, 35):
        np.testing.assert_array_equal(alone(rows[-count:]), expected[-count:])


@pytest.mark.parametrize(
    ("names", "sizes", "gated"),
    [
        (("Q4_K", "Q4_K", "Q6_K"), (64, 32, 32), False),
        (("Q5_0", "F32", "Q8_0", "Q5_0"), (33, 3, 27, 1), False),
        (("IQ4_XS", "Q5_K"), (37, 37), True),
        (("F32", "MXFP4"), (64, 64), True),
    ],
)
def test_parts_may_differ_in_format(names, sizes, gated):
    rng = np.random.default_rng(4)
    parts = [
        rng.standard_normal((size, 256), np.float32)
        if name == "F32"
        else random_blocks(rng, name, size, 256)
        for name, size in zip(names, sizes, strict=True)
    ]
    gains, bias = rng.standard_normal(256, np.float32), rng.standard_normal(sum(sizes), np.float32)
    fields = {"norm": op.Norm(gains, 1e-5), "bias": bias, "activation": "silu", "gated": gated}
    rows = uneven(rng, 11, 256)
    mixed = multiplier(parts, add_to_out=True, **fields)
    expected = multiplier([*map(widen, parts)], add_to_out=True, **fields)(rows)
    np.testing.assert_allclose(mixed(rows), expected, atol=1e-4 * np.abs(expected).max())
    np.testing.assert_array_equal(mixed(rows[4:5]), mixed(rows)[4:5])

    executor, weights = NativeExecutor(2), np.concatenate([*map(widen, parts)])
    matrix = executor.pack(parts, gated, "full", None)
    np.testing.assert_array_equal(matrix.read(range(len(weights))), weights)
    if not any(size % 32 for size in sizes):
        assert matrix.bytes == sum(part.nbytes for part in parts)
    copy = executor.quantize(matrix, "int8", np.ones(256, np.float32))
    errors = np.abs(copy.read(range(len(weights))) - weights)
    assert (errors <= largest_in_group(weights) / 200).all()


def test_misfits_are_refused():
    rng, executor = np.random.default_rng(5), NativeExecutor(1)
    narrow, wide = (random_blocks(rng, name, 8, 256) for name in ("Q4_0", "Q8_0"))
    with pytest.raises(ValueError, match="smoothed"):
        executor.pack([wide], False, "int8", np.ones(256, np.float32))
    with pytest.raises(ValueError, match="same input count"):
        executor.pack([wide, narrow[:, :4].copy()], False, "full", None)
    mixed = executor.pack([narrow, wide], False, "full", None)
    with pytest.raises(ValueError, match="single format"):
        executor.lm_head(mixed, op.Projection(()))
    with pytest.raises(ValueError, match="one format"):
        run(executor, [Step(op.Embed(None, 1.0, out := op.Buffer(256)), mixed)], out, [0])
    engine = _native.Engine("portable", 1)
    for name, columns, message in ("Q4_0", 19, "whole ones"), ("Q2_K", 84, "name"):
        with pytest.raises(ValueError, match=message):
            engine.pack([np.zeros((1, columns), np.uint8)], False, formats=[name])
