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
        "Keeps a guess only if it is the token that plain decoding would choose, greedy or "
        "sampled with the same seed."
    )

    def verify(self, draft: Draft, scores: Scores, answer: GrowingAnswer) -> list[int]:
        return walk(draft, scores, answer)
