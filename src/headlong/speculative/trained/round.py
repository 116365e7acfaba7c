"""One round of a trained drafter: its passes, and the columns that they give."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing

import numpy as np

from headlong.backends.variants import DecoderVariants
from headlong.core.batch import Floats, Scores, Steps
from headlong.core.costs import CostCurve
from headlong.sampling.selector import TokenSelector
from headlong.speculative.draft_models.layer_skip import VariantModel
from headlong.speculative.drafter import DraftContext
from headlong.speculative.trained.lattice import Column

_OPTIONS = 6
# Even the n-grams seldom raise a token from below this to where it earns a row.
_MIN_PROBABILITY = 0.005


class DraftRound:
    def __init__(
        self,
        context: DraftContext,
        networks: Mapping[str, VariantModel],
        variants: DecoderVariants,
        selector: TokenSelector,
        answer: Sequence[int],
        state: Floats | None,
    ) -> None:
        self.context = context
        self.columns: list[Column] = []
        # The uncached token and then each column's best, and the hidden states that gave them.
        self.tokens, self.states = [context.uncached[-1]], [state]
        self.work: list[tuple[CostCurve, int]] = []
        self._networks, self._variants, self._selector = networks, variants, selector
        self._trunk = list(answer)
        self._sequence = context.sequence.branch()

    def close(self) -> None:
        self._sequence.close()

    def pass_seconds(self, network: str) -> float:
        return self._networks[network].costs.seconds(self.context.requests)

    def run(
        self,
        network: str,
        tokens: Sequence[int],
        vectors: Floats | None = None,
        two_way: bool = False,
    ) -> Steps[Scores]:
        """The rows join the round's text."""
        rows = self._sequence.rows(tokens)
        rows.runner, rows.vectors, rows.outputs = (
            self._networks[network].runner,
            vectors,
            len(tokens),
        )
        if two_way:
            rows.prefixes = [len(rows.table)] * len(tokens)
        self.work.append((self._networks[network].costs, len(tokens)))
        scores = yield rows
        self._sequence.accept()
        return scores

    def judge(self, network: str, tokens: Sequence[int], vectors: Floats) -> Steps[list[float]]:
        """A number for each row, from a network whose rows see only each other."""
        with closing(self._sequence.branch(self._networks[network].runner, 0)) as apart:
            rows = apart.rows(tokens)
            rows.vectors, rows.outputs = vectors, len(tokens)
            self.work.append((self._networks[network].costs, len(tokens)))
            scores = yield rows
        return [float(scores.logits(row)[0]) for row in range(len(tokens))]

    def step(self, network: str, takes_state: bool = False) -> Steps[bool]:
        """Guesses one more token, if there is room. Returns whether another could follow."""
        vectors = self.vectors(-1) if takes_state else None
        scores = yield from self.run(network, self.tokens[-1:], vectors)
        self.states.append(self._variants.hidden_state(scores, 0))
        return self.read(scores, [0]) and len(self.columns) < self.context.depth

    def vectors(self, first: int, end: int | None = None) -> Floats:
        return np.array(self.states[first:end])

    def read(self, scores: Scores, rows: Sequence[int]) -> bool:
        """Takes a column from each row. Returns False if the last best token ends the answer."""
        selector = self._selector
        for row in rows:
            choices = selector.top_choices(scores, row, self._trunk, _OPTIONS)
            if not choices:
                return False
            if selector.sampler is None:
                total = max(scores.log_sum_exp(row), choices[0][1])
            else:
                total = float(np.logaddexp.reduce([score for _, score in choices]))
            best, *others = [(token, math.exp(score - total)) for token, score in choices]
            self.columns.append([best, *(one for one in others if one[1] >= _MIN_PROBABILITY)])
            self.tokens.append(best[0])
            self._trunk.append(best[0])
        return self.tokens[-1] not in selector.end_tokens
