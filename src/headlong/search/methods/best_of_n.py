"""Searches that sample several continuations, and keep one."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from headlong.core.batch import Steps
from headlong.core.method import count_option, number_option
from headlong.core.options import Options
from headlong.sampling.sampler import Doubles, softmax
from headlong.search.base import Found, Search, Searching
from headlong.search.context import RequestContext, Rewards
from headlong.search.rollouts import for_tokens, roll
from headlong.search.scorer import PathScorer

_WEIGHT_STEPS = 200


@dataclass(frozen=True)
class SamplingSearch(Search):
    samples = True

    n: int = count_option(8, 1, 256, "The number of samples.")

    def width(self, options: Options) -> int:
        return self.n


@dataclass(frozen=True)
class FirstFinish(SamplingSearch):
    name = "first-finish"
    summary = "Samples n answers in step, and returns the one that ends first."
    paper = (
        "Agarwal et al. (2025), First Finish Search: Efficient Test-Time Scaling in Large Language "
        "Models"
    )

    def start(self, context: RequestContext) -> Searching:
        return self._search

    def _search(self, scorer: PathScorer) -> Steps[list[Found]]:
        wanted, lengths = scorer.request.options.num_return_sequences, list[int]()

        def beaten(length: int) -> bool:
            return len(lengths) >= wanted and length >= sorted(lengths)[wanted - 1]

        rollouts = yield from roll(
            scorer,
            [()] * self.n,
            lambda rollout: beaten(len(rollout.path)),
            ended=lambda rollout: lengths.append(len(rollout.path)),
        )
        paths = [rollout.path for rollout in rollouts if scorer.ended(rollout.path)]
        paths.sort(key=lambda path: (len(path), not scorer.stopped(path)))
        return [Found(path, -len(path)) for path in paths]


@dataclass(frozen=True)
class BestOfN(SamplingSearch):
    name = "best-of-n"
    summary = "Samples n answers, and returns the one with the best sum of rewards."
    uses = ("reward",)

    def start(self, context: RequestContext) -> Searching:
        return partial(self._search, context.rewards(self.name))

    def _search(self, rewards: Rewards, scorer: PathScorer) -> Steps[list[Found]]:
        paths = [rollout.path for rollout in (yield from roll(scorer, [()] * self.n))]
        values = rewards(paths).sum(axis=1).tolist()
        return sorted(map(Found, paths, values), key=lambda found: -found.score)


@dataclass(frozen=True)
class Blockwise(SamplingSearch):
    name = "blockwise"
    summary = (
        "Controlled decoding: samples n blocks, keeps the one with the best sum of rewards, and "
        "goes on from it. The rewards take the place of the paper's trained prefix scorers."
    )
    paper = "Mudgal et al. (2024), Controlled Decoding from Language Models"
    uses = ("reward",)
    single_answer = True

    block: int = count_option(16, 1, 2**16, "The tokens in a block.")

    def start(self, context: RequestContext) -> Searching:
        return partial(self._search, context.rewards(self.name))

    def value_of(self, values: Doubles) -> Doubles:
        """Of each block, from its row of rewards."""
        return np.asarray(values.sum(axis=1))

    def _search(self, rewards: Rewards, scorer: PathScorer) -> Steps[list[Found]]:
        best = Found((), 0.0)
        while not scorer.ended(best.path):
            scorer.keep([best.path], best.path)
            blocks = yield from roll(scorer, [best.path] * self.n, for_tokens(self.block))
            values = self.value_of(rewards([block.path for block in blocks]))
            best = Found(blocks[values.argmax()].path, values.max())
        return [best]


@dataclass(frozen=True)
class WorstCase(Blockwise):
    name = "rmod"
    summary = (
        "Blockwise decoding for several rewards. It maximises their worst-case weighting, so that "
        "none is given up for the others. They must be on one scale."
    )
    paper = "Son et al. (2025), Robust Multi-Objective Controlled Decoding of Large Language Models"

    strength: float = number_option(0.5, 1e-6, 1e6, "The rewards' weight; the paper's lambda.")

    def value_of(self, values: Doubles) -> Doubles:
        """Exponentiated gradient descent on log sum exp(lambda w.V), with steps that shrink."""
        logits = np.zeros(values.shape[1])
        for step in range(1, _WEIGHT_STEPS + 1):
            policy = softmax(self.strength * (values * softmax(logits)).sum(axis=1))
            expected = (policy[:, None] * values).sum(axis=0)
            if not (spread := np.ptp(expected)):
                break
            logits -= (expected - expected.min()) / spread / np.sqrt(step)
        return np.asarray((values * softmax(logits)).sum(axis=1))
