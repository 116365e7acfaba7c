"""Arithmetic in bfloat16, and float32 arithmetic that is built from it.

Triton's interpreter holds bfloat16 as integers, and truncates to it. So under INTERPRETED, what
the hardware does in bfloat16 is done in float32, and rounded by hand.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def narrow(value: tl.tensor) -> tl.tensor:
    """The nearest bfloat16."""
    if INTERPRETED:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(tl.abs(value) <= INFINITY, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(tl.bfloat16)
    return result


@triton.jit
def product(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """sums + left @ right, on the tensor cores."""
    if INTERPRETED:
        # NumPy's order of summation may depend on the row. In float64 that does not show.
        exact = tl.dot(
            left.to(tl.float32).to(tl.float64),
            right.to(tl.float32).to(tl.float64),
            out_dtype=tl.float64,
        )
        sums += exact.to(tl.float32)
    else:
        sums = tl.dot(left, right, sums)
    return sums


@triton.jit
def upper_half(bits: tl.tensor) -> tl.tensor:
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def pieces_of(value: tl.tensor) -> tl.tensor:
    """Three bfloat16 values whose sum is this float32, largest first.

    Integer instructions are several times as quick as conversions. Only the first piece is
    rounded, so the second keeps a NaN.
    """
    high = (value.to(tl.int32, bitcast=True) + 0x8000) & -0x10000
    rest = value - high.to(tl.float32, bitcast=True)
    middle = rest.to(tl.int32, bitcast=True) & -0x10000
    low = (rest - middle.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
    return upper_half(high), upper_half(middle), upper_half(low)


@triton.jit
def precise_product(
    left: tl.tensor, high: tl.tensor, middle: tl.tensor, low: tl.tensor
) -> tl.tensor:
    """left @ (high + middle + low), without the products that are too small for float32 to hold.

    Tensor cores truncate their sums, so the small products come first, and the caller adds the
    result to its own sums.
    """
    sums = tl.zeros((left.shape[0], high.shape[1]), tl.float32)
    if left.dtype == tl.bfloat16:
        largest = left
    else:
        largest, second, third = pieces_of(left.to(tl.float32))
        if left.dtype == tl.float32:
            sums = product(third, high, sums)
        sums = product(second, high, product(second, middle, sums))
    return product(largest, high, product(largest, middle, product(largest, low, sums)))


@triton.jit
def stage(
    values: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    staged: tl.tensor,
    input_scales: tl.tensor,
    stride: tl.constexpr,
    pieces: tl.constexpr,
) -> None:
    """Writes a linear layer's inputs as its kernel reads them: [rows, pieces, inputs]."""
    if input_scales is not None:
        values *= tl.load(input_scales + column + 0 * row, mask, other=0)
    to = staged + row.to(tl.int64) * (pieces * stride) + column
    if pieces == 1:
        tl.store(to, narrow(values), mask)
    else:
        high, middle, low = pieces_of(values)
        tl.store(to, high, mask)
        tl.store(to + stride, middle, mask)
        tl.store(to + 2 * stride, low, mask)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential form would lose digits, so there it is Taylor's series."""
    square = x * x
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    return tl.where(tl.abs(x) < 0.3, x + x * square * series, 1 - 2 / (1 + tl.exp(2 * x)))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # The quotient undoes the rounding of this sum, which would swamp a short time step.
    total = 1 + small
    log = tl.where(total == 1, small, tl.log(total) * small / (total - 1))
    return tl.where(x > 0, x + log, log)


@triton.jit
def activate(x: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == "relu":
        x = tl.where(x < 0, 0.0, x)  # Unlike tl.maximum, this keeps a NaN.
    elif activation == "silu":
        x = x / (1 + tl.exp(-x))
    elif activation == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif activation == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif activation == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif activation == "tanh":
        x = tanh(x)
    else:
        tl.static_assert(activation == "none")
    return x


@triton.jit
def gate(gates: tl.tensor, values: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == "clamped_swiglu":
        gates = tl.where(gates > 7, 7.0, gates)
        values = tl.where(values > 7, 7.0, tl.where(values < -7, -7.0, values)) + 1
        gates = gates / (1 + tl.exp(-1.702 * gates))
    else:
        gates = activate(gates, activation)
    return gates * values
