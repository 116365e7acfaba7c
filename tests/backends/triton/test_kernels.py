"""Each operation against plain NumPy, and against itself in other passes."""

import random
import re
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from backends import numpy_executor as naive
from backends.triton.small_programs import assert_close, chain, runner, stored
from environment import ON_GPU
from support import path_to, random_tree

from headlong.backends.executor import CacheOptions, Output, Step
from headlong.backends.native.executor import NativeExecutor
from headlong.backends.triton.kernels.dequantize import SPREAD_NIBBLES
from headlong.backends.triton.plans import launch
from headlong.checkpoint.tensors import widen
from headlong.core import _native
from headlong.core.batch import GIVEN, SequenceRows
from headlong.models import operations as op

FORMATS = {
    "float32": ("full", np.float32),
    "float16": ("full", np.float16),
    "stored bfloat16": ("full", np.uint16),
    "bfloat16": ("bfloat16", np.float32),
    "int8": ("int8", np.float32),
    "int4": ("int4", np.uint16),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("splits", [False, True])
def test_two_linear_layers(executor, normal, name, splits):
    """Gated, with a norm and biases, and then added to their input."""
    (precision, dtype), inner = FORMATS[name], 70
    width = (1100 if precision == "int4" else 550) if splits else 50
    source, middle = op.Buffer(width), op.Buffer(inner)
    layers = [
        op.Projection(
            (), op.Norm(normal(width), 1e-5, normal(width)), normal(2 * inner), "gelu", True, 0.6
        ),
        op.Projection((), None, normal(width), scale=1.5),
    ]
    weights = [normal(2 * inner, width) / width**0.5, normal(width, inner)]
    weights = [stored(one, dtype) for one in weights]
    smoothing = [np.exp(normal(n) / 4) if "int" in precision else None for n in (width, inner)]
    up = executor.pack(np.split(weights[0], 2), True, precision, smoothing[0])
    down = executor.pack(np.array_split(weights[1], 3), False, precision, smoothing[1])
    assert (up.tiling.splits > 1) is splits
    steps = [
        op.Load(source),
        Step(op.Linear(layers[0], source, middle), up),
        Step(op.Linear(layers[1], middle, source, add_to_out=True), down),
        Output("out", source),
    ]
    run, x = (
        runner(executor, steps, executor.kv_cache([op.KVShape(1, 2)], precision)),
        normal(35, width),
    )
    found = run([chain(35)], x)["out"]

    held = up.read([*range(0, up.rows, 2), *range(1, up.rows, 2)]), down.read(range(width))
    values = x.astype(np.float64)
    for layer, matrix, given in zip(layers, held, weights, strict=True):
        rounding = {"full": 0, "bfloat16": 2**-8, "int8": 0.02, "int4": 0.2}[precision]
        assert_close(matrix, widen(given), rounding)
        values = naive.linear(naive.Matrix(matrix, 32), layer, values)
    assert_close(found, values + x, 2e-6 if precision == "full" else 0.01)
    assert run([chain(1)], x[33:34])["out"].tobytes() == found[33].tobytes()


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_weights_are_quantized_as_on_the_native_engine(executor, normal, precision):
    weights, smoothing = normal(40, 200), np.exp(normal(200) / 4)
    weights[3] = 0
    ours, native = (
        one.pack([weights], False, precision, smoothing).read(range(40))
        for one in (executor, NativeExecutor(1))
    )
    # A grid that puts a weight halfway between two codes may go either way.
    assert np.mean(abs(ours - native) <= 2**-8 * abs(native)) > 0.95
    assert np.std(ours - weights) < 1.1 * np.std(native - weights)
    whole = executor.pack([weights], False, "full", None)
    copy = executor.quantize(whole, precision, smoothing)
    assert (copy.read(range(40)) == ours).all()
    assert (copy.select([7], copy.select([30, 2], None)).read(range(3)) == ours[[30, 2, 7]]).all()


def test_the_assembly_that_spreads_nibbles():
    """The interpreter cannot run it, so this does, by the PTX manual."""
    word = np.arange(256)[:, None] * [1, 7, 31, 101] % 256
    registers = {"$4": (word << np.array([0, 8, 16, 24])).sum(1)}
    for name, operands in re.findall(r"(\w+)\.b32 (.*);", SPREAD_NIBBLES.value):
        to, *names = operands.split(", ")
        a, b, *rest = (registers[one] if one in registers else int(one, 0) for one in names)
        if name == "prmt":
            pool = a | b << 32
            value = sum((pool >> 8 * (rest[0] >> 4 * at & 7) & 255) << 8 * at for at in range(4))
        elif name == "lop3":
            c, table = rest
            cases = ((a >> at & 1) << 2 | (b >> at & 1) << 1 | c >> at & 1 for at in range(32))
            value = sum((table >> case & 1) << at for at, case in enumerate(cases))
        else:
            assert name == "shr"
            value = a >> b
        registers[to] = value
    outputs = np.stack([registers[f"${at}"] for at in range(4)], 1).astype(np.uint32)
    assert (widen(outputs.view(np.uint16)) - 128 == np.hstack([word & 15, word >> 4])).all()


def test_the_operations_that_no_architecture_leaves_unfused(executor, normal):
    rows, other, angles = op.Buffer(52), op.Buffer(52), op.Buffer(6)
    steps = [
        Step(one)
        for one in (
            op.Load(rows),
            op.Load(other),
            op.RopeTable(np.float32([1, 0.3, 0.01]), angles),
            op.Normalise(op.Norm(normal(7), 1e-3, normal(7)), rows, other, True, 9, 5),
            op.Rope(other, 5, angles),
            op.StoreKV(other, 10, 0),
            Output("out", rows),
            Output("out", other),
        )
    ]
    batch, x = [replace(chain(20, 40), outputs=3), chain(2)], normal(22, 52)
    cache, reference = (
        executor.kv_cache([op.KVShape(3, 7)], "full"),
        naive.Cache([op.KVShape(3, 7)], "full"),
    )
    found = runner(executor, steps, cache)(batch, x)["out"]
    assert_close(found, naive.run(steps, reference, batch, x)["out"].values, 1e-5)
    assert_close(cache.read(0, [59, 1]), reference.read(0, [59, 1]), 1e-5)


@pytest.mark.parametrize("activation", [*naive.ACTIVATIONS])
def test_gates(executor, normal, activation):
    rows, other = op.Buffer(41), op.Buffer(20)
    first, second, last = rows.columns(0, 20), rows.columns(20, 20), rows.columns(40)
    steps = [
        op.Load(rows),
        op.Multiply(first, other.columns(), second, activation),
        op.Multiply(first, second, last, activation, 0.5, add_to_out=True),
        op.Multiply(second, first, first, activation),
        Output("gated", other),
        Output("in place", rows),
    ]
    x = normal(3, 41) * np.float32([[1e-4], [1], [60]])
    found, expected = (
        runner(one, steps)([chain(3)], x) for one in (executor, naive.NumpyExecutor())
    )
    for name, results in expected.items():
        for row, result in enumerate(results):
            assert_close(found[name][row], result, 2e-6)


def test_positions_and_a_second_table(executor, normal):
    """The rotation covers part of each head, so the cache's kernel must not take it over."""
    rows, more, angles, table = op.Buffer(48), op.Buffer(48), op.Buffer(4), normal(5, 48)
    batch, x = [replace(chain(4, 6), tokens=[4, GIVEN, 0, GIVEN])], normal(2, 48)

    def results(executor):
        matrix = executor.pack([table], False, "full", None)
        steps = [
            Step(op.Embed(None, 2.0, rows), matrix),
            Step(op.Embed(None, 3.0, more, takes_vectors=False), matrix),
            op.RopeTable(np.float32([1, 0.3]), angles, 1.2),
            op.ScaleByPosition(rows.columns(3, 20), 0.4, 4),
            op.Rope(rows, 4, angles, head_size=10),
            op.StoreKV(rows, 12, 1),
            Output("out", rows),
            Output("out", more),
        ]
        cache = executor.kv_cache([op.KVShape(2, 9), op.KVShape(1, 4)], "full")
        return runner(executor, steps, cache)(batch, x)["out"], cache.read(1, [9, 6])

    for found, expected in zip(results(executor), results(naive.NumpyExecutor()), strict=True):
        assert_close(found, expected, 1e-5)


class Attention:
    """Six query heads on two key heads, behind a cached prefix."""

    def __init__(self, executor, normal, precision, length, size=20, cache="full", **settings):
        projected, mixed = op.Buffer(10 * size), op.Buffer(6 * size)
        store = [Step(op.Load(projected)), Step(op.StoreKV(projected, 6 * size, 0))]
        attend = op.Attend(projected, mixed, 0, 6, size**-0.5, **settings)
        self.steps = [*store, Step(attend), Step(Output("out", mixed))]
        cache, self.reference = (
            executor.kv_cache(
                [op.KVShape(2, size)],
                precision,
                (),
                CacheOptions(cache, [0] * ("window" in settings)),
            ),
            naive.Cache([op.KVShape(2, size)], 0),
        )
        self.run = runner(executor, self.steps, cache)
        # Few slots can stand for many keys.
        x = normal(24, projected.width)
        runner(executor, store, cache)([chain(24)], x)
        naive.run(store, self.reference, [chain(24)], x)
        self.table = _native.SlotTable(random.Random(0).choices(range(24), k=length))

    def rows(self, parents, first_slot=24):
        slots = range(first_slot, first_slot + len(parents))
        positions, prefixes, extras = self.table.lay_out(0, parents)
        table, tokens = self.table.extended(slots), [GIVEN] * len(slots)
        return SequenceRows(
            None, tokens, positions, slots, table, prefixes, extras, self.table, len(slots)
        )


ATTENTIONS = {
    "across a split": ("full", 253, {}),
    "across a split, in bfloat16": ("bfloat16", 253, {}),
    "across a block of splits": ("bfloat16", 2045, {}),
    "a window": ("bfloat16", 2300, {"window": 255}),
    "a short window": ("full", 510, {"window": 3}),
    "a distance bias": (
        "full",
        60,
        {"distance_bias": np.float32(np.sin(np.mgrid[:66])).reshape(6, 11)},
    ),
    "cross-attention": ("bfloat16", 300, {"cross": True}),
    "no prefix, wide heads": ("bfloat16", 0, {"size": 200}),
    "the widest heads, a chunk at a time": ("full", 2, {"size": 300}),
    "a bfloat16 cache": ("full", 253, {"cache": "bfloat16"}),
    "an int8 cache": ("full", 253, {"cache": "int8", "size": 21}),
    "an int8 cache with a window": ("int8", 300, {"cache": "int8", "window": 70}),
    "a soft cap and sinks": ("full", 9, {"softcap": 1.5, "sinks": np.float32(np.mgrid[-2:4])}),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_gives_a_trees_rows_the_bits_of_plain_decoding(executor, normal, name):
    precision, length, settings = ATTENTIONS[name]
    layer = Attention(executor, normal, precision, length, **settings)
    tree, x = random_tree(random.Random(3), 9, 1), normal(10, layer.steps[0].operation.out.width)
    batch = [layer.rows([-1], 40), layer.rows(tree.parents)]
    found = layer.run(batch, x)["out"]
    expected = naive.run(layer.steps, layer.reference, batch, x)["out"].values
    assert_close(
        found, expected, 1e-5 if precision == settings.get("cache", "full") == "full" else 0.03
    )

    path = max((path_to(tree, node) for node in range(9) if batch[1].extras[node]), key=len)
    assert len(path) > 3
    rows = layer.rows(range(-1, len(path) - 1), 50)
    assert layer.run([rows], x[1:][path])["out"].tobytes() == found[1:][path].tobytes()
    last = {field: getattr(rows, field)[-1:] for field in ("tokens", "positions", "slots")}
    alone = replace(rows, **last, prefixes=rows.prefixes[-1:], extras=[()], outputs=1)
    assert layer.run([alone], x[1:][path[-1:]])["out"].tobytes() == found[1 + path[-1]].tobytes()


@pytest.mark.parametrize(("precision", "tolerance"), [("full", 0), ("int8", 1 / 250)])
def test_a_sliding_layer_reuses_the_places_of_forgotten_slots(
    executor, normal, precision, tolerance
):
    rows, shapes = op.Buffer(12), [op.KVShape(2, 3)] * 2
    cache = executor.kv_cache(shapes, "full", (), CacheOptions(precision, [1]))
    run = runner(executor, [op.Load(rows), op.StoreKV(rows, 0, 0), op.StoreKV(rows, 0, 1)], cache)
    x = normal(3000, 12)
    for first in range(0, 3000, 500):
        run([replace(chain(500, first), outputs=0)], x[first:][:500])
        cache.forget(range(first + 490))
    assert cache.bytes <= (4096 + 1024) * cache.slot_bytes // 2
    assert_close(cache.read(0, [0, 2995]).reshape(2, 12), x[[0, 2995]], tolerance)
    assert_close(cache.read(1, range(2990, 3000)).reshape(10, 12), x[2990:], tolerance)
    assert not cache.read(1, [0, 2989]).any()


def test_a_window_gives_the_same_bits_beside_a_short_sequence(executor, normal):
    layer = Attention(executor, normal, "bfloat16", 2600, window=900)
    long, x = layer.rows([-1]), normal(2, 200)
    alone = layer.run([long], x[1:])["out"]
    # Its table moves too, and the tables outgrow their buffer.
    layer.table = _native.SlotTable([0, 1, 2])
    short = [layer.rows([-1], 40)]
    assert layer.run([*short * 3, long], x[[0, 0, 0, 1]])["out"][3].tobytes() == alone.tobytes()


def test_attention_in_both_directions_within_a_radius(executor, normal):
    layer = Attention(executor, normal, "full", 245, radius=5)
    batch, x = [replace(layer.rows(range(-1, 19)), prefixes=[265] * 20)], normal(20, 200)
    expected = naive.run(layer.steps, layer.reference, batch, x)["out"].values
    assert_close(layer.run(batch, x)["out"], expected, 1e-5)


@pytest.mark.parametrize("precision", ["full", "bfloat16"])
@pytest.mark.parametrize(("column", "fault"), [(130, np.nan), (190, np.nan), (170, np.inf)])
def test_a_key_or_value_that_is_not_finite_reaches_only_the_rows_that_see_it(
    executor, normal, precision, column, fault
):
    layer, x = Attention(executor, normal, precision, 5), normal(4, 200)
    batch = [layer.rows([-1, 0, 1, 0])]
    sound = layer.run(batch, x)["out"]
    x[1, column] = fault
    found = layer.run(batch, x)["out"]
    assert found[[0, 3]].tobytes() == sound[[0, 3]].tobytes()
    assert np.isnan(found[[1, 2]]).any(axis=1).all()


@pytest.mark.parametrize(
    "fault",
    [
        {"tokens": [5, 9]},
        {"tokens": [5, -2]},
        {"tokens": [5, GIVEN]},
        {"tokens": [5]},
        {"positions": [0, 7]},
        {"positions": [-1, 0]},
        {"slots": [0, -1]},
        {"table": [0, 10**6]},
        {"table": [0, -1]},
        {"prefixes": [1, 3]},
        {"prefixes": [0, 2]},
        {"prefixes": [1, 1], "extras": [(), (2,)]},
        {"source": ()},
        {"outputs": 3},
    ],
    ids=str,
)
def test_rows_that_are_out_of_range_never_reach_a_kernel(executor, normal, fault):
    table, rows, mixed = (
        executor.pack([normal(9, 8)], False, "full", None),
        op.Buffer(8),
        op.Buffer(4),
    )
    steps = [
        Step(op.Embed(None, 1.0, rows), table),
        Step(op.AddPositions(None, 2, rows), table),
        op.StoreKV(rows, 0, 0),
        op.Attend(rows, mixed, 0, 1, 1.0, cross="source" in fault),
    ]
    run = runner(executor, steps, executor.kv_cache([op.KVShape(1, 4)], "full"))
    with pytest.raises(ValueError, match=r"range|fit|sees|slot"):
        run([replace(chain(2), **{"tokens": [5, 6]} | fault)], None)


EIGHT, FOUR, NORM = op.Buffer(8), op.Buffer(4), op.Norm(np.ones(4, np.float32), 1.0)


@pytest.mark.parametrize(
    "operation",
    [
        op.Embed(None, 1.0, FOUR),
        op.AddPositions(None, 4, EIGHT),
        op.Linear(op.Projection(()), FOUR, EIGHT),
        op.Linear(op.Projection((), NORM), EIGHT, FOUR),
        op.Linear(op.Projection((), None, np.ones(5)), EIGHT, FOUR),
        op.Normalise(NORM, EIGHT, EIGHT, False, 1, 2),
        op.Normalise(replace(NORM, bias=np.ones(3)), FOUR, FOUR),
        op.RopeTable(np.ones(3), EIGHT),
        op.Rope(EIGHT, 3, FOUR),
        op.StoreKV(EIGHT, 1, 0),
        op.StoreKV(EIGHT, 0, 1),
        op.Attend(FOUR, EIGHT, 0, 2, 1.0),
        op.Attend(EIGHT, FOUR, -1, 1, 1.0),
        op.Attend(EIGHT, FOUR, 0, 1, 1.0, distance_bias=np.ones((2, 3))),
        op.Attend(EIGHT, FOUR, 0, 1, 1.0, sinks=np.ones(2)),
        op.Load(op.Buffer(0)),
        op.Linear(op.Projection((), activation="clamped_swiglu"), EIGHT, FOUR),
        op.Linear(op.Projection(()), EIGHT, op.Buffer(2), routing=op.Routing(FOUR, 3)),
        op.Linear(op.Projection(()), EIGHT, op.Buffer(2), routing=op.Routing(FOUR, 2, sums=True)),
        op.Route(op.Buffer(3), EIGHT),
        op.Multiply(EIGHT.columns(0, 4), EIGHT.columns(2, 4)),
        op.Multiply(EIGHT.columns(5, 4), FOUR.columns()),
        op.Multiply(EIGHT.columns(), EIGHT.columns(), FOUR.columns()),
        op.ScaleByPosition(EIGHT.columns(), 1.0, 0),
        op.Rope(EIGHT, 2, FOUR, head_size=5),
        op.Convolve(EIGHT.columns(4), FOUR, np.ones((2, 4)), 0),
    ],
    ids=lambda operation: type(operation).__name__,
)
def test_an_operation_that_does_not_fit_is_refused(executor, normal, operation):
    matrix = executor.pack([normal(4, 8)], False, "full", None)
    with pytest.raises(ValueError, match="does not fit"):
        executor.compile([Step(operation, matrix)], executor.kv_cache([op.KVShape(1, 4)], "full"))


def test_a_pass_that_runs_out_of_memory_gives_back_its_buffers(executor, normal, monkeypatch):
    rows, cache, x = op.Buffer(8), executor.kv_cache([op.KVShape(1, 4)], "full"), normal(999, 8)
    run = runner(executor, [op.Load(rows), Output("out", rows)], cache)
    with monkeypatch.context() as patch:
        patch.setattr(executor.device, "capture", Mock(side_effect=RuntimeError("out of memory")))
        with pytest.raises(MemoryError):
            run([chain(999)], x)
    assert not cache.workspace._buffers
    assert (run([chain(2)], x)["out"] == x[:2]).all()


def test_slot_tables_that_move_take_their_graphs_with_them(executor):
    cache, plan = executor.kv_cache([op.KVShape(1, 4)], "full"), Mock(return_value=[])
    for length in (1, 2, 2**17):
        with executor.device.running(), cache.editing_tables([(0, np.zeros(length, np.int32))]):
            cache.workspace.run(cache, "key", plan)
    assert plan.call_count == 2


def test_only_the_changes_to_a_slot_table_are_sent(executor):
    cache, table = executor.kv_cache([op.KVShape(1, 4)], "full"), np.arange(5000, dtype=np.int32)

    def edits(table, interrupted=False):
        with executor.device.running(), cache.editing_tables([(0, table)]) as found:
            if interrupted:
                raise KeyboardInterrupt
            return found.tolist()

    assert len(edits(table[:-1])) == 4999
    assert edits(table) == [[4999, 4999]]
    with pytest.raises(KeyboardInterrupt):
        edits(np.where(table == 7, 9, table), interrupted=True)
    assert edits(table) == [[7, 7]]


@triton.jit
def _copy(source, out, shift: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.load(source + tl.program_id(0) + shift))


@pytest.mark.skipif(ON_GPU, reason="It tests the checks of the interpreter")
def test_the_interpreter_catches_stray_accesses_and_races():
    source = torch.zeros(3)
    with pytest.raises(Exception, match="out of bounds"):
        launch(_copy, 2, source=source[:2], out=torch.zeros(99)[50:52], shift=1).run()
    with pytest.raises(AssertionError, match="a race"):
        launch(_copy, 2, source=source, out=source, shift=1).run()
