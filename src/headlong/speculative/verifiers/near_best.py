"""Keeps guesses that the model finds nearly as good as its own choice."""

from dataclasses import dataclass

import numpy as np

from headlong.core.batch import Scores
from headlong.core.draft import Draft
from headlong.core.method import Guarantee, count_option, number_option
from headlong.sampling.sampler import likeliest
from headlong.speculative.verifiers.base import GrowingAnswer, Verifier
from headlong.speculative.verifiers.token_by_token import walk


@dataclass(frozen=True)
class NearBest(Verifier):
    name = "gad++"
    guarantee = Guarantee.CHANGES_OUTPUT
    summary = (
        "Keeps a guess that is among the model's best beta tokens, and at most tau below the best "
        "logit. Among siblings it takes the model's own choice, or else the highest."
    )
    paper = (
        "Ge et al. (2022), Lossless Acceleration for Seq2seq Generation with Aggressive Decoding"
    )

    beta: int = count_option(5, 1, 1000, "The lowest rank that a guess may have.")
    tau: float = number_option(3.0, 0.0, 1000.0, "How far its logit may be below the best.")

    def verify(self, draft: Draft, scores: Scores, answer: GrowingAnswer) -> list[int]:
        def pick(node: int) -> int:
            own = answer.choose(scores, node + 1)
            guesses = {draft.tokens[child] for child in draft.children(node)}
            if not guesses or own in guesses:
                return own
            logits = answer.logits(scores, node + 1)
            best = likeliest(logits, self.beta)
            near = best[logits[best] >= np.float64(logits[best[0]]) - self.tau]
            return next((token for token in near.tolist() if token in guesses), own)

        return walk(draft, scores, answer, pick)
