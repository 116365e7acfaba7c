"""Copies the rest of the source from wherever the answer's end occurs in it exactly once."""

from collections.abc import Sequence
from dataclasses import dataclass

from headlong.core.draft import NO_DRAFT, Draft, Origin
from headlong.core.method import count_option
from headlong.core.request import Request
from headlong.speculative.drafter import MAX_DRAFT_TOKENS, DraftContext, DrafterState, DraftMethod
from headlong.speculative.target import Target


@dataclass(frozen=True)
class InputGuided(DraftMethod):
    name = "iad"
    summary = (
        "Input-guided Aggressive Decoding. The first draft is the whole source: the prediction, or "
        "else the input (of a chat, its last message). Later drafts go on from the shortest suffix "
        "of the answer that occurs there exactly once."
    )
    paper = (
        "Ge et al. (2022), Lossless Acceleration for Seq2seq Generation with Aggressive Decoding"
    )

    length: int = count_option(MAX_DRAFT_TOKENS, 1, MAX_DRAFT_TOKENS, "The longest draft.")
    suffix: int = count_option(3, 1, 64, "The longest suffix to look for.")

    def prepare(self, request: Request, target: Target) -> None:
        request.index(_token_ends)

    def start(self, request: Request, target: Target) -> DrafterState:
        return _InputGuidedState(self, request)


def _source(request: Request) -> Sequence[int]:
    return request.predictions[0] if request.predictions else request.input[request.focus :]


def _token_ends(request: Request) -> dict[int, list[int]]:
    ends: dict[int, list[int]] = {}
    for end, token in enumerate(_source(request), 1):
        ends.setdefault(token, []).append(end)
    return ends


class _InputGuidedState(DrafterState):
    def __init__(self, options: InputGuided, request: Request) -> None:
        self._options = options
        self._source = _source(request)
        self._origin = Origin.PREDICTION if request.predictions else Origin.INPUT
        self._ends = request.index(_token_ends)
        self._suffix: tuple[int, ...] = ()

    def propose(self, context: DraftContext) -> Draft:
        start = self._resumption() if self._suffix else 0
        if start is None:
            return NO_DRAFT
        length = min(self._options.length, context.depth)
        return Draft.chain(self._source[start : start + length], self._origin)

    def advance(self, tokens: Sequence[int]) -> None:
        self._suffix = (*self._suffix, *tokens)[-self._options.suffix :]

    def _resumption(self) -> int | None:
        ends = self._ends.get(self._suffix[-1], [])
        for back, token in enumerate(reversed(self._suffix), 1):
            ends = [end for end in ends if end >= back and self._source[end - back] == token]
            if len(ends) == 1:
                return ends[0]
        return None
