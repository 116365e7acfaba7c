"""From integer weights to bfloat16. `quantization.py` describes their layout."""

import triton
import triton.language as tl

from headlong.backends.triton.kernels.arithmetic import INTERPRETED, narrow, upper_half

# So many neighbouring weights share a scale.
GROUP = tl.constexpr(32)
# Four bytes in $4 give their low nibbles in $0 and $1, and their high ones in $2 and $3, each as
# the bfloat16 128 + nibble. The compiler's own code takes a byte at a time.
SPREAD_NIBBLES = tl.constexpr("""{
    .reg .b32 a, b, c, d;
    prmt.b32 a, $4, 0, 0x4140;
    prmt.b32 b, $4, 0, 0x4342;
    shr.b32 c, a, 4;
    shr.b32 d, b, 4;
    lop3.b32 $0, a, 0x000F000F, 0x43004300, 0xEA;
    lop3.b32 $1, b, 0x000F000F, 0x43004300, 0xEA;
    lop3.b32 $2, c, 0x000F000F, 0x43004300, 0xEA;
    lop3.b32 $3, d, 0x000F000F, 0x43004300, 0xEA;
}""")


@triton.jit
def nibbles_of(tile: tl.tensor, zero: tl.constexpr) -> tl.tensor:
    """The codes in the low nibbles, and those in the high ones, less `zero`."""
    if INTERPRETED:
        low, high = (tile & 15).to(tl.float32) + 128, (tile >> 4).to(tl.float32) + 128
    else:
        low, high = tl.inline_asm_elementwise(
            SPREAD_NIBBLES, "=r,=r,=r,=r,r", [tile], (tl.bfloat16, tl.bfloat16), True, 4
        )
    return low - (128.0 + zero), high - (128.0 + zero)


@triton.jit
def scaled(codes: tl.tensor, pair: tl.tensor) -> tl.tensor:
    """Two groups of codes for each output, times the two scales in its word of `pair`."""
    # With tl.where in place of these, the compiler sends the weights through shared memory again.
    scales = tl.join(upper_half(pair << 16), upper_half(pair))[:, :, None]
    scales = tl.reshape(tl.broadcast_to(scales, (codes.shape[0], 2, GROUP)), codes.shape)
    if INTERPRETED:
        weights = narrow(codes.to(tl.float32) * scales.to(tl.float32))
    else:
        weights = codes.to(tl.bfloat16) * scales
    return weights
