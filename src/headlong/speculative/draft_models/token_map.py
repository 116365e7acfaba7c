"""A second model's scores as scores of the target's tokens. It can guess only those they share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headlong.backends.base import Backend
from headlong.core.batch import Floats, ForwardBatch, ModelRunner, Scores, Tokens
from headlong.core.request import Vocabulary
from headlong.sampling.sampler import likeliest

ABSENT = -1
# The models of one family differ in a few special tokens.
_MIN_SHARE_ALIKE = 0.98
# The best shared tokens are looked for among this many more, before all logits are fetched.
_SPARE = 8


@dataclass(frozen=True)
class TokenMap:
    # For each of the target's tokens the second model's, or ABSENT; and the reverse.
    to_own: Tokens
    to_target: Tokens
    # Whether the two have one tokenizer, though perhaps tables of different sizes.
    same_ids: bool

    @staticmethod
    def between(
        target: Vocabulary | None, target_size: int, own: Vocabulary, own_size: int
    ) -> "TokenMap":
        """Without the target's vocabulary, the ids are taken to be the same."""
        theirs = _spellings(target, target_size) if target else {}
        ours = _spellings(own, own_size)
        alike = [theirs[token] == ours[token] for token in theirs.keys() & ours.keys()]
        same_ids = sum(alike) >= _MIN_SHARE_ALIKE * len(alike)
        to_own, to_target = np.full(target_size, ABSENT), np.full(own_size, ABSENT)
        if same_ids:
            shared = min(target_size, own_size)
            to_own[:shared] = to_target[:shared] = np.arange(shared)
        else:
            # Of two tokens with one spelling, the earlier is a fallback for a single byte.
            by_spelling = {spelling: token for token, spelling in ours.items()}
            for spelling, token in {spelling: token for token, spelling in theirs.items()}.items():
                if (own_token := by_spelling.get(spelling)) is not None:
                    to_own[token], to_target[own_token] = own_token, token
        return TokenMap(to_own, to_target, same_ids)


def _spellings(vocabulary: Vocabulary, size: int) -> dict[int, str]:
    """Without the ids that only pad the table."""
    spellings = ((token, vocabulary.spell(token)) for token in range(size))
    return {token: spelling for token, spelling in spellings if spelling != f"<{token}>"}


class MappedRunner:
    def __init__(self, backend: Backend, tokens: TokenMap) -> None:
        self.tokens = tokens
        self._decoder: ModelRunner = backend.decoder
        self._unchanged = tokens.same_ids and len(tokens.to_own) == len(tokens.to_target)

    def run(self, batch: ForwardBatch) -> Sequence[Scores]:
        scores = self._decoder.run(batch)
        return scores if self._unchanged else [_MappedScores(one, self.tokens) for one in scores]


@dataclass(slots=True)
class _MappedScores(Scores):
    own: Scores
    tokens: TokenMap

    def best(self, row: int) -> int:
        return self.top(row, 1)[0][0]

    def top(self, row: int, count: int) -> list[tuple[int, float]]:
        to_target = self.tokens.to_target
        mapped = ((int(to_target[own]), logit) for own, logit in self.own.top(row, count + _SPARE))
        if len(top := [entry for entry in mapped if entry[0] != ABSENT]) >= count:
            return top[:count]
        logits = self.logits(row)
        top = [(int(token), float(logits[token])) for token in likeliest(logits, count)]
        return [entry for entry in top if entry[1] > -np.inf]

    def logits(self, row: int) -> Floats:
        # ABSENT picks the value that is appended.
        return np.append(self.own.logits(row), np.float32(-np.inf))[self.tokens.to_own]

    def log_sum_exp(self, row: int) -> float:
        logits = self.logits(row)
        peak = logits.max()
        return float(peak + np.log(np.exp(logits - peak).sum(dtype=np.float64)))
