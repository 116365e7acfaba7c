"""A checkpoint's JSON files, with errors that name the file and the key."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headlong.core import checks
from headlong.core.errors import HeadlongError, first_line

MAX_FILE_BYTES = 64 * 2**20
MAX_SIZE = 2**24


@dataclass(frozen=True)
class Config:
    """A key that is absent or null takes its default; without a default it is required."""

    values: Mapping[str, Any]
    where: str

    @staticmethod
    def read(path: Path) -> "Config":
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise HeadlongError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB.")
            values = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise HeadlongError(
                f"Cannot read {path}: {first_line(error)}. Mend it, or download the model again."
            ) from None
        if not isinstance(values, dict):
            raise checks.refuse(str(path), "a JSON object", values)
        return Config(values, str(path))

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config({**defaults, **self.values}, self.where)

    def with_aliases(self, aliases: Mapping[str, str]) -> "Config":
        """transformers takes some keys under a second name too, and that one wins."""
        named = {key: self.values[alias] for alias, key in aliases.items() if self.has(alias)}
        return Config({**self.values, **named}, self.where)

    def size(self, key: str, default: int | None = None, high: int = MAX_SIZE) -> int:
        return checks.integer(*self._entry(key, default), low=1, high=high)

    def token(self, key: str, default: int | None = None) -> int:
        return checks.integer(*self._entry(key, default))

    def number(self, key: str, default: float | None = None) -> float:
        return checks.number(*self._entry(key, default), low=1e-30)

    def flag(self, key: str, default: bool) -> bool:
        return checks.flag(*self._entry(key, default))

    def text(self, key: str, default: str | None = None) -> str:
        return checks.text(*self._entry(key, default))

    def optional_size(self, key: str, default: int | None) -> int | None:
        """Here null means "none", and only an absent key takes the default."""
        return self.size(key) if self.has(key) else (None if key in self.values else default)

    def section(self, key: str) -> "Config":
        name, values = self._entry(key, {})
        if not isinstance(values, dict):
            raise checks.refuse(name, "a JSON object", values)
        return Config(values, name)

    def _entry(self, key: str, default: object) -> tuple[str, object]:
        value = self.values[key] if self.has(key) else default
        if value is None:
            raise HeadlongError(f"{self.where} lacks the key {key!r}.")
        return f"{key!r} in {self.where}", value
