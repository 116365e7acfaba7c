"""Fills the page's template. It has no script, and every text in it is escaped."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2

from headlong.core.request import Request
from headlong.core.result import Result
from headlong.core.trace import Pass, Phase
from headlong.engine.registry import parse_search
from headlong.tokenizer.base import Tokenizer
from headlong.tracing.dependencies import dependencies
from headlong.tracing.labels import answer_labels, token_label
from headlong.tracing.trees import OWN, lay_out

_PHASES = {
    Phase.PREFILL: "prefill",
    Phase.DRAFTING: "drafting",
    Phase.MODEL: "the model's layers",
    Phase.VERIFICATION: "logits and verification",
}
_SOURCES = {
    "prediction": "the prediction",
    "input": "the input",
    "output": "the answer so far",
    "memory": "memory",
    "model": "a model",
    "grammar": "the grammar",
    "ahead": "rows computed ahead",
    "own": "no draft",
}
_VISIBLE = str.maketrans(
    {"\n": "↵", "\t": "⇥"}
    | {chr(code): chr(0x2400 + code) for code in range(32) if code > 10 or code < 9}
)


@dataclass(frozen=True)
class Decoded:
    request: Request
    result: Result
    passes: Sequence[Pass]
    # Whether the drafter's tokens are the model's own from the pass before.
    iterated: bool


def render(answers: Sequence[Decoded], tokenizer: Tokenizer) -> str:
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(source).render(
        answers=[_describe(answer, tokenizer) for answer in answers],
        phases=_PHASES,
        sources=_SOURCES,
    )


def _describe(decoded: Decoded, tokenizer: Tokenizer) -> dict[str, Any]:
    request, tokens, passes = decoded.request, decoded.result.token_ids, decoded.passes
    trees = [lay_out(step, tokens) for step in passes]
    sources = {cell.place: cell.source for tree in trees for cell in tree}
    written = [str(sources.get(place, OWN)) for place in range(len(tokens))]
    labels = answer_labels(tokenizer, request, tokens)

    def visible(token: int, place: int | None) -> str:
        label = token_label(tokenizer, token) if place is None else labels[place] or "…"
        return label.translate(_VISIBLE)

    return {
        "input": tokenizer.decode(request.input[request.focus :], special=True),
        "options": request.options,
        "search": parse_search(request.options),
        "result": decoded.result,
        "visible": visible,
        "written": list(zip(written, labels, strict=True)),
        "passes": list(zip(passes, trees, strict=True)),
        "longest": max(sum(step.seconds.values()) for step in passes),
        "seconds": {phase: sum(step.seconds.get(phase, 0) for step in passes) for phase in Phase},
        "counts": _counts(decoded, Counter(written)),
        "graph": dependencies(passes, tokens) if decoded.iterated else None,
    }


def _counts(decoded: Decoded, kept: Counter[str]) -> dict[str, tuple[int, int]]:
    """The accepted and the rejected draft tokens of each source."""
    drafted = Counter(str(origin) for step in decoded.passes for origin in step.draft.origins)
    stats = decoded.result.stats
    if stats.drafted and not drafted:
        # A search or a rule for masks drafts rows that it will need, and not the answer's tokens.
        return {"ahead": (stats.accepted, stats.drafted - stats.accepted)}
    return {source: (kept[source], drafted[source] - kept[source]) for source in drafted | kept}
