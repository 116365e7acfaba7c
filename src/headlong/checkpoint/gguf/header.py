"""The header of a GGUF file: its metadata, and where each tensor lies.

The gguf package's reader takes seconds over a vocabulary, believes the counts that it reads, and
needs the whole file.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from headlong.checkpoint.block_formats import BLOCK_FORMATS, BlockFormat
from headlong.checkpoint.gguf.parts import GgufPart
from headlong.core.errors import HeadlongError, brief

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128 * 2**20
MAX_ENTRIES = 2**16
MAX_ARRAY_ITEMS = 2**22
_MAX_DIMENSIONS = 4
_FIRST_READ = 2**20

# The types of values, by their numbers.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")

# The types of tensors that are not widened, by their numbers. Only others import the gguf package.
_TENSOR_TYPES = {
    0: BlockFormat("F32", 1, 4),
    1: BlockFormat("F16", 1, 2),
    30: BlockFormat("BF16", 1, 2),
} | {
    number: BLOCK_FORMATS[name]
    for name, number in {
        "Q4_0": 2,
        "Q5_0": 6,
        "Q5_1": 7,
        "Q8_0": 8,
        "Q4_K": 12,
        "Q5_K": 13,
        "Q6_K": 14,
        "IQ4_NL": 20,
        "IQ4_XS": 23,
        "MXFP4": 39,
    }.items()
}


class StringArray:
    """Decoded only when it is read, since a vocabulary as objects takes five times the memory."""

    def __init__(self, data: bytes, lengths: Sequence[int]) -> None:
        # As in the file: each string follows its length.
        self._data = data
        self.lengths = np.array(lengths, np.int32)

    def __iter__(self) -> Iterator[str]:
        data, ends = self._data, np.cumsum(self.lengths + _LENGTH.size)
        spans = zip((ends - self.lengths).tolist(), ends.tolist(), strict=True)
        return iter([data[start:end].decode("utf-8", "replace") for start, end in spans])

    def words(self) -> list[str]:
        """All strings, split at their spaces. No Python runs for each of them."""
        data, kept = np.frombuffer(self._data, np.uint8).copy(), np.ones(len(self._data), bool)
        starts = np.cumsum(self.lengths + _LENGTH.size) - self.lengths
        data[starts - 1] = ord(" ")
        for back in range(2, _LENGTH.size + 1):
            kept[starts - back] = False
        return data[kept].tobytes().decode(errors="replace").split(" ")[1:]


class TensorEntry(NamedTuple):
    name: str
    format: BlockFormat
    # In weights, with the inputs last.
    shape: tuple[int, ...]
    part: GgufPart
    start: int

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape) // self.format.weights * self.format.bytes


class GgufHeader(NamedTuple):
    # An array is a StringArray, or one of numpy.
    metadata: dict[str, Any]
    tensors: list[TensorEntry]


def read_header(part: GgufPart) -> GgufHeader:
    cursor = _Cursor(part)
    _check_version(cursor)
    tensors = cursor.count("tensors", MAX_ENTRIES, least_bytes=32)
    metadata: dict[str, Any] = {}
    for _ in range(cursor.count("keys", MAX_ENTRIES, least_bytes=13)):
        if (key := cursor.string()) in metadata:
            raise part.damaged(f"it has the key {brief(key)} twice")
        metadata[key] = cursor.value(cursor.number("I"))
    entries = [_tensor_entry(cursor) for _ in range(tensors)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 8 or alignment % 8:
        raise part.damaged(f"its alignment is {brief(alignment)}, not a multiple of 8")
    body = end = cursor.at + -cursor.at % alignment
    entries = [entry._replace(start=body + entry.start) for entry in entries]
    for entry in sorted(entries, key=lambda entry: entry.start):
        if entry.start < end or entry.start % alignment:
            raise part.damaged(f"the tensor {brief(entry.name)} is misplaced")
        end = entry.stop
    if entries and end > part.size:
        raise part.damaged(f"it has {part.size:,} bytes, and its tensors need {end:,}")
    return GgufHeader(metadata, entries)


def _check_version(cursor: "_Cursor") -> None:
    name = cursor.part.name
    if cursor.part.size < len(MAGIC) or cursor.take(len(MAGIC)) != MAGIC:
        start = cursor.part.read(0, min(cursor.part.size, 64))
        if start[:4][::-1] in (b"ggml", b"ggmf", b"ggjt"):
            raise HeadlongError(f"{name} is in the format that GGUF replaced. Get it as GGUF.")
        if start.startswith(b"version ") and b"git-lfs" in start:
            raise HeadlongError(f"{name} is only a pointer of Git LFS. Run `git lfs pull`.")
        raise cursor.part.damaged("it is no GGUF file")
    version = cursor.number("I")
    if version in (2 << 24, 3 << 24):
        raise HeadlongError(f"{name} is big-endian. Convert it with gguf-convert-endian.")
    if version not in (2, 3):
        raise HeadlongError(f"{name} has version {version} of GGUF. Headlong reads 2 and 3.")


def _tensor_entry(cursor: "_Cursor") -> TensorEntry:
    name, part = cursor.string(), cursor.part
    if not 0 < (rank := cursor.number("I")) <= _MAX_DIMENSIONS:
        raise part.damaged(f"the tensor {brief(name)} has {rank} dimensions")
    shape = tuple(cursor.number("Q") for _ in range(rank))[::-1]
    number, start = cursor.number("I"), cursor.number("Q")
    if (kind := _TENSOR_TYPES.get(number) or _other_type(number)) is None:
        raise HeadlongError(
            f"The tensor {brief(name)} of {part.name} has GGML's type {number}, which Headlong "
            "does not know. Choose another quantization."
        )
    if 0 in shape or shape[-1] % kind.weights:
        raise part.damaged(f"the {kind.name} tensor {brief(name)} has the shape {shape}")
    return TensorEntry(name, kind, shape, part, start)


def _other_type(number: int) -> BlockFormat | None:
    from gguf import GGML_QUANT_SIZES

    known = (BlockFormat(k.name, *sizes) for k, sizes in GGML_QUANT_SIZES.items() if k == number)
    return next(known, None)


class _Cursor:
    """Reads on from the start of a file. Every length is checked before anything is fetched."""

    def __init__(self, part: GgufPart) -> None:
        self.part, self.at = part, 0
        self._data = bytearray()

    def take(self, count: int) -> bytes:
        self._fetch_to(self.at + count)
        self.at += count
        return bytes(self._data[self.at - count : self.at])

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def count(self, what: str, most: int, least_bytes: int) -> int:
        count: int = self.number("Q")
        if count * least_bytes > self.part.size - self.at:
            raise self.part.damaged(f"it is too short for the {count:,} {what} that it claims")
        if count > most:
            raise self.part.damaged(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            return self._array(self.number("I"))
        value = self.number(code := self._code(kind))
        # The shortest decimal that gives this float32 is the one that the checkpoint had.
        return float(str(np.float32(value))) if code == "f" else value

    def _array(self, kind: int) -> Any:
        if kind == _STRING:
            return self._strings(self.count("strings", MAX_ARRAY_ITEMS, _LENGTH.size))
        item = np.dtype(f"<{self._code(kind)}")
        count = self.count("numbers", MAX_ARRAY_ITEMS, item.itemsize)
        return np.frombuffer(self.take(count * item.itemsize), item)

    def _strings(self, count: int) -> StringArray:
        data, length_at, end = self._data, _LENGTH.unpack_from, self.at
        lengths: list[int] = []
        while len(lengths) < count:
            self._fetch_to(end + _LENGTH.size)
            with suppress(struct.error, OverflowError):  # At the end of what has been fetched.
                for _ in range(count - len(lengths)):
                    (length,) = length_at(data, end)
                    lengths.append(length)
                    end += 8 + length
        return StringArray(self.take(end - self.at), lengths)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self.part.damaged(f"a value at byte {self.at} has the type {kind}")
        return _NUMBERS[kind]

    def _fetch_to(self, end: int) -> None:
        if end <= (have := len(self._data)):
            return
        if end > self.part.size:
            raise self.part.damaged("it ends within its header")
        if end > MAX_HEADER_BYTES:
            raise self.part.damaged(f"its header is larger than {MAX_HEADER_BYTES >> 20} MiB")
        stop = min(max(end, 2 * have, _FIRST_READ), self.part.size, MAX_HEADER_BYTES)
        self._data += self.part.read(have, stop)
        if len(self._data) != stop:
            raise self.part.damaged("it has changed since it was opened")
