"""A linear layer after a ReLU skips zeros, and gives the bits that it would without that."""

import numpy as np
import pytest

from headlong.core import _native

WIDTH, INNER = 40, 300


def feed_forward(kernels, precision, kind, skips, down=None):
    rng, engine = np.random.default_rng(3), _native.Engine(kernels, 3)
    up = rng.standard_normal((INNER, WIDTH), np.float32)
    down = rng.standard_normal((WIDTH, INNER), np.float32) if down is None else down
    stored = (down.view(np.uint32) >> 16 if kind is np.uint16 else down).astype(kind)
    program = _native.NativeProgram(_native.KVCache(engine, [(1, 1)]))
    hidden, inner, out, aside = map(program.add_buffer, (WIDTH, INNER, WIDTH, INNER))
    relu, none = _native.Activation.relu, _native.Activation.none
    bias = np.full(INNER, -8, np.float32)
    first = _native.NativeProjection(engine.pack([up], False), None, bias, relu)
    matrix = engine.pack([stored], False, _native.Precision[precision])
    program.add_load(hidden)
    program.add_linear(first, hidden, inner, False)
    if not skips:
        # The layer then does not follow the ReLU that wrote its input.
        program.add_linear(first, hidden, aside, False)
    program.add_linear(_native.NativeProjection(matrix, None, None, none), inner, out, False)
    program.add_output("out", out)

    def run(rows):
        count, slots = len(rows), list(range(len(rows)))
        segment = [-1] * count, slots, slots, slots, [1] * count, [()] * count, [], count
        return program.run([segment], rows)["out"]

    return run


@pytest.mark.parametrize("kernels", _native.kernel_sets())
@pytest.mark.parametrize(
    ("precision", "kind"),
    [
        *[("full", kind) for kind in (np.float32, np.float16, np.uint16)],
        *[(precision, np.float32) for precision in ("bfloat16", "int8", "int4")],
    ],
)
def test_skipping_changes_no_bit(kernels, precision, kind):
    skipping, dense = (feed_forward(kernels, precision, kind, skips) for skips in (True, False))
    rows = np.random.default_rng(4).standard_normal((45, WIDTH), np.float32)
    # From no input above zero to half of them.
    rows *= np.linspace(0, 2, 45, dtype=np.float32)[:, None] ** 4
    expected = dense(rows)
    assert not expected[0].any()
    assert expected[-1].all()
    for first, count in [(0, 45), (0, 3), (20, 1), (22, 2), (44, 1), (15, 6), (10, 15)]:
        ours = skipping(rows[first : first + count])
        assert ours.tobytes() == expected[first : first + count].tobytes()


@pytest.mark.parametrize("kernels", _native.kernel_sets())
def test_a_damaged_weight_shows_although_its_input_is_zero(kernels):
    down = np.ones((WIDTH, INNER), np.float32)
    down[5, 17] = np.inf
    out = feed_forward(kernels, "full", np.float32, True, down)(np.zeros((1, WIDTH), np.float32))
    assert np.isnan(out[0]).nonzero()[0].tolist() == [5]
