"""The user's corpus: from a list of texts or a file to an index for retrieval."""

import os
from collections.abc import Iterable, Iterator
from typing import TextIO

from headlong.api.load_options import CorpusSource
from headlong.core import checks
from headlong.core.errors import HeadlongError
from headlong.files.compression import format_suffix
from headlong.files.encoding import STANDARD_INPUT
from headlong.files.records import JSON_LINES, read_records
from headlong.files.sources import open_text
from headlong.speculative.retrieval.stores import IndexedCorpus
from headlong.tokenizer.base import Tokenizer

MAX_CHARACTERS = 2**22
# This leaves room for JSON syntax, for columns that are not read, and for wide encodings.
MAX_FILE_BYTES = 2**26
# A tokenizer takes a few hundred bytes for each character that it is given at once.
_PIECE_CHARACTERS = 2**16


def read_corpus(corpus: CorpusSource) -> list[str]:
    """Needs no model, so that a bad corpus is refused before any is loaded."""
    if isinstance(corpus, str | os.PathLike):
        return _read_file(os.fsdecode(corpus))
    return _within_limits(corpus)


def index_corpus(texts: list[str], tokenizer: Tokenizer) -> IndexedCorpus:
    return IndexedCorpus(
        tokenizer.encode_answer(piece) for text in texts for piece in _pieces(text)
    )


def _read_file(path: str) -> list[str]:
    if path == STANDARD_INPUT:
        raise HeadlongError("The corpus cannot come from standard input: name a file.")
    if "\0" in path or "\n" in path:
        raise checks.refuse("corpus", "the path of a file, or else a list of texts", path)
    with open_text(path, MAX_FILE_BYTES, remedy="save the corpus as UTF-8") as file:
        suffix = format_suffix(path)
        # A pipe has no suffix, so its first line decides.
        first = None if suffix else next(read_records(file, "jsonl"), None)
        if suffix in JSON_LINES or (first and first.problem is None):
            return _within_limits(_row_texts(path, file))
        file.seek(0)
        return _within_limits([file.read(MAX_CHARACTERS + 1)])


def _row_texts(path: str, file: TextIO) -> Iterator[str]:
    for record in read_records(file, "jsonl"):
        place = f"line {record.line} of the corpus {path}"
        if record.problem is not None:
            raise HeadlongError(f"Mend or remove {place}. {record.problem}")
        for text in _strings(record.columns.get("text", record.columns)):
            yield checks.text(f"A text in {place}", text)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _strings(member)


def _within_limits(texts: Iterable[str]) -> list[str]:
    taken, characters = [], 0
    for text in texts:
        if (characters := characters + len(text)) > MAX_CHARACTERS:
            raise HeadlongError(
                f"The corpus has more than {MAX_CHARACTERS:,} characters. Keep the texts that are "
                "most like the answers."
            )
        if text.strip():
            taken.append(text)
    if not taken:
        raise HeadlongError("The corpus has no text. Give it some, or leave corpus out.")
    return taken


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + _PIECE_CHARACTERS
        if end < len(text):
            end = text.rfind("\n", start, end) + 1 or end
        yield text[start:end]
        start = end
