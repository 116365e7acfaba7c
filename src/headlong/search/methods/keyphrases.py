"""Adds to a greedy list of keyphrases the sampled ones that are nearly as likely."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from headlong.core.batch import Steps
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option, number_option, text_option
from headlong.core.options import Options
from headlong.search.base import Found, Searching
from headlong.search.context import RequestContext
from headlong.search.methods.best_of_n import SamplingSearch
from headlong.search.rollouts import Rollout, roll
from headlong.search.scorer import PathScorer


@dataclass(frozen=True)
class Keyphrases(SamplingSearch):
    name = "desel"
    summary = (
        "Decodes a list of phrases greedily, samples n more lists, and adds their phrases whose "
        "probability is at least ratio times the greedy phrases' mean. Our choice: a phrase's "
        "probability is the best that it had where it was written."
    )
    paper = (
        "Wu et al. (2023), Rethinking Model Selection and Decoding for Keyphrase Generation with "
        "Pre-trained Sequence-to-Sequence Models"
    )
    steerable = False
    single_answer = True

    ratio: float = number_option(0.78, 0, 1e6, "The least share of the greedy phrases' mean.")
    most: int = count_option(10, 0, 1024, "The most phrases to add.")
    separator: str = text_option(",", "The text between two phrases.")

    def width(self, options: Options) -> int:
        return self.n + 1

    def start(self, context: RequestContext) -> Searching:
        if not (self.separator and context.request.options.eos_token_id):
            raise HeadlongError("desel needs a separator, and an end token.")
        return self._search

    def _search(self, scorer: PathScorer) -> Steps[list[Found]]:
        request, services = scorer.request, scorer.context.services
        samples = [None, *range(self.n)]
        greedy, *sampled = yield from roll(scorer, [()] * len(samples), samples=samples)
        own = list(self._phrases(scorer, greedy))
        least = self.ratio * fmean([chance for _, chance in own] or [0.0])
        others = [phrase for one in sampled for phrase in self._phrases(scorer, one)]
        known, path, added = {text.casefold() for text, _ in own}, greedy.path, 0
        text = services.text(path).rstrip().rstrip(".").removesuffix(self.separator)
        for phrase, chance in sorted(others, key=lambda phrase: -phrase[1]):
            if added < self.most and chance >= least and phrase.casefold() not in known:
                longer = f"{text}{self.separator}{' ' * bool(self.separator.strip())}{phrase}"
                longer = longer if text else phrase
                tokens = (*services.encode(longer), request.options.eos_token_id[0])
                if len(tokens) <= request.max_new_tokens:
                    text, path, added = longer, tokens, added + 1
                    known.add(phrase.casefold())
        return [Found(path, added)]

    def _phrases(self, scorer: PathScorer, rollout: Rollout) -> Iterator[tuple[str, float]]:
        """A phrase's probability includes that of what ends it. One that was cut off is none."""
        decode, path, start = scorer.request.vocabulary.decode, rollout.path, 0
        for end in range(1, len(path) + 1):
            text, mark, _ = decode(path[start:end]).partition(self.separator)
            if mark or (end == len(path) and scorer.stopped(path)):
                if phrase := text.strip().rstrip("."):
                    yield phrase, math.exp(sum(rollout.logprobs[start:end]))
                start = end
