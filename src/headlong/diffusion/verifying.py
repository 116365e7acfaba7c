"""Commit rules that check a run of proposals from left to right, as speculation does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, takewhile
from operator import mul

import numpy as np

from headlong.core.batch import Floats, Steps
from headlong.core.draft import Distribution
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option, model_option, number_option
from headlong.diffusion.commits import surer_than
from headlong.diffusion.rules import CommitRule, Filling, Proposal, Reading
from headlong.diffusion.state import DenoisingState
from headlong.kvcache.aux_scorer import AuxScorer
from headlong.sampling.distributions import Rng, RngStream, distribution_from
from headlong.sampling.sampler import log_softmax
from headlong.search.context import RequestContext
from headlong.speculative.verifiers.rejection import residual


def _first_run(denoising: DenoisingState, reading: Reading) -> list[Proposal]:
    """The proposals for the first masks, up to the next token or just past an end token."""
    positions = takewhile(reading.__contains__, range(min(reading), denoising.end))
    run = [reading[at] for at in positions]
    ends = denoising.request.options.eos_token_id
    return run[: next((n for n, one in enumerate(run, 1) if one.token in ends), len(run))]


def _logits(proposal: Proposal) -> Floats:
    assert proposal.logits is not None
    return proposal.logits


@dataclass(frozen=True)
class S2D2(CommitRule):
    name = "s2d2"
    summary = (
        "For a block-diffusion model. Where a long run of proposals promises to stand, a second "
        "pass scores it from left to right, and the ratio test keeps its start. Elsewhere it fills "
        "by threshold."
    )
    paper = (
        "Han et al. (2026), S2D2: Fast Decoding for Diffusion LLMs via Training-Free "
        "Self-Speculation"
    )
    needs_exact_keys = reads_logits = True

    confidence: float = number_option(0.85, 0, 1, "The threshold.")
    cost: float = number_option(1.0, -1e6, 1e6, "The tokens that a check must be expected to keep.")

    def states(self) -> int:
        return 3

    def start(self, context: RequestContext) -> Filling:
        if not ((masking := context.target.backend.masking) and masking.block):
            raise HeadlongError("s2d2 needs a model that was trained with block attention.")
        return self._fill

    def _fill(self, denoising: DenoisingState) -> Steps[None]:
        while not denoising.done:
            (reading,) = yield from denoising.look()
            run = _first_run(denoising, {one.position: one for one in denoising.ranked(reading)})
            if sum(accumulate(map(_steadiness, run), mul)) >= self.cost:
                denoising.fill((yield from self._checked(denoising, run)), reading)
            else:
                denoising.fill(surer_than(self.confidence, denoising.ranked(reading)), reading)

    def _checked(self, denoising: DenoisingState, run: Sequence[Proposal]) -> Steps[list[Proposal]]:
        positions, state = [one.position for one in run], denoising.plus(run)
        scores = yield from denoising.run(denoising.cache.left_to_right(state, positions))
        rng = Rng(denoising.request.seed, RngStream.VERIFIER, denoising.steps)
        kept = []
        for row, (drafted, causal) in enumerate(
            zip(run, denoising.read(scores, 0, positions, state).values(), strict=True)
        ):
            target, drafter = (_distribution(denoising, one) for one in (causal, drafted))
            stands = rng.happens(target[drafted.token] / drafter[drafted.token])
            token = drafted.token if stands else rng.draw(residual(target, drafter))
            kept.append(denoising.proposal_of(token, causal, scores, row))
            if not stands:
                break
        denoising.witness.note_guesses(len(run), len(kept) - (not stands))
        return kept


def _distribution(denoising: DenoisingState, proposal: Proposal) -> Distribution:
    return distribution_from(denoising.selector.sampler, _logits(proposal))


def _steadiness(proposal: Proposal) -> float:
    logits = _logits(proposal)
    logprobs = log_softmax(logits[logits > -np.inf])
    return math.exp((np.exp(logprobs) * logprobs).sum() / math.log(len(logits)))


@dataclass(frozen=True)
class AdaptiveParallel(CommitRule):
    name = "apd"
    summary = (
        "Adaptive parallel decoding: a small causal model scores the run of proposals from the "
        "left. They stand while the same noise draws them from a mixture of the two models too."
    )
    paper = "Israel et al. (2025), Accelerating Diffusion LLMs via Adaptive Parallel Decoding"
    reads_logits = True

    model: str = model_option("The causal model, with the same tokenizer.")
    weight: float = number_option(0.5, 0, 1, "The diffusion model's share of the mixture.")
    length: int = count_option(100, 1, 1024, "The longest run.")

    def start(self, context: RequestContext) -> Filling:
        if (masking := context.target.backend.masking) and masking.fills_gaps:
            raise HeadlongError("apd writes from left to right, and this model fills gaps.")
        return partial(self._fill, context.second(self.model, self.name))

    def _fill(self, judge: AuxScorer, denoising: DenoisingState) -> Steps[None]:
        sampler, start = denoising.selector.sampler, denoising.start
        while not denoising.done:
            (reading,) = yield from denoising.look()
            first, *run = _first_run(denoising, reading)[: self.length]
            state, kept = denoising.plus([first, *run]), [first]
            judge.keep([state[start : first.position]])
            yield from judge.score(state[start : one.position] for one in run)
            for one in run:
                own, theirs = _logits(one), judge.logits(state[start : one.position])
                allowed, mixed = (own > -np.inf) & (theirs > -np.inf), np.full_like(own, -np.inf)
                mixed[allowed] = self.weight * own[allowed] + (1 - self.weight) * theirs[allowed]
                if not allowed[one.token]:
                    break
                drawn = sampler.sample(mixed, one.position - start) if sampler else mixed.argmax()
                if drawn != one.token:
                    break
                kept.append(one)
            denoising.witness.note_guesses(len(run), len(kept) - 1)
            denoising.fill(kept, reading)
