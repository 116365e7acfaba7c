"""The integers of one call: the rows of several sequences, laid end to end."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from headlong.backends.pytorch.cache import SPARE_SLOT
from headlong.core.rows import Rows

# Each size costs a recording. Larger calls keep a GPU busy without one.
_ROW_SIZES = (1, 16, 32, 64, 128, 256)
_FEWEST_KEYS, _FEWEST_SOURCES = 256, 64
# Few trees are deeper than this.
_EXTRAS_PER_ROW = 32


class Indices(NamedTuple):
    tokens: list[int]
    positions: list[int]
    # The rows that get scores.
    outputs: list[int]
    key_positions: list[int]
    # The pairs of a row and a key that see each other outside of the row's prefix.
    extra_rows: list[int]
    extra_keys: list[int]
    # For each row: its first key, the end of its prefix, and the same for its source.
    spans: list[int]
    # The slots that self-attention writes and reads, and those of cross-attention.
    written: list[int]
    keys: list[int]
    new_sources: list[int]
    sources: list[int]


def gather(batch: Sequence[Rows], unread: Sequence[Rows]) -> Indices:
    """`unread` are the sequences whose encoder's states have not yet become keys."""
    found = Indices(*([] for _ in Indices._fields))
    for rows in batch:
        row, first, source = len(found.tokens), len(found.keys), len(found.sources)
        for prefix, entries in zip(rows.prefixes, rows.extras, strict=True):
            found.spans.extend((first, first + prefix, source, source + len(rows.source)))
            found.extra_rows.extend([row] * len(entries))
            found.extra_keys.extend([first + entry for entry in entries])
            row += 1
        found.outputs.extend(range(row - rows.outputs, row))
        found.tokens.extend(rows.tokens)
        found.positions.extend(rows.positions)
        settled = len(rows.table) - len(rows.slots) - len(rows.side_positions)
        found.key_positions.extend((*range(settled), *rows.side_positions, *rows.positions))
        found.written.extend(rows.slots)
        found.keys.extend(rows.table)
        found.sources.extend(rows.source)
    found.new_sources.extend(slot for rows in unread for slot in rows.source)
    return found


class Padded(NamedTuple):
    """All indices in one array, in sizes that many calls share."""

    joined: npt.NDArray[np.int64]
    sizes: tuple[int, ...]
    new_sources: int


def pad(indices: Indices) -> Padded | None:
    """A row of padding sees only the first key, and writes to a slot that nobody reads."""
    rows = next((size for size in _ROW_SIZES if size >= len(indices.tokens)), None)
    if rows is None:
        return None
    keys = round_up(len(indices.keys), _FEWEST_KEYS)
    extras = round_up(len(indices.extra_rows), rows * _EXTRAS_PER_ROW)
    sources = round_up(len(indices.sources), _FEWEST_SOURCES) if indices.sources else 0
    new_sources = sources if indices.new_sources else 0
    padding = [0, 1, 0, 1] * (rows - len(indices.tokens))
    # Values, their size, and what fills it. Without extras, the first row sees the first key.
    parts = [
        (indices.tokens, rows, indices.tokens[0]),
        (indices.positions, rows, 0),
        (indices.outputs, rows, 0),
        (indices.key_positions, keys, 0),
        (indices.extra_rows, extras, _first(indices.extra_rows)),
        (indices.extra_keys, extras, _first(indices.extra_keys)),
        (indices.spans + padding, 4 * rows, 0),
        (indices.written, rows, SPARE_SLOT),
        (indices.keys, keys, indices.keys[0]),
        (indices.new_sources, new_sources, SPARE_SLOT),
        (indices.sources, sources, _first(indices.sources)),
    ]
    sizes = tuple(size for _, size, _ in parts)
    joined = np.repeat(np.array([filler for _, _, filler in parts], np.int64), sizes)
    start = 0
    for values, size, _ in parts:
        joined[start : start + len(values)] = values
        start += size
    return Padded(joined, sizes, new_sources)


def round_up(count: int, fewest: int) -> int:
    """To a power of two."""
    return max(fewest, 1 << (count - 1).bit_length())


def _first(values: list[int]) -> int:
    return values[0] if values else 0
