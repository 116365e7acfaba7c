"""Guides that steer greedy decoding away from what the text already has."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from headlong.core.batch import Floats, Tokens
from headlong.core.method import choice_option, count_option, number_option
from headlong.kvcache.token_tree import Path
from headlong.sampling.sampler import softmax
from headlong.search.context import RequestContext
from headlong.search.guides.base import Adjust, GuideMethod
from headlong.search.guides.logits import best_allowed, only

# By the length of the longest run that a token would repeat.
_RESISTANCE = (0, 1, 3, 4, 5, 6)
STOP_WORDS = frozenset(
    "a about after all am an and any are as at be because been before but by can could did do "  # noqa: SIM905
    "does for from had has have he her here him his how i if in into is it its me more my no not "
    "of on or our out over she should so some than that the their them then there these they "
    "this those to up us was we were what when where which who why will with would you your".split()
)


def _followers(text: Tokens, longest: int) -> Iterator[Tokens]:
    """The tokens that have followed the text's last 0, 1, 2, ... tokens."""
    places = np.arange(len(text))
    for back in range(1, longest + 1):
        yield text[places]
        places = places[places >= back]
        places = places[text[places - back] == text[-back]] if len(places) else places


@dataclass(frozen=True)
class _RepetitionGuide(GuideMethod):
    """Picks among the few likeliest tokens."""

    decides = True

    k: int = count_option(3, 1, 1024, "The candidate tokens.")

    @abstractmethod
    def score(
        self, context: RequestContext, text: Tokens, token: int, probability: float
    ) -> float: ...

    def start(self, context: RequestContext) -> Adjust:
        def adjust(logits: Floats, path: Path) -> Floats:
            text, probs = np.array([*context.request.prompt, *path]), softmax(logits)
            tokens = best_allowed(logits, self.k)
            best = np.argmax([self.score(context, text, token, probs[token]) for token in tokens])
            return only(tokens[best : best + 1], 0.0, len(logits))

        return adjust


@dataclass(frozen=True)
class AntiModel(_RepetitionGuide):
    name = "fsd"
    summary = (
        "Frustratingly simple decoding: takes the candidate whose probability most exceeds that "
        "under an n-gram model of the text so far. The list of stop words is ours."
    )
    paper = "Yang et al. (2024), A Frustratingly Simple Decoding Method for Neural Text Generation"

    alpha: float = number_option(0.65, 0, 1, "The weight of the n-gram model.")
    beta: float = number_option(0.9, 0, 1, "The share of each order that has seen the token.")
    order: int = count_option(3, 1, 16, "The longest n-gram.")
    stop_words: str = choice_option(("english", "none"), "Words that are never penalised.")

    def score(self, context: RequestContext, text: Tokens, token: int, probability: float) -> float:
        penalty, left = 0.0, 1.0
        word = context.request.vocabulary.spell(token).strip().lower()
        if self.stop_words == "none" or word not in STOP_WORDS:
            anywhere, *longer = _followers(text, self.order)
            for followers in reversed(longer):
                if count := np.count_nonzero(followers == token):
                    penalty += left * self.beta * count / (len(followers) + 1)
                    left *= 1 - self.beta
            penalty += left * np.count_nonzero(anywhere == token) / len(anywhere)
        return (1 - self.alpha) * probability - self.alpha * penalty


@dataclass(frozen=True)
class Momentum(_RepetitionGuide):
    name = "momentum"
    summary = (
        "Takes the likeliest token if it is new. Otherwise each candidate gets a penalty "
        "that grows with the length of the run that it would repeat."
    )
    paper = "Lan et al. (2022), Momentum Decoding: Open-ended Text Generation As Graph Exploration"

    k: int = count_option(5, 1, 1024, "The candidate tokens.")
    alpha: float = number_option(0.2, 0, 100, "The weight of the penalty.")

    def score(self, context: RequestContext, text: Tokens, token: int, probability: float) -> float:
        run = sum(token in followers for followers in _followers(text, len(_RESISTANCE) - 1))
        return probability - self.alpha * _RESISTANCE[run]
