"""The native engine on its own: its arithmetic at the edges, and what it refuses."""

import dataclasses

import numpy as np
import pytest
import torch
from support import open_sequence, run_rows
from tiny import VOCABULARY

import headlong
from headlong.core import _native

NONE = _native.Activation.none


@pytest.fixture(params=_native.kernel_sets())
def engine(request):
    return _native.Engine(request.param, 2)


def head_giving(engine, values, activation=NONE):
    """A head whose logits are the activation of `values`."""
    matrix = engine.pack([np.ascontiguousarray(values[:, None])], False)
    head = _native.LMHeadKernel(engine, _native.NativeProjection(matrix, None, None, activation))
    (finite,) = head.prepare(np.ones((1, 1), np.float32))
    best = head.best(0) if finite else -1
    return head, best


def test_every_float16_is_widened_exactly(engine):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    head, _ = head_giving(engine, values)
    np.testing.assert_array_equal(head.logits(0), values.astype(np.float32))


@pytest.mark.parametrize("name", ["relu", "silu", "gelu", "gelu_tanh"])
def test_activations(engine, name):
    values = np.concatenate([np.linspace(-12, 12, 4001), [-1e4, -100, 100, 1e4]]).astype(np.float32)
    function = getattr(torch.nn.functional, name.removesuffix("_tanh"))
    options = {"approximate": "tanh"} if name == "gelu_tanh" else {}
    expected = function(torch.tensor(values).double(), **options).numpy()
    head, _ = head_giving(engine, values, _native.Activation[name])
    np.testing.assert_allclose(head.logits(0), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("size", [1, 3, 16, 37, 1000])
def test_ties_go_to_the_lowest_id(engine, size):
    rng = np.random.default_rng(size)
    for _ in range(30):
        values = rng.integers(-9, 0, size).astype(np.float32)
        head, best = head_giving(engine, values)
        order = np.argsort(-values, kind="stable")
        assert best == order[0]
        assert head.top(0, 5) == [(token, values[token]) for token in order[:5]]
        assert head.log_sum_exp(0) == pytest.approx(np.logaddexp.reduce(values), abs=1e-5)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_is_noticed(engine, poison):
    for at in (0, 20, 36):
        values = np.zeros(37, np.float32)
        values[at] = poison
        assert head_giving(engine, values)[1] == -1


@pytest.mark.parametrize(
    "damage",
    [
        {"tokens": [3, VOCABULARY]},
        {"tokens": [-1, 3]},
        {"tokens": [-2, 3], "vectors": np.zeros((1, 44), np.float32)},
        {"tokens": [-1, 3], "vectors": np.zeros((1, 5), np.float32)},
        {"tokens": [-1, -1], "vectors": np.zeros((1, 44), np.float32)},
        {"tokens": [3]},
        {"positions": [0, -1]},
        {"positions": [0, 2**30]},
        {"slots": [0, -1]},
        {"slots": [0, 2**30]},
        {"table": [0, 10**6]},
        {"table": []},
        {"prefixes": [0, 2]},
        {"prefixes": [1, 3]},
        {"prefixes": [1, 1], "extras": [(), (2,)]},
        {"prefixes": [1, 1], "extras": [(), (0,)]},
        {"prefixes": [1, 1], "extras": [(), (1, 1)]},
        {"source": []},
        {"source": [10**6]},
        {"outputs": 3},
        {"outputs": -1},
    ],
    ids=str,
)
def test_rows_out_of_range_are_refused(checkpoint, damage):
    rows = open_sequence(headlong.load(checkpoint("t5")), [5, 6]).rows([3, 4])
    (expected,) = run_rows(rows)
    with pytest.raises(ValueError, match=r"range|needs|never written|do not fit"):
        run_rows(dataclasses.replace(rows, **damage))
    np.testing.assert_array_equal(run_rows(rows)[0], expected)


def test_operations_that_do_not_fit_are_refused(engine):
    weights = np.ones((8, 4), np.float32)
    matrix = engine.pack([weights], False)
    projection = _native.NativeProjection(matrix, None, None, NONE)
    program = _native.NativeProgram(_native.KVCache(engine, [(2, 4)] * 2))
    four, eight = program.add_buffer(4), program.add_buffer(8)
    head, none = _native.LMHeadKernel(engine, projection), np.zeros(0, np.float32)
    int8, attender = _native.Precision.int8, _native.Attender(0, 2, 1.0, 9, False, none, 0)
    misfits = [
        lambda: engine.pack([], False),
        lambda: engine.pack([weights, weights[:, :2].copy()], False),
        lambda: engine.pack([weights], True),
        lambda: engine.pack([weights.astype(np.int8)], False),
        lambda: engine.pack([weights], False, int8, weights[0, :3]),
        lambda: engine.pack([weights], False, int8, weights[0] * 0),
        lambda: engine.pack([weights], False, _native.Precision.full, weights[0]),
        lambda: program.add_embed(engine.pack([weights], False, int8), 1.0, four),
        lambda: _native.NativeProjection(
            matrix, _native.NativeNorm(weights[0, :3], none, 1e-6), None, NONE
        ),
        lambda: _native.NativeProjection(matrix, None, weights[0], NONE),
        lambda: program.add_embed(matrix, 1.0, eight),
        lambda: program.add_positions(matrix, 8, four),
        lambda: _native.NativeNorm(weights[0], weights[0, :3], 1e-6),
        lambda: program.add_normalise(
            _native.NativeNorm(weights[0], none, 1e-6), eight, eight, 1, 2, False
        ),
        lambda: program.add_normalise(
            _native.NativeNorm(weights[0], none, 1e-6), eight, four, 0, 2, False
        ),
        lambda: program.add_linear(projection, eight, four, False),
        lambda: program.add_linear(projection, four, 9, False),
        lambda: program.add_rope_table([1.0], four),
        lambda: program.add_rope(eight, 3, four, 4),
        lambda: program.add_store(eight, 0, 0),
        lambda: program.add_attend(_native.Attender(2, 2, 1.0, 9, False, none, 0), eight, four),
        lambda: program.add_attend(attender, four, eight),
        lambda: program.add_keep_outputs([5]),
        lambda: program.add_output("out", 5),
        lambda: [program.add_output("out", buffer) for buffer in (four, eight)],
        lambda: program.add_attend(attender, eight, program.add_buffer(8), "out"),
        lambda: program.run([], weights[0]),
        lambda: program.add_load(5),
        lambda: _native.KVCache(engine, [(2, 4)] * 2).read(0, [0]),
        lambda: _native.KVCache(engine, [(2, 4)] * 2).read(2, []),
        lambda: head.prepare(np.ones((1, 5), np.float32)),
        lambda: head.logits(0),
        lambda: _native.Engine("no such set", 1),
    ]
    for misfit in misfits:
        with pytest.raises(ValueError, match=r"\w"):
            misfit()
