"""Drafts from the target without the blocks that matter least for the prompt's domain."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from headlong.core.batch import Scores, Steps
from headlong.core.draft import Draft
from headlong.core.memo import Memo
from headlong.core.method import count_option, number_option, text_option
from headlong.core.request import Request
from headlong.speculative.baselines.block_search import DomainIndex, build_index
from headlong.speculative.baselines.examples import DomainExamples
from headlong.speculative.draft_models.layer_skip import VariantModel, variants_of
from headlong.speculative.draft_models.rounds import ChainState
from headlong.speculative.drafter import DraftContext, DrafterState, DraftMethod
from headlong.speculative.target import Target


class _DomainIndexes(Memo[DomainIndex]):
    def __init__(self) -> None:
        super().__init__(4)


@dataclass(frozen=True)
class KnnSsd(DraftMethod):
    name = "knn-ssd"
    summary = (
        "Drafts with the target itself, skipping the blocks that matter least for the domain whose "
        "example prompt is nearest in hidden state. The search for those blocks is greedy, not "
        "Bayesian, and runs on first use."
    )
    paper = (
        "Song et al. (2025), KNN-SSD: Enabling Dynamic Self-Speculative Decoding via Nearest "
        "Neighbor Layer Set Optimization"
    )

    examples: str = text_option(
        "", "A JSON Lines file with a domain and a prompt on each line, in place of built-in ones."
    )
    skip: float = number_option(0.4, 0.0, 1.0, "The share of the blocks to leave out.")
    length: int = count_option(8, 1, 128, "The longest draft.")
    confidence: float = number_option(0.4, 0.0, 1.0, "Stop after a token less likely than this.")

    def prepare(self, request: Request, target: Target) -> None:
        self._domain_index(target)

    def start(self, request: Request, target: Target) -> DrafterState:
        return _KnnSsdState(self, request, target, self._domain_index(target))

    def _domain_index(self, target: Target) -> DomainIndex:
        variants, store = variants_of(target), target.supplies.of(DomainExamples)
        count = round(self.skip * len(variants.block_layers))
        twin, changed = target.backend.twin, None
        assert twin is not None
        with suppress(OSError, ValueError):
            changed = self.examples and Path(os.path.expanduser(self.examples)).stat().st_mtime_ns  # noqa: PTH111
        return target.supplies.of(_DomainIndexes).get(
            (self.examples, changed, count),
            lambda: build_index(twin(), store.read(self.examples), count, store),
        )


class _KnnSsdState(ChainState):
    def __init__(
        self, options: KnnSsd, request: Request, target: Target, index: DomainIndex
    ) -> None:
        self._target, self._index, self._chosen = target, index, False
        # This one never drafts. The target's first pass shows which is to take its place.
        model = self._without(index.skipped[0])
        super().__init__(request, model, options.length, lambda q: q.max() >= options.confidence)

    def propose(self, context: DraftContext) -> Steps[Draft]:
        return super().propose(context if self._chosen else replace(context, depth=0))

    def observe(self, draft: Draft, scores: Scores) -> None:
        if not self._chosen:
            state = variants_of(self._target).hidden_state(scores, 0)
            self.model, self._chosen = self._without(self._index.nearest(state)), True

    def _without(self, blocks: frozenset[int]) -> VariantModel:
        return VariantModel(variants_of(self._target).skipping(blocks), self._target)
