"""The integers that describe a pass: a header, a record for each row, and then lists."""

import triton
import triton.language as tl

# The header. A list is given by its length, and then by where it starts.
ROWS = tl.constexpr(0)
# Pairs: an entry of the slot tables, and its new value.
TABLE_EDITS = tl.constexpr(1)
# Attention's work items, and then cross-attention's.
WORK = tl.constexpr(3)
# The longest table, and then the longest source.
LONGEST = tl.constexpr(7)
# The count of walks, and a list of where each one's steps start, and then the end.
WALKS = tl.constexpr(9)
# The most forks that a walk has.
FORKS = tl.constexpr(11)
HEADER = tl.constexpr(12)

# A row's record. VECTOR and OUTPUT are its numbers among the rows that have one, or -1.
TOKEN = tl.constexpr(0)
POSITION = tl.constexpr(1)
SLOT = tl.constexpr(2)
VECTOR = tl.constexpr(3)
OUTPUT = tl.constexpr(4)
# Its attention mask, and then that of cross-attention.
MASK = tl.constexpr(5)
RECORD = tl.constexpr(15)

# A mask: of the VISIBLE keys, the first PREFIX are in the table, and the others in a list of slots.
TABLE = tl.constexpr(0)
PREFIX = tl.constexpr(1)
VISIBLE = tl.constexpr(2)
EXTRAS = tl.constexpr(3)
# Where the results of its splits start.
PARTIALS = tl.constexpr(4)
MASK_FIELDS = tl.constexpr(5)


@triton.jit
def field_of(indices: tl.tensor, row: tl.tensor, field: tl.constexpr, mask: tl.tensor) -> tl.tensor:
    return tl.load(indices + HEADER + row * RECORD + field, mask, other=0)


@triton.jit
def edit_tables(indices: tl.tensor, tables: tl.tensor, block: tl.constexpr) -> None:
    count = tl.load(indices + TABLE_EDITS)
    edits = indices + tl.load(indices + TABLE_EDITS + 1)
    for first in range(tl.program_id(0) * block, count, tl.num_programs(0) * block):
        edit = first + tl.arange(0, block)
        entry = tl.load(edits + 2 * edit, edit < count, other=0)
        tl.store(tables + entry, tl.load(edits + 2 * edit + 1, edit < count), edit < count)
