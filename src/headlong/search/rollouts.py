"""Continues several paths at once, each as plain decoding would with a seed of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from headlong.core.batch import Steps
from headlong.core.checks import MAX_COUNT
from headlong.kvcache.token_tree import Path
from headlong.sampling.sampler import Sampler, log_softmax
from headlong.search.scorer import PathScorer

# Sample i has the request's seed plus i times this, so that neighbouring seeds share no sample.
SEED_STRIDE = 2**32


@dataclass
class Rollout:
    start: Path
    path: Path
    # Of each new token: under the model itself, and under what it was drawn from.
    logprobs: list[float] = field(default_factory=list)
    drawn: list[float] = field(default_factory=list)

    @property
    def mean_logprob(self) -> float:
        return sum(self.logprobs) / max(1, len(self.logprobs))


# Whether a rollout that has not ended has gone far enough.
Until = Callable[[Rollout], bool]


def for_tokens(count: int) -> Until:
    return lambda rollout: len(rollout.logprobs) >= count


def to_delimiter(scorer: PathScorer, delimiter: str, most: int = MAX_COUNT) -> Until:
    """Until the new text has the delimiter after something other than white space."""
    decode = scorer.request.vocabulary.decode

    def until(rollout: Rollout) -> bool:
        new = rollout.path[len(rollout.start) :]
        return len(new) >= most or delimiter in decode(new).lstrip()

    return until


def roll(
    scorer: PathScorer,
    starts: Sequence[Path],
    until: Until = lambda rollout: False,
    samples: Sequence[int | None] | None = None,
    weighted: bool = False,
    ended: Callable[[Rollout], None] = lambda rollout: None,
) -> Steps[list[Rollout]]:
    """`samples` gives each one's sample index, for its seed; None is greedy. `weighted`
    fills in `drawn`, and takes `logprobs` after the penalties and guides.

    Drafts let some run ahead of others, so they end in no fixed order.
    """
    own = scorer.selector.sampler
    samplers = [
        replace(own, seed=own.seed + sample * SEED_STRIDE) if own and sample is not None else None
        for sample in (range(len(starts)) if samples is None else samples)
    ]
    rollouts = [Rollout(start, start) for start in starts]
    going = list(zip(rollouts, samplers, strict=True))

    def goes_on(rollout: Rollout) -> bool:
        return not (scorer.ended(rollout.path) or until(rollout))

    while going := [pair for pair in going if goes_on(pair[0])]:
        yield from scorer.score_chains(list(dict.fromkeys(one.path for one, _ in going)))
        for rollout, sampler in going:
            while goes_on(rollout) and scorer.knows(rollout.path):
                _extend(scorer, rollout, sampler, weighted)
                if scorer.ended(rollout.path):
                    ended(rollout)
    return rollouts


def _extend(scorer: PathScorer, rollout: Rollout, sampler: Sampler | None, weighted: bool) -> None:
    path, (scores, row) = rollout.path, scorer.tree.row(rollout.path)
    logits = scorer.selector.usable(scores, row, path)
    token = sampler.sample(logits, len(path)) if sampler else int(logits.argmax())
    logprob = float(scores.logits(row)[token]) - scores.log_sum_exp(row)
    if weighted and sampler:
        logprob = float(scorer.selector.logprobs(scores, row, path)[token])
        tokens, scaled = sampler.candidates(logits)
        rollout.drawn.append(float(log_softmax(scaled)[np.flatnonzero(tokens == token)[0]]))
    rollout.logprobs.append(logprob)
    rollout.path = (*path, token)
