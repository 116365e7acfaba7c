"""The default verifier."""

from dataclasses import dataclass

from headlong.core.batch import Scores
from headlong.core.draft import Draft
from headlong.core.method import Guarantee
from headlong.speculative.verifiers.base import GrowingAnswer, Verifier
from headlong.speculative.verifiers.token_by_token import walk


@dataclass(frozen=True)
class ExactMatch(Verifier):
    name = "exact"
    guarantee = Guarantee.SAME_TOKENS
    summary = (
        "Accepts a draft token only if plain decoding would choose it, greedily or by sampling "
        "with the same seed."
    )

    def verify(self, draft: Draft, scores: Scores, answer: GrowingAnswer) -> list[int]:
        return walk(draft, scores, answer)
