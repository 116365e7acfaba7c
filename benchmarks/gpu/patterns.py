"""Acceptance patterns: the shape of each draft of a request, and which nodes were accepted."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from headlong.core.draft import ROOT

PATTERNS = Path(__file__).with_name("patterns.json")


@dataclass(frozen=True)
class Pass:
    parents: list[int]
    # The accepted nodes, from the root down.
    path: list[int]

    def stored(self) -> dict[str, Any]:
        """A branch is a chain: its first node's parent, and its length."""
        branches: list[list[int]] = []
        for node, parent in enumerate(self.parents):
            if node and parent == node - 1:
                branches[-1][1] += 1
            else:
                branches.append([parent, 1])
        last = self.path[-1] if self.path else ROOT
        return {"branches": branches, "accepted": len(self.path), "last": last}

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Self:
        parents: list[int] = []
        for parent, length in stored["branches"]:
            parents += [parent, *range(len(parents), len(parents) + length - 1)]
        path, node = [], stored["last"]
        for _ in range(stored["accepted"]):
            path.append(node)
            node = parents[node]
        return cls(parents, path[::-1])


@dataclass(frozen=True)
class Pattern:
    prompt_tokens: int
    passes: list[Pass]

    @property
    def tokens(self) -> int:
        return sum(len(one.path) + 1 for one in self.passes)

    def cut(self, limit: int) -> "Pattern":
        """With no more than so many tokens in the prompt, in a draft and in the answer."""
        passes, left = [], limit
        for one in self.passes:
            if left:
                path = [node for node in one.path if node < limit][: left - 1]
                passes.append(Pass(one.parents[:limit], path))
                left -= len(path) + 1
        return Pattern(min(self.prompt_tokens, limit), passes)


def describe(patterns: Sequence[Pattern], has_encoder: bool) -> str:
    passes = [one for pattern in patterns for one in pattern.passes]
    tokens, rows = sum(p.tokens for p in patterns), sum(len(one.parents) + 1 for one in passes)
    text = (
        f"{len(patterns)} requests, {tokens} tokens, {len(passes)} passes of "
        f"{rows / len(passes):.0f} rows on average: at most {tokens / len(passes):.1f}x"
    )
    if has_encoder:
        ceiling = (tokens + len(patterns)) / (len(passes) + len(patterns))
        text += f", or {ceiling:.1f}x if the encoder takes as long as a pass"
    return text


def write_patterns(workloads: Mapping[str, Sequence[Pattern]], path: Path) -> None:
    """One request to a line."""
    lists = []
    for name, patterns in workloads.items():
        requests = [
            json.dumps(
                {"prompt_tokens": p.prompt_tokens, "passes": [one.stored() for one in p.passes]},
                separators=(",", ":"),
            )
            for p in patterns
        ]
        lists.append(f'"{name}": [\n' + ",\n".join(requests) + "\n]")
    path.write_text("{\n" + ",\n".join(lists) + "\n}\n", encoding="utf-8")


def read_patterns(path: Path = PATTERNS) -> dict[str, list[Pattern]]:
    return {
        name: [Pattern(one["prompt_tokens"], [*map(Pass.read, one["passes"])]) for one in requests]
        for name, requests in json.loads(path.read_text(encoding="utf-8")).items()
    }
