"""Weights in GGML's blocks, in the layout that `block_layout.py` describes.

A weight is a small integer times its group's scale, plus an offset in some formats. The integers
are exact in bfloat16, so the tensor cores multiply those, and the sums are then scaled in float32.
"""

import triton
import triton.language as tl

from headlong.backends.triton.kernels.arithmetic import INTERPRETED, product, upper_half
from headlong.backends.triton.kernels.dequantize import nibbles_of

# The weights of a super-block, whose scales share a factor.
_SUPER = tl.constexpr(256)


def _table(*values: int) -> tl.constexpr:
    """Eight integers, each plus 128 in a byte."""
    return tl.constexpr(int.from_bytes(bytes(one + 128 for one in values), "little"))


_IQ4_LOW = _table(-127, -104, -83, -65, -49, -35, -22, -10)
_IQ4_HIGH = _table(1, 13, 25, 38, 53, 69, 89, 113)


@triton.constexpr_function
def group_size(name: str) -> int:
    return 16 if name == "Q6_K" else 32


@triton.constexpr_function
def high_bits(name: str) -> int:
    """Those of a code beyond its nibble."""
    return {"Q5_0": 1, "Q5_1": 1, "Q5_K": 1, "Q6_K": 2}.get(name, 0)


@triton.constexpr_function
def _zero(name: str) -> int:
    return {"Q4_0": 8, "Q5_0": 16, "Q6_K": 32}.get(name, 0)


@triton.constexpr_function
def _has_offsets(name: str) -> bool:
    return name in ("Q5_1", "Q4_K", "Q5_K")


@triton.jit
def _field(words: tl.tensor, number: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """In the low bits of the result. Only loads of whole words can be made ahead of their turn."""
    return tl.load(words + number // (32 // bits)) >> number % (32 // bits) * bits


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _less(byte: tl.tensor, zero: tl.constexpr) -> tl.tensor:
    """As a float. This is several times as quick as a conversion."""
    return (byte | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + zero)


@triton.jit
def _looked_up(nibble: tl.tensor) -> tl.tensor:
    eight = tl.where(
        nibble < 8, tl.full((), _IQ4_LOW, tl.uint64), tl.full((), _IQ4_HIGH, tl.uint64)
    )
    return _less((eight >> ((nibble & 7) * 8).to(tl.uint64)).to(tl.int32) & 255, 128)


@triton.jit
def _integers(
    code: tl.tensor, words: tl.tensor, group: tl.tensor, lane: tl.tensor, name: tl.constexpr
) -> tl.tensor:
    """From the nibbles of a group, or in Q8_0 from its bytes."""
    if name == "Q8_0":
        integers = _less(code, 128)
    elif name == "MXFP4":
        # E2M1's bits in their places in a float16. This gives twice its value, as GGML does.
        integers = _half((code << 9 | code << 12) & 0x8E00) * 2.0**15
    elif name == "IQ4_NL" or name == "IQ4_XS":
        integers = _looked_up(code)
    else:
        bits: tl.constexpr = high_bits(name)
        if bits > 0:
            code |= (tl.load(words + group) >> lane * bits & (1 << bits) - 1) << 4
        integers = _less(code, _zero(name))
    return integers


@triton.jit
def _scales(
    words: tl.tensor, group: tl.tensor, name: tl.constexpr, inputs: tl.constexpr
) -> tl.tensor:
    """Each group's scale, and its offset."""
    groups: tl.constexpr = inputs // group_size(name)
    block, offset = group // (_SUPER // group_size(name)), 0.0
    if high_bits(name) > 0:
        words += groups
    if name == "MXFP4":
        exponent = _field(words, group, 8) & 255
        bits = tl.where(exponent < 2, 0x00200000 << (exponent & 1), (exponent - 1) << 23)
        scale = bits.to(tl.float32, bitcast=True)
    elif name == "Q5_1":
        pair = tl.load(words + group)
        scale, offset = _half(pair), _half(pair >> 16)
    elif _has_offsets(name):
        own, pair = _field(words, group, 16), tl.load(words + groups // 2 + block)
        scale = _half(pair) * _less(own & 255, 0)
        offset = -(_half(pair >> 16) * _less(own >> 8 & 255, 0))
    elif name == "Q6_K" or name == "IQ4_XS":
        own, shared = _field(words, group, 8), _field(words + groups // 4, block, 16)
        scale = _half(shared) * _less(own & 255, 128)
    else:
        scale = _half(_field(words, group, 16))
    return scale, offset


@triton.jit
def block_weights(
    codes: tl.tensor, words: tl.tensor, column: tl.tensor, name: tl.constexpr, inputs: tl.constexpr
) -> tl.tensor:
    """The float32 values of these columns, in the rows at which the pointers start."""
    size: tl.constexpr = group_size(name)
    group, lane = column // size, column % size
    if name == "Q8_0":
        code = tl.load(codes + column).to(tl.int32)
    else:
        code = tl.load(codes + group // 2 * size + lane).to(tl.int32) >> group % 2 * 4 & 15
    scale, offset = _scales(words, group, name, inputs)
    weights = scale * _integers(code, words, group, lane, name)
    if _has_offsets(name):
        weights += offset
    return weights


@triton.jit
def _pair_of_groups(
    codes: tl.tensor, words: tl.tensor, group: tl.tensor, lane: tl.tensor, name: tl.constexpr
) -> tl.tensor:
    """The integers of an even group and of the next, in bfloat16."""
    size: tl.constexpr = group_size(name)
    if name == "Q8_0":
        low = tl.load(codes + group * size + lane).to(tl.int32)
        high = tl.load(codes + (group + 1) * size + lane).to(tl.int32)
    else:
        tile = tl.load(codes + group // 2 * size + lane)
        low, high = tile.to(tl.int32) & 15, tile.to(tl.int32) >> 4
    if name == "Q4_0" or name == "Q4_K":
        first, second = nibbles_of(tile, _zero(name))
    else:
        first = _integers(low, words, group, lane, name).to(tl.int32, bitcast=True)
        second = _integers(high, words, group + 1, lane, name).to(tl.int32, bitcast=True)
        first, second = upper_half(first), upper_half(second)
    return first, second


@triton.jit
def _ones_like(integers: tl.tensor) -> tl.tensor:
    """A constant would be written to shared memory for each product. This stays in registers."""
    return (integers.to(tl.float32) if INTERPRETED else integers) * 0 + 1


@triton.jit
def block_sums(
    source: tl.tensor,
    live: tl.tensor,
    codes: tl.tensor,
    words: tl.tensor,
    name: tl.constexpr,
    inputs: tl.constexpr,
    padded_inputs: tl.constexpr,
    source_stride: tl.constexpr,
    pieces: tl.constexpr,
    splits: tl.constexpr,
    tile_inputs: tl.constexpr,
    stages: tl.constexpr,
) -> tl.tensor:
    """[outputs, rows] over this program's split of the inputs, from pointers to their rows."""
    size: tl.constexpr = group_size(name)
    share: tl.constexpr = (padded_inputs // tile_inputs + splits - 1) // splits * tile_inputs
    lane = tl.arange(0, size)[None, :]
    sums = tl.zeros((codes.shape[0], source.shape[0]), tl.float32)
    for step in tl.range(0, share, tile_inputs, num_stages=stages):
        # The last split may repeat its last weights, with zeros for inputs.
        at = tl.program_id(2) * share + step
        first = tl.minimum(at, padded_inputs - tile_inputs) // tile_inputs * (tile_inputs // size)
        for even in tl.static_range(0, tile_inputs // size, 2):
            pair = _pair_of_groups(codes, words, first + even, lane, name)
            for odd in tl.static_range(2):
                start = at + (even + odd) * size
                exists = live & (start + lane < inputs)
                part, totals = tl.zeros_like(sums), tl.zeros_like(sums)
                # Tensor cores truncate their sums, so the smallest piece comes first.
                for piece in tl.static_range(pieces):
                    given = source + (pieces - 1 - piece) * source_stride + start + lane
                    x = tl.trans(tl.load(given, exists, other=0.0))
                    part = product(pair[odd], x, part)
                    if _has_offsets(name):
                        totals = product(_ones_like(pair[0]), x, totals)
                scale, offset = _scales(words, first + even + odd, name, padded_inputs)
                sums = tl.fma(part, scale, sums)
                if _has_offsets(name):
                    sums = tl.fma(totals, offset, sums)
    return sums
