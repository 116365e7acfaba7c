"""Writes a grammar in llguidance's variant of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from headlong.core.request import ONE_LINE_JSON

_ANY = "/(?s:.*)/"


class LarkWriter:
    def __init__(self, token_markers: Mapping[str, int]) -> None:
        self._markers = token_markers
        self._split = re.compile(f"({'|'.join(map(re.escape, token_markers)) or '(?!)'})").split
        self._rules = [f"TEXT: {_ANY}"]

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._markers[part]}]>" if part in self._markers else quoted(part)
            for part in filter(None, self._split(text))
        )

    def text_then(self, end: str, text: str = _ANY) -> str:
        """A text up to the first `end`, and that. `text` is a terminal's definition."""
        self._rules.append(f"{(name := f'T{len(self._rules)}')}: {text}")
        if end in self._markers:
            return f"{name} {self.literal(end)}"
        self._rules.append(f"{name.lower()}[lazy]: {name} {quoted(end)}")
        return name.lower()

    def json(self, schema: Mapping[str, Any], strict: bool) -> str:
        """Unless it is strict, the keywords that llguidance lacks are passed over."""
        options = ONE_LINE_JSON | {"lenient": not strict, "coerce_one_of": not strict}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def rule(self, definition: str, name: str = "") -> str:
        self._rules.append(f"{(name := name or self.new_name())}: {definition}")
        return name

    def new_name(self) -> str:
        """For a rule that may refer to itself."""
        self._rules.append("")
        return f"r{len(self._rules)}"

    def grammar(self, start: str) -> str:
        return "\n".join(filter(None, [f"start: {start}", *self._rules]))


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(*choices: str) -> str:
    return f"({' | '.join(choices)})"
