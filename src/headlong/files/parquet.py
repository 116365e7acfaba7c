"""The rows of a Parquet file, as the values that JSON has."""

import base64
import json
import os
from collections.abc import Iterator
from datetime import date, time, timedelta
from typing import Any, BinaryIO

from headlong.core.errors import HeadlongError, first_line, missing_extra
from headlong.files.encoding import MAX_TEXT_LENGTH
from headlong.files.records import Record, parse_json, too_long
from headlong.files.sources import max_unpacked_bytes

MAGIC = b"PAR1"
_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20


def read_parquet(file: BinaryIO, name: str) -> Iterator[Record]:
    """A row's number stands for its line."""
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise missing_extra("parquet", f"Reading {name}") from None
    limit = max_unpacked_bytes(file.seek(0, os.SEEK_END))
    try:
        table = ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        if len(set(names := table.schema_arrow.names)) < len(names):
            raise HeadlongError(f"{name} has two columns of one name. Rename one of them.")
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        if sum(group.total_byte_size for group in groups) > limit:
            raise HeadlongError(
                f"{name} unpacks to more than {limit >> 20} MiB. Save it without compression."
            )
        # Arrow's threads would compete with the engine's.
        batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in _rows(batch)), 1):
            text = json.dumps(row, ensure_ascii=False, default=_as_text)
            yield too_long(number) if len(text) > MAX_TEXT_LENGTH else parse_json(number, text)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise HeadlongError(
            f"Cannot read {name} as Parquet: {first_line(error).rstrip('.')}."
        ) from None


def _rows(batch: Any) -> Iterator[dict[str, object]]:
    columns = [
        map(_with_nanoseconds, column) if "[ns" in str(column.type) else column.to_pylist()
        for column in batch.columns
    ]
    return (dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True))


def _with_nanoseconds(scalar: Any) -> object:
    """Python's times end at microseconds, so Arrow needs pandas for finer ones, or drops digits."""
    import pyarrow as pa

    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.MapScalar):
        return [list(map(_with_nanoseconds, pair.values())) for pair in scalar.values]
    if isinstance(scalar, pa.ListScalar):
        return list(map(_with_nanoseconds, scalar.values))
    if isinstance(scalar, pa.StructScalar):
        return {name: _with_nanoseconds(member) for name, member in scalar.items()}
    if isinstance(scalar, pa.DictionaryScalar):
        return _with_nanoseconds(scalar.value)
    if getattr(scalar.type, "unit", None) != "ns":
        return scalar.as_py()
    micros, nanos = divmod(scalar.value, 1000)
    if isinstance(scalar, pa.DurationScalar):
        span = timedelta(microseconds=micros)
        return f"{span}{'.000000' * (not span.microseconds)}{nanos:03}" if nanos else span
    is_time = isinstance(scalar, pa.Time64Scalar)
    coarse = pa.time64("us") if is_time else pa.timestamp("us", scalar.type.tz)
    moment = pa.scalar(micros, coarse).as_py()
    if not nanos:
        return moment
    seconds, _, rest = moment.isoformat(timespec="microseconds").partition(".")
    return f"{seconds}.{rest[:6]}{nanos:03}{rest[6:]}"


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        # Older programs store text as bytes.
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)
