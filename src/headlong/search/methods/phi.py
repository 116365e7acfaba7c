"""Chooses each line of a reasoning by where it leads."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from headlong.core.batch import Steps
from headlong.core.method import count_option, number_option
from headlong.core.options import Options
from headlong.kvcache.token_tree import Path
from headlong.sampling.distributions import Rng, RngStream
from headlong.sampling.sampler import Doubles, softmax
from headlong.search.base import Found, Search, Searching
from headlong.search.context import RequestContext
from headlong.search.rollouts import roll, to_delimiter
from headlong.search.scorer import PathScorer

_GAIN_TEMPERATURE = 0.1
_CLUSTERING_ROUNDS = 20


@dataclass(frozen=True)
class PhiDecoding(Search):
    name = "phi"
    summary = (
        "Samples next lines of reasoning for each beam and rolls each out to the end. Keeps the "
        "lines whose rollouts gain most in log-probability and resemble the most other rollouts."
    )
    paper = (
        "Xu et al. (2025), phi-Decoding: Adaptive Foresight Sampling for Balanced Inference-Time "
        "Exploration and Exploitation"
    )
    samples = single_answer = True

    beams: int = count_option(4, 1, 32, "The lines of reasoning that it keeps.")
    n: int = count_option(4, 1, 32, "The next lines that it samples for each.")
    least: int = count_option(4, 1, 64, "The fewest lines that it chooses by rollouts.")
    most: int = count_option(8, 1, 64, "The most lines that it chooses by rollouts.")
    consensus: float = number_option(0.79, 0, 1, "It ends once a cluster exceeds this share.")
    sigma: float = number_option(1.0, 0, 100, "Drops lines so many deviations below the mean.")

    def width(self, options: Options) -> int:
        return self.beams * self.n

    def start(self, context: RequestContext) -> Searching:
        return self._search

    def _search(self, scorer: PathScorer) -> Steps[list[Found]]:
        request, numbers = scorer.request, count()
        rng, a_line = Rng(request.seed, RngStream.SEARCH, 0), to_delimiter(scorer, "\n")
        # Each beam with the mean log-probability of the rollout that it was chosen for.
        beams: list[tuple[Path, float]] = [((), 0.0)] * self.beams
        for depth in count(1):
            starts = [beam for beam in beams for _ in range(self.n)]
            samples = [next(numbers) for _ in starts]
            lines = yield from roll(scorer, [path for path, _ in starts], a_line, samples)
            before = np.array([confidence for _, confidence in starts])
            means = np.array([line.mean_logprob for line in lines])
            grown = np.array([bool(line.logprobs) for line in lines])
            means = np.where(grown, means, before)
            likely = np.count_nonzero(means > means.mean() - self.sigma * means.std())
            kept = np.sort(np.argsort(-means, kind="stable")[: max(likely, self.beams)])

            samples = [next(numbers) for _ in kept]
            futures = yield from roll(scorer, [lines[at].path for at in kept], samples=samples)
            pairs = zip(futures, means[kept], strict=True)
            confidence = np.array([one.mean_logprob if one.logprobs else own for one, own in pairs])
            shares = _cluster_shares([scorer.context.services.text(one.path) for one in futures])
            weights = (
                softmax((confidence - before[kept]) / _GAIN_TEMPERATURE) + softmax(shares)
            ) / 2

            chosen = rng.draw_distinct(weights, self.beams)
            beams = [(futures[at].start, confidence[at]) for at in chosen]
            going = [path for path, _ in beams if not scorer.ended(path)]
            agreed = depth >= self.least and shares.max() > self.consensus
            if agreed or depth >= self.most or not going:
                break
            scorer.keep(going)
        return [Found(futures[chosen[0]].path, confidence[chosen[0]])]


def _cluster_shares(texts: Sequence[str]) -> Doubles:
    """For each text, the share of the texts in its cluster: 2-means over TF-IDF."""
    counts = [Counter(re.findall(r"\w+", text.lower())) for text in texts]
    words = sorted(set().union(*counts))
    table = np.array([[one[word] for word in words] for one in counts], np.float64)
    table *= 1 + np.log((1 + len(texts)) / (1 + np.count_nonzero(table, axis=0)))
    table /= np.maximum(np.linalg.norm(table, axis=1, keepdims=True), 1e-12)

    def distances(centre: Doubles) -> Doubles:
        return np.asarray(((table - centre) ** 2).sum(axis=1))

    # It starts from the most unusual text, and the text that is furthest from that.
    odd = table[distances(table.mean(axis=0)).argmax()]
    apart = distances(odd) < distances(table[distances(odd).argmax()])
    for _ in range(_CLUSTERING_ROUNDS):
        if apart.all() or not apart.any():
            break
        apart = distances(table[apart].mean(axis=0)) < distances(table[~apart].mean(axis=0))
    return np.asarray(np.where(apart, apart.mean(), 1 - apart.mean()))
