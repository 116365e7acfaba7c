"""Plain decoding is the empty draft."""

from collections.abc import Sequence
from dataclasses import dataclass

from headlong.core.draft import NO_DRAFT, Draft
from headlong.core.request import Request
from headlong.speculative.drafter import Drafter, Drafting, Room, Sources
from headlong.speculative.target import Target


@dataclass(frozen=True)
class Plain(Drafter):
    name = "none"
    summary = "Plain decoding: one token a pass."

    def sources(self, request: Request, target: Target) -> Sources:
        return Sources()

    def start(self, request: Request, target: Target) -> Drafting:
        return _Silent()


class _Silent(Drafting):
    def propose(self, room: Room) -> Draft:
        return NO_DRAFT

    def advance(self, tokens: Sequence[int]) -> None:
        pass
