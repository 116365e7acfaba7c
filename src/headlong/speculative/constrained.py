"""Prunes another drafter's drafts by a grammar, and adds the tokens that the grammar forces."""

from collections.abc import Sequence

from headlong.core.batch import Scores, Steps
from headlong.core.draft import ROOT, Draft, Origin
from headlong.core.request import Constraint
from headlong.kvcache.sequence import CachedSequence
from headlong.speculative.drafter import MAX_DRAFT_TOKENS, DraftContext, DrafterState


class ConstrainedState(DrafterState):
    def __init__(self, inner: DrafterState, constraint: Constraint) -> None:
        self._inner, self._constraint = inner, constraint.fresh()
        self._answer: list[int] = []

    def attach(self, sequence: CachedSequence) -> None:
        self._inner.attach(sequence)

    def propose(self, context: DraftContext) -> Steps[Draft]:
        proposal = self._inner.propose(context)
        draft = proposal if isinstance(proposal, Draft) else (yield from proposal)
        # Pruning would bias a sampled draft, and orphan probes.
        if draft.distributions is not None or draft.probes is not None:
            return draft
        draft = draft.within(context.depth, context.vocabulary_size)
        tokens: list[int] = []
        parents: list[int] = []
        origins: list[Origin] = []
        # For each guess that the grammar permits: its new number, and the answer that ends with it.
        kept = {ROOT: (ROOT, self._answer)}
        tip = ROOT
        for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
            if parent in kept and self._constraint.permits(path := [*kept[parent][1], token]):
                kept[node] = len(tokens), path
                tip = node if parent == tip else tip
                tokens.append(token)
                parents.append(kept[parent][0])
                origins.append(draft.origins[node])
        parent, path = kept[tip]
        # A guess that spells forced text in other tokens is wrong, so the root's go first.
        first = self._constraint.forced(self._answer)
        if path[len(self._answer) :][: len(first)] != first:
            tokens, parents, origins, parent, path = [], [], [], ROOT, self._answer
        for token in self._constraint.forced(path)[:MAX_DRAFT_TOKENS]:
            parents.append(parent)
            parent = len(tokens)
            tokens.append(token)
            origins.append(Origin.GRAMMAR)
        return Draft(tokens, parents, origins)

    def observe(self, draft: Draft, scores: Scores) -> None:
        self._inner.observe(draft, scores)

    def observe_other(self, draft: Draft, scores: Scores) -> None:
        self._inner.observe_other(draft, scores)

    def advance(self, tokens: Sequence[int]) -> None:
        self._answer = [*self._answer, *tokens]
        self._inner.advance(tokens)

    def close(self) -> None:
        self._inner.close()
