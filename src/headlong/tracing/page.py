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
from headlong.tracing.dependencies import dependencies
from headlong.tracing.trees import OWN, Cell, lay_out

_PHASES = {
    Phase.READING: "reading the input",
    Phase.DRAFTING: "drafting",
    Phase.MODEL: "the model's layers",
    Phase.CHECKING: "logits and checking",
}
_SOURCES = {
    "prediction": "the prediction",
    "input": "the input",
    "output": "the answer so far",
    "memory": "memory",
    "model": "a model",
    "grammar": "the grammar",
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
    # Whether the drafter's guesses are the model's own from the pass before.
    iterated: bool


def render(answers: Sequence[Decoded]) -> str:
    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(source).render(
        answers=[_describe(answer) for answer in answers], phases=_PHASES, sources=_SOURCES
    )


def _describe(decoded: Decoded) -> dict[str, Any]:
    request, tokens, passes = decoded.request, decoded.result.token_ids, decoded.passes
    vocabulary = request.vocabulary
    trees = [lay_out(step, tokens) for step in passes]
    written = [cell for tree in trees for cell in tree if cell.accepted]
    if any(step.filled for step in passes):
        written = [Cell(token, 1, at, 0, OWN, True) for at, token in enumerate(tokens, 1)]

    def label(token: int) -> str:
        text = vocabulary.decode([token], special=True)
        # Decoded alone, a word of some vocabularies loses the space before it.
        spaced = vocabulary.spell(token).startswith(" ") and not text.startswith(" ")
        return " " * spaced + text

    return {
        "input": vocabulary.decode(request.input[request.focus :], special=True),
        "options": request.options,
        "result": decoded.result,
        "label": label,
        "visible": lambda token: label(token).translate(_VISIBLE),
        "written": written,
        "passes": list(zip(passes, trees, strict=True)),
        "longest": max(sum(step.seconds.values()) for step in passes),
        "seconds": {phase: sum(step.seconds.get(phase, 0) for step in passes) for phase in Phase},
        "guessed": Counter(str(origin) for step in passes for origin in step.draft.origins),
        "kept": Counter(str(cell.source) for cell in written),
        "graph": dependencies(passes, tokens) if decoded.iterated else None,
    }
