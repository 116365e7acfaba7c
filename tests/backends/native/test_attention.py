"""Attention over long caches in every format, against NumPy in float64."""

import random

import numpy as np
import pytest
from support import path_to, random_tree

from headlong.core import _native

KEY_HEADS, GROUP, SIZE = 2, 3, 40
QUERIES, KEYS = KEY_HEADS * GROUP * SIZE, KEY_HEADS * SIZE
# The tree's branches cross the boundary of the fourth split.
LENGTH, SCALE = 1019, 0.3
SETS = [name for name in _native.kernel_sets() if name not in ("avx512", "avx512_vnni")]
CACHES = [("full", False), ("full", True), ("bfloat16", False), ("bfloat16", True)]
CACHES += [("int8", False), ("int8", True)]


def normal(rows, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, QUERIES + 2 * KEYS), np.float32)


class Layer:
    """Its prefix has runs of slots that lie together, runs that cross a block, and single slots."""

    def __init__(self, kernels=SETS[0], kind="full", rounded=False, threads=3, window=None):
        engine, shapes = _native.Engine(kernels, threads), [(KEY_HEADS, SIZE)]
        self.cache = _native.KVCache(
            engine, shapes, format=_native.CacheFormat[kind], rounded=rounded
        )
        self.program = program = _native.NativeProgram(self.cache)
        rows, out = program.add_buffer(QUERIES + 2 * KEYS), program.add_buffer(QUERIES)
        program.add_load(rows)
        program.add_store(rows, QUERIES, 0)
        rest = window or _native.MAX_SIZE, False, np.zeros(0, np.float32), 0
        program.add_attend(_native.Attender(0, KEY_HEADS * GROUP, SCALE, *rest), rows, out)
        program.add_output("out", out)
        slots = [*range(5, 705), *random.Random(0).sample(range(705, 1400), LENGTH - 700)]
        self.table = _native.SlotTable([])
        self.prefix = self.run(range(-1, LENGTH - 1), normal(LENGTH), slots)
        self.table = _native.SlotTable(slots)

    def run(self, parents, vectors, slots=None):
        slots = slots or range(2000, 2000 + len(vectors))
        positions, prefixes, extras = self.table.lay_out(0, parents)
        rows = [0] * len(slots), positions, slots, self.table.extended(slots), prefixes, extras
        return self.program.run([(*rows, [], len(slots))], vectors)["out"]

    def held(self, slots):
        """Keys and values, each as [head, key, channel]."""
        return self.cache.read(0, slots).astype(np.float64).transpose(1, 2, 0, 3)


def queries_of(vector):
    return vector[:QUERIES].reshape(KEY_HEADS, GROUP, SIZE).astype(np.float64)


def weights_of(queries, keys):
    scores = queries @ keys.T * SCALE
    return np.exp(scores - np.logaddexp.reduce(scores, 1, keepdims=True))


def attended(vector, keys, values):
    heads = zip(queries_of(vector), keys, values, strict=True)
    return np.concatenate([(weights_of(q, k) @ v).ravel() for q, k, v in heads])


@pytest.mark.parametrize("window", [None, 790])
@pytest.mark.parametrize(("kind", "rounded"), CACHES)
@pytest.mark.parametrize("kernels", SETS)
def test_a_tree_has_the_bits_of_single_rows_on_one_thread(kernels, kind, rounded, window):
    layer, single = (Layer(kernels, kind, rounded, threads, window) for threads in (3, 1))
    assert layer.prefix.tobytes() == single.prefix.tobytes()
    tree, x, trunk = random_tree(random.Random(3), 30, 1), normal(30, 1), single.table
    found = layer.run(tree.parents, x)
    tolerance = 1e-5 if not rounded else 0.02 if kernels.startswith("amx") else 2e-3
    for node in range(len(x)):
        path = [2000 + at for at in path_to(tree, node)]
        single.table = trunk.extended(path[:-1])
        assert single.run([-1], x[node, None], path[-1:]).tobytes() == found[node].tobytes()
        expected = attended(x[node], *layer.held([*trunk, *path][-(window or 0) :]))
        np.testing.assert_allclose(found[node], expected, rtol=0, atol=tolerance)
    # A row of the prefill, as decoding would compute it.
    layer.table = trunk.first(900)
    again = layer.run([-1], normal(LENGTH)[900, None], [trunk[900]])
    assert again.tobytes() == layer.prefix[900].tobytes()


@pytest.mark.parametrize(
    ("kind", "steps", "size"),
    [("full", np.inf, 48 * 4), ("bfloat16", 256, 64 * 2), ("int8", 254, 64 + 4)],
)
@pytest.mark.parametrize("kernels", SETS)
def test_a_cache_holds_the_nearest_numbers_in_fewer_bytes(kernels, kind, steps, size):
    layer = Layer(kernels, kind)
    given = normal(LENGTH)[:, QUERIES:].reshape(LENGTH, 2, KEY_HEADS, SIZE)
    unit = np.abs(given).max(-1, keepdims=True) if kind == "int8" else np.abs(given)
    assert (np.abs(layer.cache.read(0, layer.table[:]) - given) <= 1.001 * unit / steps).all()
    assert layer.cache.slot_bytes == 2 * KEY_HEADS * size


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("column", [QUERIES, QUERIES + KEYS])
@pytest.mark.parametrize(("kind", "rounded"), CACHES)
@pytest.mark.parametrize("kernels", [SETS[0], SETS[-1]])
def test_a_damaged_key_or_value_spoils_only_the_rows_that_see_it(
    kernels, kind, rounded, column, fault
):
    layer, parents, x = Layer(kernels, kind, rounded), [-1, -1, 0, 1, 2], normal(5, 1)
    x[:, 0] = 1  # An infinite key then has an infinite score.
    sound = layer.run(parents, x)
    x[1, column] = fault
    found = layer.run(parents, x)
    assert found[::2].tobytes() == sound[::2].tobytes()
    assert not np.isfinite(found[1::2, 0]).any()


def nearest_bfloat16(values):
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32).astype(np.float64)


@pytest.mark.parametrize("upper_bound", [True, False])
@pytest.mark.parametrize("kernels", SETS)
def test_sparse_attention_reads_each_heads_best_blocks_and_the_latest_keys(kernels, upper_bound):
    layer, x = Layer(kernels), normal(2, 1)
    dense, selection = (
        layer.run([-1, 0], x),
        _native.BlockSelection(layer.cache, 20, 2, upper_bound),
    )
    for entries in (100, 500, 905):
        selection.cover(layer.table, entries)
    layer.table = layer.table.with_distant(selection)
    assert layer.table.attended == 20 * 16 + LENGTH - 896
    found = layer.run([-1, 0], x)
    keys, values = layer.held([*layer.table, 2000, 2001])
    read = []
    for head in range(KEY_HEADS):
        blocks = keys[head, :896].reshape(-1, 16, SIZE)
        queries = np.concatenate([queries_of(row)[head] for row in x])[:, None]
        low, high = (queries * nearest_bfloat16(one) for one in (blocks.min(1), blocks.max(1)))
        if upper_bound:
            bounds = np.maximum(low, high).sum(-1)[:, 2:]
            scores = (bounds - bounds.max(1, keepdims=True)).max(0)
        else:
            scores = np.maximum(low.sum(-1), high.sum(-1)).mean(0)[2:]
        best = [0, 1, *(2 + np.argsort(-scores)[:18])]
        read.append(
            [*(16 * block + at for block in best for at in range(16)), *range(896, LENGTH + 2)]
        )
    chosen = ([one[head, read[head]] for head in range(KEY_HEADS)] for one in (keys, values))
    np.testing.assert_allclose(found[1], attended(x[1], *chosen), rtol=0, atol=1e-5)
    selection.set_mode(chooses=True, sparse=False)
    assert layer.run([-1, 0], x).tobytes() == dense.tobytes()


def test_distant_keys_refuse_what_does_not_fit():
    layer = Layer()
    selection = _native.BlockSelection(layer.cache, 2, 0, True)
    selection.cover(layer.table, 160)
    store = _native.CompressedKV(layer.cache, 4, 2, [])
    layer.table = layer.table.with_distant(selection).first(159)
    for call in [
        lambda: layer.run([-1, -1], normal(2)),
        lambda: selection.cover(layer.table, 160),
        lambda: selection.cover(_native.SlotTable([10**6] * 200), 200),
        lambda: _native.BlockSelection(layer.cache, 2, 3, True),
        lambda: _native.CompressedKV(layer.cache, 3, 2, []),
        lambda: _native.CompressedKV(layer.cache, 0, 0, [[[0]]]),
        lambda: _native.CompressedKV(layer.cache, 0, 0, [[[0], [SIZE]]]),
        lambda: store.append([10**6]),
        lambda: store.keep_heaviest(1),
        lambda: layer.cache.forget([-1]),
    ]:
        with pytest.raises(ValueError, match=r"\w"):
            call()
