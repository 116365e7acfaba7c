"""Keeps the columns of reStructuredText's tables aligned when their cells change."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from docutils.utils import column_width

from headlong.editing.formats.base import Splice, spliced

_GRID_BORDER = re.compile(r"\s*\+(?:[-=]+\+)+\s*$")
_SIMPLE_BORDER = re.compile(r"\s*=+(?: +=+)+\s*$")


class _CellLine(NamedTuple):
    """One line's part between two borders of columns."""

    # The borders, as columns on the screen.
    left: int
    right: int
    # Where in the file it ends, and the spaces that it has there.
    end: int
    padding: int
    growth: int
    filler: str


def realigned(
    lines: Sequence[str], starts: Sequence[int], splices: Mapping[int, list[Splice]]
) -> Iterator[Splice]:
    """`splices` are by their line."""
    for table, is_grid in _tables(lines):
        if not any(line in splices for line in table):
            continue
        borders = _borders([lines[line] for line in table], is_grid)
        cells = [
            cell
            for line in table
            for cell in _cells(lines[line], starts[line], splices.get(line, []), borders, is_grid)
        ]
        # A grid's cell keeps a space before its border.
        wider = Counter[int]()
        for cell in cells:
            room = max(0, cell.padding - is_grid)
            wider[cell.right] = max(wider[cell.right], cell.growth - room)
        for cell in cells:
            extra = sum(wider[one] for one in borders if cell.left < one <= cell.right)
            if (by := extra - cell.growth) and cell.filler:
                yield Splice(cell.end + min(0, by), cell.end, cell.filler * by)


def _tables(lines: Sequence[str]) -> Iterator[tuple[range, bool]]:
    at = 0
    while at < len(lines):
        end = at + 1
        if _GRID_BORDER.match(lines[at]):
            while end < len(lines) and lines[end].lstrip().startswith(("+", "|")):
                end += 1
            yield range(at, end), True
        elif _SIMPLE_BORDER.match(lines[at]):
            while end < len(lines) and not (
                end > at + 1 and _SIMPLE_BORDER.match(lines[end - 1]) and not lines[end].strip()
            ):
                end += 1
            yield range(at, end), False
        at = end


def _borders(lines: Sequence[str], is_grid: bool) -> list[int]:
    if not is_grid:
        return [found.end() for found in re.finditer("=+", lines[0].expandtabs())]
    rules = filter(_GRID_BORDER.match, lines)
    return sorted({found.start() for rule in rules for found in re.finditer(r"\+", rule)})


def _cells(
    line: str, start: int, splices: list[Splice], borders: list[int], is_grid: bool
) -> Iterator[_CellLine]:
    line = line.rstrip()
    columns = list(accumulate(map(column_width, line), initial=0))
    left, first = -1, 0
    for border in borders:
        end = min(bisect_left(columns, border), len(line))
        last = not is_grid and (border == borders[-1] or end == len(line))
        if not last and line[end : end + 1] not in (("+", "|") if is_grid else (" ",)):
            continue
        end = len(line) if last else end
        old = line[first:end]
        own = [
            Splice(splice.start - start, splice.end - start, splice.text)
            for splice in splices
            if first <= splice.start - start and splice.end - start <= end
        ]
        growth = column_width(spliced(line, own, first, end)) - column_width(old)
        is_rule = bool(old.strip("+| ")) and not old.strip("+| ").strip("-=") and len(old) > 2
        padding = len(old) - len(old.rstrip()) + max(0, border - columns[end])
        filler = old[-1] if is_rule else "" if last else " "
        # The last column of a simple table has no limit.
        unlimited = not is_grid and border == borders[-1]
        yield _CellLine(left, border, start + end, padding, growth * (not unlimited), filler)
        if last:
            return
        left, first = border, end + 1
