"""Scores for a few of the tokens, and the heads that compute those on the host."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from headlong.backends.draft_heads import DraftHead
from headlong.checkpoint.tensors import widen
from headlong.core.batch import Floats, Scores, Tokens
from headlong.models.drafters.design import (
    CandidateSelector,
    ConfidenceHead,
    MarkovHead,
    TokenClusters,
)


@dataclass(frozen=True)
class CandidateScores(Scores):
    """Each row has its tokens, and their logits. All others have minus infinity."""

    rows: list[tuple[Tokens, Floats]]
    vocabulary_size: int

    def best(self, row: int) -> int:
        return self.top(row, 1)[0][0]

    def top(self, row: int, count: int) -> list[tuple[int, float]]:
        tokens, logits = self.rows[row]
        order = np.argsort(-logits)[:count]
        return list(zip(tokens[order].tolist(), logits[order].tolist(), strict=True))

    def logits(self, row: int) -> Floats:
        tokens, listed = self.rows[row]
        logits = np.full(self.vocabulary_size, -np.inf, np.float32)
        logits[tokens] = listed
        return logits

    def log_sum_exp(self, row: int) -> float:
        logits = self.rows[row][1]
        return float(logits.max() + np.log(np.exp(logits - logits.max()).sum()))


def clustered(clusters: TokenClusters, head: DraftHead, scores: Scores) -> Scores:
    """From the scores of clusters to those of the tokens in the best."""
    rows = []
    for row, state in enumerate(head.hidden_states(scores)):
        best = [cluster for cluster, _ in scores.top(row, clusters.active)]
        rows.append(
            (clusters.tokens[best].ravel(), _dots(widen(clusters.rows[best]), state).ravel())
        )
    return CandidateScores(rows, clusters.tokens.size)


def markov_step(
    head: MarkovHead, previous: int, state: Floats, memory: Floats | None
) -> tuple[Floats, Floats | None]:
    """What a candidate's row of `following` is multiplied by, and a recurrent head's new memory."""
    embedding = widen(head.previous[previous])
    if head.mixing is None:
        return embedding, None
    weights, bias = head.mixing
    if head.kind == "gated":
        gate = _sigmoid(_dots(weights, np.concatenate([state, embedding])) + bias)
        return gate * embedding, None
    memory = np.zeros_like(embedding) if memory is None else memory
    mixed = _dots(weights, np.concatenate([memory, embedding, state])) + bias
    kept, new, out = np.split(mixed, 3)
    return np.tanh(out), _sigmoid(kept) * memory + _sigmoid(-kept) * np.tanh(new)


def selector_step(selector: CandidateSelector, previous: int, state: Floats) -> Floats:
    """What a candidate's row of `successors` is multiplied by."""
    return widen(selector.predecessors[previous]) * _dots(selector.projection, state)


def confidence(
    head: ConfidenceHead, markov: MarkovHead | None, previous: int, state: Floats
) -> float:
    if markov and head.weights.shape[1] > len(state):
        state = np.concatenate([state, widen(markov.previous[previous])])
    return float(_sigmoid(_dots(head.weights, state) + head.bias)[0])


def biased(logits: Floats, rows: Floats, factors: Floats) -> Floats:
    return logits + _dots(rows, factors)


def _dots(rows: Floats, vector: Floats) -> Floats:
    """Not through BLAS, whose threads would spin in the engine's way."""
    products: Floats = np.einsum("...i,i", rows, vector)
    return products


def _sigmoid(values: npt.NDArray[np.float32]) -> Floats:
    result: Floats = (1 + np.tanh(values / 2)) / 2
    return result
