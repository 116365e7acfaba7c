"""Speculation by whole steps of a reasoning, which stand if they are good enough."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from headlong.core.batch import Floats, Steps
from headlong.core.errors import HeadlongError
from headlong.core.method import choice_option, count_option, model_option, number_option
from headlong.core.options import Options
from headlong.kvcache.token_tree import Path, TokenTree
from headlong.search.base import Found, Search, Searching
from headlong.search.context import RequestContext
from headlong.search.methods.best_of_n import Rewards
from headlong.search.rollouts import roll, to_mark
from headlong.search.scorer import PathScorer

_MARKS = {"paragraph": "\n\n", "line": "\n", "sentence": "."}


@dataclass(frozen=True)
class _Stepping(Search):
    """Its score is the share of the steps that the second model wrote."""

    samples = None
    steerable = False

    model: str = model_option("The small model, with the same tokenizer.")
    step: str = choice_option(tuple(_MARKS), "Where a step ends.")
    tokens: int = count_option(128, 1, 2**16, "The most tokens in a step.")

    def most_answers(self, options: Options) -> int:
        return 1

    def _after(
        self, writer: PathScorer, starts: Sequence[Path], sample: int = 0
    ) -> Steps[list[Path]]:
        until = to_mark(writer, _MARKS[self.step], self.tokens)
        return [
            one.path for one in (yield from roll(writer, starts, until, [sample] * len(starts)))
        ]


@dataclass(frozen=True)
class RewardedSteps(_Stepping):
    name = "rsd"
    summary = (
        "Reward-guided speculative decoding: a small model writes each step, and the target "
        "rewrites those after which the sum of the rewards is below the threshold."
    )
    paper = "Liao et al. (2025), Reward-Guided Speculative Decoding for Efficient LLM Reasoning"
    uses = ("reward",)

    threshold: float = number_option(0.7, -1e30, 1e30, "The least reward for a step to stand.")

    def width(self, options: Options) -> int:
        return 1

    def start(self, context: RequestContext) -> Searching:
        return partial(
            self._search, context.second(self.model, self.name).tree, context.rewards(self.name)
        )

    def _search(self, tree: TokenTree, rewards: Rewards, target: PathScorer) -> Steps[list[Found]]:
        small, path, stood = target.beside(tree), Path(), []
        while not target.ended(path):
            small.keep([path])
            target.keep([path], path)
            # With the same noise, the target would lean towards the step that was rejected.
            (drafted,) = yield from self._after(small, [path], sample=1)
            stood.append(rewards([drafted]).sum() >= self.threshold)
            (path,) = [drafted] if stood[-1] else (yield from self._after(target, [path]))
        return [Found(path, sum(stood) / len(stood))]


@dataclass(frozen=True)
class ParaphrasedSteps(_Stepping):
    name = "lookahead-reasoning"
    summary = (
        "A small model writes several steps, and the target writes its own after each start of "
        "them, all in one batch. Drafted steps stand while they mean the same, by the cosine of "
        "their embeddings; then the target's step follows."
    )
    paper = "Fu et al. (2025), Scaling Speculative Decoding with Lookahead Reasoning"

    judge: str = model_option("A model of sentence embeddings.")
    threshold: float = number_option(0.95, -1, 2, "The least cosine for a step to stand.")
    depth: int = count_option(3, 1, 16, "The steps in a draft.")

    def width(self, options: Options) -> int:
        return 2

    def start(self, context: RequestContext) -> Searching:
        if not self.judge:
            raise HeadlongError(
                f"{self.name} needs a judge, such as judge=sentence-transformers/all-MiniLM-L6-v2."
            )
        tree = context.second(self.model, self.name).tree
        return partial(self._search, tree, context.services.embedder(self.judge))

    def _search(
        self, tree: TokenTree, embed: Callable[[Sequence[str]], Floats], target: PathScorer
    ) -> Steps[list[Found]]:
        small, path, stood = target.beside(tree), Path(), []
        decode = target.request.vocabulary.decode
        while not target.ended(path):
            small.keep([path])
            target.keep([path], path)
            drafted = [path]
            while len(drafted) <= self.depth and not target.ended(drafted[-1]):
                drafted += yield from self._after(small, drafted[-1:])
            own = yield from self._after(target, drafted)
            for start, guess, path in zip(drafted, [*drafted[1:], None], own, strict=True):
                if guess is None:
                    stood += [False] * (path != start)
                    break
                first, second = embed([decode(one[len(start) :]) for one in (guess, path)])
                alike = guess == path or (first * second).sum() >= self.threshold
                stood.append(alike and target.stopped(guess) == target.stopped(path))
                if not stood[-1]:
                    break
        return [Found(path, sum(stood) / len(stood))]
