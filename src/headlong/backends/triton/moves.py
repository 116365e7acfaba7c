"""The launch that copies rows, or looks them up in a table."""

from typing import NamedTuple

import torch

from headlong.backends.triton.kernels.rowwise import move_rows
from headlong.backends.triton.plans import TILE_FLOATS, Launch, divide_up, launch, power_of_two


class BlockWords(NamedTuple):
    """What a table in blocks has beside its codes."""

    format: str
    words: torch.Tensor
    padded_width: int


def move(
    indices: torch.Tensor,
    source: torch.Tensor,
    out: torch.Tensor,
    *,
    read: object = None,
    written: object = None,
    scale: float = 1.0,
    add: bool = False,
    blocks: BlockWords | None = None,
) -> Launch:
    """Fills `out`. `read` and `written` are fields of a row's record."""
    rows, width = out.shape
    block = min(power_of_two(width), TILE_FLOATS)
    return launch(
        move_rows,
        divide_up(rows, TILE_FLOATS // block),
        divide_up(width, block),
        indices=indices,
        source=source,
        words=blocks.words if blocks else None,
        out=out,
        scale=float(scale),
        blocks=blocks.format if blocks else None,
        padded_width=blocks.padded_width if blocks else 0,
        word_stride=blocks.words.stride(0) if blocks else 0,
        source_stride=source.stride(0),
        out_stride=out.stride(0),
        width=width,
        source_field=read,
        out_field=written,
        add=add,
        tile_rows=TILE_FLOATS // block,
        block=block,
    )
