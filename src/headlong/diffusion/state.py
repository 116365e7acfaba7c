"""An answer with masks in it, as the rules for filling them see it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Protocol

import numpy as np

from headlong.core.batch import Scores, SequenceRows, Steps
from headlong.core.errors import HeadlongError
from headlong.diffusion.rules import CachePolicy, CommitRule, Proposal, Reading, ScoreRule, StopRule
from headlong.kvcache.bidirectional import BidirectionalCache, CacheView, State
from headlong.sampling.sampler import likeliest
from headlong.sampling.selector import TokenSelector
from headlong.search.context import RequestContext

USUAL_BLOCK = 32


@dataclass(frozen=True)
class UnmaskingRules:
    commit: CommitRule
    score: ScoreRule | None = None
    cache: CachePolicy | None = None
    stops: Sequence[StopRule] = field(default_factory=tuple)


class DenoisingOutput(Protocol):
    """The answer, as far as a board touches it."""

    @property
    def finished(self) -> bool: ...

    def write(self, token: int, proposal: Proposal | None) -> None:
        """The next token from the left. One that was given has no proposal."""

    def begin_pass(self) -> None: ...

    def count_pass(self, rows: SequenceRows) -> None: ...

    def note_filled(self, index: int, token: int) -> None: ...

    def note_guesses(self, drafted: int, accepted: int) -> None: ...


class DenoisingState:
    def __init__(
        self,
        context: RequestContext,
        rules: UnmaskingRules,
        cache: BidirectionalCache,
        state: State,
        end: int,
        witness: DenoisingOutput,
    ) -> None:
        """The answer is `state[sheet.start : end]`."""
        assert cache.masking.token is not None
        self.context, self.rules, self.cache, self.witness = context, rules, cache, witness
        self.request, self.selector = context.request, TokenSelector(context.request)
        self.mask, self.start, self.end, self.state = cache.masking.token, cache.start, end, state
        self.block_length = (
            self.request.options.block_length
            or cache.masking.block
            or (len(state) if cache.masking.fills_gaps else USUAL_BLOCK)
        )
        self.steps = 0
        # The rows of each state in the last pass.
        self.rows_a_state = 0
        # What each filled position was filled with.
        self.filled: dict[int, Proposal] = {}
        # Whether the tokens of an unfinished block may still change.
        self.revisable = False
        self.weigh: Callable[[int, float, int], float] | None = None
        self._written = self.start
        self._view = rules.cache.start(self) if rules.cache else None
        self._stops = [stop.start(self) for stop in rules.stops]
        self._reads_ahead = any(stop.reads_ahead for stop in rules.stops)

    @property
    def done(self) -> bool:
        return self.witness.finished

    def masks(self, state: State | None = None, span: range | None = None) -> list[int]:
        state, span = state or self.state, span or range(self.start, self.end)
        return [at for at in range(span.start, min(span.stop, self.end)) if state[at] == self.mask]

    @property
    def block(self) -> range:
        """The one with the first mask."""
        first = self.state.index(self.mask, self._written)
        first -= (first - self.start) % self.block_length
        return range(first, min(first + self.block_length, self.end))

    def ranked(self, reading: Reading, span: range | None = None) -> list[Proposal]:
        """Those of the block or of the span, surest first, and from the left among equals."""
        span = span or self.block
        proposals = (proposal for at, proposal in reading.items() if at in span)
        return sorted(proposals, key=lambda proposal: (-proposal.confidence, proposal.position))

    def plus(self, proposals: Iterable[Proposal], state: State | None = None) -> State:
        tokens = list(state or self.state)
        for proposal in proposals:
            tokens[proposal.position] = proposal.token
        return tuple(tokens)

    def view(self, span: range | None = None) -> CacheView:
        """For the next pass."""
        return self._view() if self._view else self.cache.exact_view(self.state, span or self.block)

    def look(self, states: Sequence[State] = (), span: range | None = None) -> Steps[list[Reading]]:
        """One pass, with proposals for the masks in the span. By default: its state and block."""
        return [read() for read in (yield from self.glance(states, span))]

    def glance(
        self, states: Sequence[State] = (), span: range | None = None
    ) -> Steps[list[Callable[[], Reading]]]:
        """As `look`, but a state's scores are read only if they are wanted before the next pass."""
        states, span = states or [self.state], span or self.block
        view, shift = self.view(span), self.cache.masking.shift
        if self._reads_ahead:
            span = range(span.start, self.end)
        computed, self.rows_a_state = set(view.computed), len(view.computed)
        asked = [
            [
                at
                for at in self.masks(state, span)
                if at < view.reach and {at, at - shift} <= computed
            ]
            for state in states
        ]
        scores = yield from self.run(self.cache.rows(states, asked, view))
        firsts = accumulate(map(len, asked), initial=0)
        return [
            partial(self.read, scores, *one) for one in zip(firsts, asked, states, strict=False)
        ]

    def run(self, rows: SequenceRows) -> Steps[Scores]:
        self.witness.begin_pass()
        scores = yield rows
        self.witness.count_pass(rows)
        return scores

    def read(self, scores: Scores, first: int, positions: Sequence[int], state: State) -> Reading:
        """The rows from `first` on are for these positions."""
        reading = {at: self._proposal(scores, row, at) for row, at in enumerate(positions, first)}
        if weigh := self.weigh:
            left = state.count(self.mask)
            return {
                at: one._replace(confidence=weigh(at, one.confidence, left))
                for at, one in reading.items()
            }
        return reading

    def put(self, proposals: Sequence[Proposal]) -> None:
        """Without ending the step. A proposal of the mask token opens its position again."""
        self.state = self.plus(proposals)
        for proposal in proposals:
            self.filled[proposal.position] = proposal
            if proposal.token != self.mask:
                self.witness.note_filled(proposal.position - self.start, proposal.token)

    def fill(self, proposals: Sequence[Proposal], reading: Reading) -> None:
        """Ends a step."""
        self.put(proposals)
        self.steps += 1
        for stop in self._stops:
            stop(reading)
        self.publish()

    def cut(self, end: int) -> None:
        """Later positions leave the text."""
        self.state, self.end = self.state[:end], end

    def publish(self) -> None:
        """No token before the first mask can change any more, so the answer may end there."""
        masks = self.masks()
        certain = (self.block.start if self.revisable else masks[0]) if masks else self.end
        while self._written < certain and not self.done:
            self.witness.write(self.state[self._written], self.filled.get(self._written))
            self._written += 1

    def proposal_of(self, token: int, like: Proposal, scores: Scores, row: int) -> Proposal:
        """Another token for the same position."""
        wanted = self.request.options.logprobs
        logprob = None if wanted is None else self.selector.logprob(scores, row, token, wanted)
        return like._replace(token=token, logprob=logprob)

    def _proposal(self, scores: Scores, row: int, position: int) -> Proposal:
        # No option that this loop takes reads the tokens before, only their number.
        before, selector, logits = range(position - self.start), self.selector, None
        top = scores.top(row, 2)
        simple = not (
            selector.sampler or selector.processes(before) or self.rules.commit.reads_logits
        )
        if simple and self.mask not in dict(top):
            (token, logit), (_, second) = top
            margin = logit - second
        else:
            logits = selector.processed(scores, row, before)
            logits[self.mask] = -np.inf
            if logits.max() == -np.inf:
                raise HeadlongError("The options ban every token. Loosen suppress_tokens.")
            token, runner_up = likeliest(logits, 2).tolist()
            margin = float(logits[token] - logits[runner_up])
            token = selector.sampler.sample(logits, len(before)) if selector.sampler else token
            logit = float(scores.logits(row)[token])
        confidence = math.exp(min(0.0, logit - scores.log_sum_exp(row)))
        kept = logits if self.rules.commit.reads_logits else None
        return self.proposal_of(
            token, Proposal(position, token, confidence, margin, None, kept), scores, row
        )
