"""Rearranges GGML's blocks, whose odd sizes allow no aligned load. No value changes.

A row becomes its codes, as bytes, and its words, which hold all else:

- Codes. The weights that share a scale are a group. Of each two groups, the first is in the low
  nibbles and the second in the high ones. Q8_0 has a byte for each weight, which is code + 128.
- Words. If codes have five or six bits, there is first a word for each group with the bits beyond
  the nibbles. Then comes what each group has of a scale, and last each super-block's factors.
  Scales of six bits get a byte each, which makes a matrix up to 3% larger than its blocks.
"""

import torch

from headlong.backends.triton.kernels.blocks import group_size, high_bits
from headlong.checkpoint.block_formats import BlockFormat


def rearranged(
    blocks: BlockFormat, stored: torch.Tensor, inputs: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and words of rows of bytes, which are padded with zeros to so many inputs."""
    padding = inputs // blocks.weights * blocks.bytes - stored.shape[1]
    padded = torch.nn.functional.pad(stored, (0, padding))
    codes, sections = _unpacked(blocks.name, torch.unflatten(padded, 1, (-1, blocks.bytes)))
    pairs = codes.reshape(len(codes), -1, 2, group_size(blocks.name))
    packed = codes ^ 128 if blocks.name == "Q8_0" else pairs[:, :, 0] & 15 | pairs[:, :, 1] << 4
    if bits := high_bits(blocks.name):
        highs = codes.reshape(len(codes), -1, 8 // bits) >> 4 << _shifts(bits, codes)
        sections.insert(0, highs.sum(2, dtype=torch.uint8))
    words = torch.cat([section.flatten(1) for section in sections], 1)
    words = torch.nn.functional.pad(words, (0, -words.shape[1] % 4))
    return packed.flatten(1), words.view(torch.int32)


def _unpacked(name: str, blocks: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """[rows, blocks, bytes]: each weight's code, and the sections of scales.

    Signed scales get 128 added.
    """
    match name:
        case "Q8_0":
            return blocks[..., 2:], [blocks[..., :2]]
        case "Q4_0" | "IQ4_NL" | "MXFP4":
            return _fields(blocks[..., -16:], 4, 16), [blocks[..., :-16]]
        case "Q5_0" | "Q5_1":
            fifths = _fields(blocks[..., -20:-16], 1, 1)
            return _fields(blocks[..., -16:], 4, 16) | fifths << 4, [blocks[..., :-20]]
        case "Q4_K" | "Q5_K":
            codes = _fields(blocks[..., -128:], 4, 32)
            if name == "Q5_K":
                codes |= _fields(blocks[..., 16:48], 1, 32) << 4
            # Scales and then minima: those of the first four groups, and those of the last four.
            early, rest = blocks[..., 4:12], blocks[..., 12:16]
            late = _fields(rest, 4, 4) | early >> 6 << 4
            both = torch.cat([torch.unflatten(one, 2, (2, 4)) for one in (early & 63, late)], 3)
            return codes, [both.transpose(2, 3), blocks[..., :4]]
        case "Q6_K":
            low, high, scales, shared = torch.split(blocks, [128, 64, 16, 2], 2)
            return _fields(low, 4, 64) | _fields(high, 2, 32) << 4, [scales ^ 128, shared]
        case "IQ4_XS":
            shared, high, low, codes = torch.split(blocks, [2, 2, 4, 128], 2)
            scales = _fields(low, 4, 1) | _fields(high, 2, 1) << 4
            return _fields(codes, 4, 16), [scales + (128 - 32), shared]
    raise ValueError(f"the kernels lack the format {name}")


def _fields(data: torch.Tensor, bits: int, apart: int) -> torch.Tensor:
    """Each byte's fields of so many bits, lowest first, which belong so many places apart."""
    runs = torch.unflatten(data, 2, (-1, 1, apart))
    return torch.flatten(runs >> _shifts(bits, data)[:, None] & 2**bits - 1, 2)


def _shifts(bits: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=like.device)
