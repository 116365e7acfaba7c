"""Finds the blocks that each domain's answers need least, and tells domains apart."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from headlong.backends.base import Backend
from headlong.core.batch import Floats, Scores, SequenceRows
from headlong.core.draft import Draft, Origin
from headlong.core.request import Request
from headlong.kvcache.prefix_cache import PrefixCache
from headlong.kvcache.sequence import CachedSequence
from headlong.kvcache.slots import SlotAllocator
from headlong.speculative.baselines.examples import DomainExample, DomainExamples

# A domain's search scores this many tokens of the answers to this many of its first examples.
SEARCH_TOKENS = 16
SEARCH_EXAMPLES = 4
# Blocks stand in for each other, so those that are left are ranked anew this often.
SEARCH_ROUNDS = 3


@dataclass(frozen=True)
class DomainIndex:
    # For each example, its prompt's last hidden state at unit length, and its domain's blocks.
    directions: Floats
    skipped: Sequence[frozenset[int]]

    def nearest(self, state: Floats) -> frozenset[int]:
        return self.skipped[int(np.argmax(self.directions @ state))]


def build_index(
    backend: Backend, examples: Sequence[DomainExample], count: int, store: DomainExamples
) -> DomainIndex:
    """`count` blocks for each domain. Nothing else may use the back end meanwhile."""
    trials = _Trials(backend)
    states = np.array([trials.last_state(example.request) for example in examples])
    blocks = frozenset(range(len(trials.variants.block_layers)))
    skipped: dict[str, frozenset[int]] = {}
    for domain in dict.fromkeys(example.domain for example in examples):
        chosen = [at for at, one in enumerate(examples) if one.domain == domain][:SEARCH_EXAMPLES]
        # The states depend on every weight and on the prompts, so they stand for both.
        key = hashlib.sha256(states[chosen].tobytes() + str(count).encode()).hexdigest()
        search = partial(trials.search, [examples[at].request for at in chosen], count)
        skipped[domain] = blocks.intersection(store.remembered(key, search))
    lengths = np.linalg.norm(states, axis=1, keepdims=True) + np.float32(1e-30)
    return DomainIndex(states / lengths, [skipped[example.domain] for example in examples])


@dataclass(frozen=True)
class _Answered:
    # It holds all of the prompt but the last token, with which `tokens` starts.
    sequence: CachedSequence
    tokens: list[int]


class _Trials:
    def __init__(self, backend: Backend) -> None:
        assert backend.variants is not None
        self.variants = backend.variants
        self._backend = backend
        self._slots = SlotAllocator()

    def last_state(self, request: Request) -> Floats:
        with closing(self._prefilled(request)) as sequence:
            return self.variants.hidden_state(_run(sequence.rows(request.prompt[-1:])), 0)

    def search(self, requests: Sequence[Request], count: int) -> list[int]:
        with ExitStack() as held:
            answers = [
                self._answer(held.enter_context(closing(self._prefilled(request))), request)
                for request in requests
            ]
            kept, skipped = list(range(len(self.variants.block_layers))), list[int]()
            while len(skipped) < count:
                kept.sort(key=lambda block: self._loss(answers, frozenset([*skipped, block])))
                taken = min(math.ceil(count / SEARCH_ROUNDS), count - len(skipped))
                skipped += kept[:taken]
                del kept[:taken]
            return sorted(skipped)

    def _prefilled(self, request: Request) -> CachedSequence:
        sequence = CachedSequence(self._backend.decoder, self._slots, PrefixCache(self._slots, 0))
        if encoder := self._backend.encoder:
            _run(sequence.encoder_rows(encoder, request.input))
        for rows in sequence.prefill(request.prompt[:-1]):
            _run(rows)
        return sequence

    def _answer(self, sequence: CachedSequence, request: Request) -> _Answered:
        tokens = [request.prompt[-1]]
        with closing(sequence.branch()) as branch:
            for _ in range(min(SEARCH_TOKENS, request.max_new_tokens)):
                tokens.append(_run(branch.rows(tokens[-1:])).best(0))
                branch.accept()
                if tokens[-1] in request.options.eos_token_id:
                    break
        return _Answered(sequence, tokens)

    def _loss(self, answers: Sequence[_Answered], skipped: frozenset[int]) -> float:
        """How surprising the whole model's answers are without these blocks."""
        runner = self.variants.skipping(skipped)
        with ExitStack() as held:
            batch = []
            for answer in answers:
                branch = held.enter_context(closing(answer.sequence.branch(runner)))
                first, *rest, _ = answer.tokens
                batch.append(branch.rows([first], Draft.chain(rest, Origin.MODEL)))
            return sum(
                scores.log_sum_exp(row) - float(scores.logits(row)[token])
                for answer, scores in zip(answers, runner.run(batch), strict=True)
                for row, token in enumerate(answer.tokens[1:])
            )


def _run(rows: SequenceRows) -> Scores:
    return rows.runner.run([rows])[0]
