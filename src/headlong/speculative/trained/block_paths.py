"""The paths through a drafted block. A token's score may depend on the token before it."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from headlong.checkpoint.tensors import widen
from headlong.core.batch import Floats, Scores, Tokens
from headlong.core.draft import Origin
from headlong.models.drafters.design import BLOCK, CandidateSelector, MarkovHead
from headlong.sampling.selector import TokenSelector
from headlong.speculative.acceptance import AcceptanceModel
from headlong.speculative.nodes import DraftNode
from headlong.speculative.trained import candidates
from headlong.speculative.trained.lattice import BUCKETS, MAX_CHANCE, Column, likeliest_options
from headlong.speculative.trained.loaded import LoadedFeatureDrafter
from headlong.speculative.trees import Branch, likeliest_first

_Path: TypeAlias = tuple[int, ...]

# DSpark adds its bias to all logits. That would read the whole Markov head for each node.
MARKOV_CANDIDATES = 128
_CONFIDENT = 0.5


class _Choice(NamedTuple):
    options: Column
    confidence: float
    # Of a recurrent Markov head.
    memory: Floats | None = None


class BlockPaths:
    """It reads the scores only while the draft is made."""

    def __init__(
        self,
        trained: LoadedFeatureDrafter,
        scores: Scores,
        selector: TokenSelector,
        acceptance: AcceptanceModel[tuple[bool, int]],
        answer: Sequence[int],
        anchor: int,
    ) -> None:
        self._trained, self._scores, self._selector = trained, scores, selector
        self._acceptance, self._answer, self._anchor = acceptance, answer, anchor
        reads_states = trained.rescoring or trained.confidence
        self._states = trained.runners[BLOCK].hidden_states(scores) if reads_states else None
        self._candidates: dict[int, tuple[Tokens, Floats, Floats]] = {}
        self._columns: dict[int, Column] = {}
        self._choices: dict[_Path, _Choice] = {}
        self._followed: _Path = ()

    def tree(self, depth: int) -> Iterator[DraftNode]:
        return likeliest_first(self._branches, depth, self._selector.end_tokens)

    def chain(self, min_confidence: float) -> Iterator[int]:
        path: _Path = ()
        while len(path) < self._trained.span:
            options, confidence, _ = self.after(path)
            if not options or confidence < min_confidence:
                return
            if (token := options[0][0]) in self._selector.end_tokens:
                return
            path += (token,)
            yield token

    def follow(self, tokens: Sequence[int]) -> None:
        """Records how the options fared, while the answer keeps to paths that it drafted."""
        for token in tokens:
            if (choice := self._choices.get(self._followed)) is None:
                return
            for option, probability in choice.options:
                self._acceptance.record(_kind(choice, probability), option == token, probability)
            self._followed += (token,)

    def after(self, path: _Path) -> _Choice:
        if path not in self._choices:
            self._choices[path] = self._choice(path)
        return self._choices[path]

    def _branches(self, path: _Path | None) -> Iterator[Branch[_Path]]:
        choice = self.after(path := path or ())
        for token, probability in choice.options:
            chance = probability * self._acceptance.estimates[_kind(choice, probability)]
            yield token, min(chance, MAX_CHANCE), Origin.MODEL, (*path, token)

    def _choice(self, path: _Path) -> _Choice:
        trained, row, previous = self._trained, len(path), path[-1] if path else self._anchor
        rescoring, answer, confidence = trained.rescoring, [*self._answer, *path], 1.0
        markov = rescoring if isinstance(rescoring, MarkovHead) else None
        if trained.confidence and self._states is not None:
            state = self._states[row]
            confidence = candidates.confidence(trained.confidence, markov, previous, state)
        if not isinstance(rescoring, MarkovHead | CandidateSelector) or self._states is None:
            if row not in self._columns:
                self._columns[row] = likeliest_options(self._selector, self._scores, row, answer)
            return _Choice(self._columns[row], confidence)
        memory = self.after(path[:-1]).memory if path else None
        if isinstance(rescoring, MarkovHead):
            factors, memory = candidates.markov_step(rescoring, previous, self._states[row], memory)
        else:
            factors = candidates.selector_step(rescoring, previous, self._states[row])
        if row not in self._candidates:
            self._candidates[row] = self._best_of(row, rescoring)
        tokens, logits, rows = self._candidates[row]
        rescored = [(tokens, candidates.biased(logits, rows, factors))]
        scores = candidates.CandidateScores(rescored, trained.vocabulary_size)
        return _Choice(likeliest_options(self._selector, scores, 0, answer), confidence, memory)

    def _best_of(
        self, row: int, rescoring: MarkovHead | CandidateSelector
    ) -> tuple[Tokens, Floats, Floats]:
        """A position's candidates, their logits, and their rows of the head that rescores them."""
        count = MARKOV_CANDIDATES if isinstance(rescoring, MarkovHead) else rescoring.candidates
        listed, scores = zip(*self._scores.top(row, count), strict=True)
        tokens, logits = np.array(listed, np.intp), np.array(scores, np.float32)
        if isinstance(rescoring, MarkovHead):
            head_rows = self._trained.head_rows
            places = tokens if head_rows is None else head_rows[tokens]
            return tokens, logits, widen(rescoring.following[places])
        if cap := rescoring.softcap:
            logits = np.tanh(logits / cap) * cap
        return tokens, logits, widen(rescoring.successors[tokens])


def _kind(choice: _Choice, probability: float) -> tuple[bool, int]:
    return choice.confidence >= _CONFIDENT, bisect_right(BUCKETS, probability)
