"""Decodes with drafts that have a pattern's shapes, and are right just where the pattern's were."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import headlong
from benchmarks.gpu.patterns import Pattern
from headlong.api.model import runner_of
from headlong.core.draft import NO_DRAFT, Draft, Origin
from headlong.core.request import Request
from headlong.speculative.drafter import MAX_DRAFT_TOKENS, DraftContext, DrafterState, DraftMethod
from headlong.speculative.target import Target


def drafts_for(pattern: Pattern, answer: Sequence[int], vocabulary_size: int) -> list[Draft]:
    drafts, done = [], 0
    for one in pattern.passes:
        tokens = [0] * len(one.parents)
        draft = Draft(tokens, one.parents, [Origin.INPUT] * len(tokens))
        # Siblings differ from the right token, and from one another.
        offsets = {parent: count(1) for parent in one.parents}
        for node, (parent, depth) in enumerate(zip(one.parents, draft.depths(), strict=True)):
            right = answer[min(done + depth, len(answer)) - 1]
            wrong = (right + next(offsets[parent])) % vocabulary_size
            tokens[node] = right if node in one.path else wrong
        drafts.append(draft)
        done += len(one.path) + 1
    return drafts


@dataclass(frozen=True)
class _Replay(DraftMethod):
    name = "replay"

    drafts: Sequence[Draft]

    def start(self, request: Request, target: Target) -> DrafterState:
        return _ReplayState(self.drafts)


class _ReplayState(DrafterState):
    def __init__(self, drafts: Sequence[Draft]) -> None:
        self._drafts = iter(drafts)

    def propose(self, context: DraftContext) -> Draft:
        return next(self._drafts, NO_DRAFT)

    def advance(self, tokens: Sequence[int]) -> None:
        pass


def replay(
    model: headlong.Model, prompt: Sequence[int], drafts: Sequence[Draft], tokens: int
) -> tuple[list[int], headlong.Stats]:
    """A real answer stops at an end token, so no limit may trim the drafts that reach past it."""
    runner = runner_of(model)
    task = runner.prepare(prompt, {"max_new_tokens": tokens + MAX_DRAFT_TOKENS}, _Replay(drafts))
    try:
        runner.scheduler.submit(task.job)
        runner.scheduler.run_until(lambda: task.job.done or len(task.answer.tokens) >= tokens)
        if task.job.error:
            raise task.job.error
    finally:
        task.job.cancelled = True
    runner.scheduler.step()  # It releases the request's slots, and runs no pass.
    return task.answer.tokens[:tokens], task.answer.stats
