"""Sequential Monte Carlo: samples whole answers from a sharpened or rewarded model."""

from dataclasses import dataclass
from itertools import count

import numpy as np

from headlong.core.batch import Steps
from headlong.core.method import count_option, number_option
from headlong.core.options import Options
from headlong.kvcache.token_tree import Path
from headlong.sampling.distributions import Rng, RngStream
from headlong.sampling.sampler import Doubles, softmax
from headlong.search.base import Found, Searching
from headlong.search.context import RequestContext, Rewards
from headlong.search.methods.best_of_n import SamplingSearch
from headlong.search.rollouts import for_tokens, roll
from headlong.search.scorer import PathScorer


@dataclass(frozen=True)
class SequentialMonteCarlo(SamplingSearch):
    name = "smc"
    summary = (
        "Sequential Monte Carlo: samples an answer in proportion to its probability to the power "
        "alpha, times exp(beta reward) if there is a reward, from n particles that grow block by "
        "block. This is the paper's variant without lookahead; the defaults are ours."
    )
    paper = (
        "Markovic-Voronov et al. (2026), Sampling for Quality: Training-Free Reward-Guided LLM "
        "Decoding via Sequential Monte Carlo"
    )
    uses = ("reward",)
    single_answer = True

    block: int = count_option(16, 1, 2**16, "The tokens in a block.")
    alpha: float = number_option(2.0, 0, 1000, "The power of the probability.")
    beta: float = number_option(1.0, -1e6, 1e6, "The weight of the rewards' sum.")
    ess: float = number_option(0.5, 0, 1, "Resample below this effective share of the particles.")
    moves: int = count_option(1, 0, 16, "Metropolis-Hastings steps after resampling.")

    def width(self, options: Options) -> int:
        return self.n * (1 + self.moves)

    def start(self, context: RequestContext) -> Searching:
        rewards = context.rewards(self.name) if context.request.options.reward else None
        return lambda scorer: _ParticleFilter(self, scorer, rewards).run()


@dataclass(frozen=True)
class _Particle:
    # Where its last block starts, and what the reward was there.
    start: Path
    reward_before: float
    path: Path
    reward: float
    # That block's log importance weight.
    gain: float = 0.0
    logprob_before: float = 0.0
    logprob: float = 0.0


class _ParticleFilter:
    def __init__(
        self, options: SequentialMonteCarlo, scorer: PathScorer, rewards: Rewards | None
    ) -> None:
        self._options, self._scorer, self._rewards = options, scorer, rewards
        self._samples = count()
        self._rng = Rng(scorer.request.seed, RngStream.SEARCH, 0)

    def run(self) -> Steps[list[Found]]:
        options, scorer, rng = self._options, self._scorer, self._rng
        particles, weights = [_Particle((), 0.0, (), 0.0)] * options.n, np.zeros(options.n)
        while going := [one.path for one in particles if not scorer.ended(one.path)]:
            scorer.keep(going)
            particles = yield from self._blocks([(p.path, p.reward, p.logprob) for p in particles])
            weights += [particle.gain for particle in particles]
            shares = softmax(weights)
            if 1 / (shares**2).sum() < options.ess * options.n:
                particles = [particles[rng.draw(shares)] for _ in particles]
                weights[:] = 0
                for _ in range(options.moves):
                    starts = [(p.start, p.reward_before, p.logprob_before) for p in particles]
                    for at, new in enumerate((yield from self._blocks(starts))):
                        if rng.happens(np.exp(min(0.0, new.gain - particles[at].gain))):
                            particles[at] = new
        drawn = particles[rng.draw(softmax(weights))]
        return [Found(drawn.path, options.alpha * drawn.logprob + options.beta * drawn.reward)]

    def _blocks(self, starts: list[tuple[Path, float, float]]) -> Steps[list[_Particle]]:
        """Each start is a path with its reward and log-probability. One that has ended stays."""
        options, samples = self._options, [next(self._samples) for _ in starts]
        paths, until = [path for path, _, _ in starts], for_tokens(options.block)
        blocks = yield from roll(self._scorer, paths, until, samples, weighted=True)
        values: Doubles = np.zeros(len(blocks))
        if self._rewards:
            values = self._rewards([block.path for block in blocks]).sum(axis=1)
        particles = []
        for (path, before, logprob), block, value in zip(starts, blocks, values, strict=True):
            step = sum(block.logprobs)
            gain = options.alpha * step - sum(block.drawn) + options.beta * (value - before)
            particles.append(
                _Particle(path, before, block.path, value, gain, logprob, logprob + step)
            )
        return particles
