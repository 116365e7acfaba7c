"""Reads files of example prompts, and caches on disk which blocks knn-ssd skips for them."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from headlong.api.requests import RequestBuilder
from headlong.core import checks
from headlong.core.atomic import replace_file
from headlong.core.errors import HeadlongError
from headlong.files.encoding import STANDARD_INPUT
from headlong.files.records import Record, read_records
from headlong.files.sources import open_text
from headlong.speculative.baselines.examples import DomainExample, DomainExamples
from headlong.speculative.target import Target
from headlong.tokenizer.loading import cache_folder

_FORMAT_VERSION = 1
_MAX_EXAMPLES = 1000
_MAX_DOMAINS = 16
_MAX_BYTES = 16 * 2**20
_FORM = '{"domain": "...", "prompt": "..."}'
_BUILT_IN = [
    ("prose", "Explain why the sea is salty."),
    ("prose", "Describe a walk through an old town."),
    ("code", "Write a Python function that merges two sorted lists."),
    ("code", "Write an SQL query that counts the orders of each customer."),
]


def supply_examples(target: Target, builder: RequestBuilder) -> None:
    target.supplies.put(DomainExamples(partial(_read, builder), _cached_blocks))


def _read(builder: RequestBuilder, path: str) -> list[DomainExample]:
    options = builder.defaults.options.updated({"truncate": True, "max_new_tokens": 64})
    if not path:
        return [DomainExample(domain, builder.build(text, options)) for domain, text in _BUILT_IN]
    examples: list[DomainExample] = []
    for record in _records(path):
        try:
            domain, prompt = _parse(record)
            checks.integer("The number of examples", len(examples) + 1, high=_MAX_EXAMPLES)
            examples.append(DomainExample(domain, builder.build(prompt, options)))
        except HeadlongError as error:
            raise HeadlongError(f"Line {record.line} of {path}: {error}") from None
    domains = len({example.domain for example in examples})
    checks.integer(f"The number of domains in {path}", domains, 1, _MAX_DOMAINS)
    return examples


def _records(path: str) -> Iterator[Record]:
    if path == STANDARD_INPUT or "\0" in path:
        raise checks.refuse("examples", "the path of a file", path)
    path = os.path.expanduser(path)  # noqa: PTH111 (it never raises)
    with open_text(path, _MAX_BYTES, remedy="save the examples as UTF-8") as file:
        yield from read_records(file, "jsonl")


def _parse(record: Record) -> tuple[str, object]:
    columns = {name.strip().lower(): value for name, value in record.columns.items()}
    if record.problem is not None or not {"domain", "prompt"} <= columns.keys():
        raise HeadlongError(f"Each line must be JSON of the form {_FORM}.")
    return checks.text("The domain", columns["domain"]), columns["prompt"]


def _cached_blocks(key: str, search: Callable[[], list[int]]) -> list[int]:
    """A file that is damaged, or in another format, is replaced."""
    path = cache_folder().with_name("skipped-blocks") / f"{key}.json"
    with suppress(OSError, ValueError, KeyError, TypeError, HeadlongError):
        stored = json.loads(path.read_bytes())
        if stored["version"] == _FORMAT_VERSION:
            return [checks.integer("A block", block) for block in stored["blocks"]]
    blocks = search()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, json.dumps({"version": _FORMAT_VERSION, "blocks": blocks}).encode())
    return blocks
