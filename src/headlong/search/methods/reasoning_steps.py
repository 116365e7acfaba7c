"""Speculative decoding of whole reasoning steps, which are accepted if they are good enough."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from headlong.core.batch import Floats, Steps
from headlong.core.errors import HeadlongError
from headlong.core.method import choice_option, count_option, model_option, number_option
from headlong.core.options import Options
from headlong.kvcache.token_tree import Path, TokenTree
from headlong.search.base import Found, Search, Searching
from headlong.search.context import RequestContext, Rewards
from headlong.search.rollouts import roll, to_delimiter
from headlong.search.scorer import PathScorer

_DELIMITERS = {"paragraph": "\n\n", "line": "\n", "sentence": "."}


@dataclass(frozen=True)
class _StepSpeculation(Search):
    """Its score is the share of the steps that the draft model wrote."""

    samples = None
    steerable = False
    single_answer = True

    model: str = model_option("The draft model, with the same tokenizer.")
    step: str = choice_option(tuple(_DELIMITERS), "Where a step ends.")
    tokens: int = count_option(128, 1, 2**16, "The most tokens in a step.")

    def _after(
        self, scorer: PathScorer, starts: Sequence[Path], sample: int = 0
    ) -> Steps[list[Path]]:
        until = to_delimiter(scorer, _DELIMITERS[self.step], self.tokens)
        rollouts = yield from roll(scorer, starts, until, [sample] * len(starts))
        return [one.path for one in rollouts]


@dataclass(frozen=True)
class RewardedSteps(_StepSpeculation):
    name = "rsd"
    summary = (
        "Reward-guided speculative decoding: a draft model writes each step, and the target "
        "rewrites it if the sum of the rewards is below the threshold."
    )
    paper = "Liao et al. (2025), Reward-Guided Speculative Decoding for Efficient LLM Reasoning"
    uses = ("reward",)

    threshold: float = number_option(0.7, -1e30, 1e30, "The least reward to accept a step.")

    def width(self, options: Options) -> int:
        return 1

    def start(self, context: RequestContext) -> Searching:
        tree = context.second(self.model, self.name).tree
        return partial(self._search, tree, context.rewards(self.name))

    def _search(self, tree: TokenTree, rewards: Rewards, target: PathScorer) -> Steps[list[Found]]:
        small, path, accepted = target.for_draft_model(tree), Path(), []
        while not target.ended(path):
            small.keep([path])
            target.keep([path], path)
            # With the same noise, the target would lean towards the step that was rejected.
            (drafted,) = yield from self._after(small, [path], sample=1)
            accepted.append(rewards([drafted]).sum() >= self.threshold)
            (path,) = [drafted] if accepted[-1] else (yield from self._after(target, [path]))
        return [Found(path, sum(accepted) / len(accepted))]


@dataclass(frozen=True)
class ParaphrasedSteps(_StepSpeculation):
    name = "lookahead-reasoning"
    summary = (
        "A draft model writes several steps, and the target writes its own version of each in one "
        "batch. Drafted steps are accepted while their embeddings are close to the target's."
    )
    paper = "Fu et al. (2025), Scaling Speculative Decoding with Lookahead Reasoning"

    judge: str = model_option("A model of sentence embeddings.")
    threshold: float = number_option(0.95, -1, 2, "The least cosine to accept a step.")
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
        small, path, accepted = target.for_draft_model(tree), Path(), []
        decode = target.request.vocabulary.decode
        while not target.ended(path):
            small.keep([path])
            target.keep([path], path)
            drafted = [path]
            while len(drafted) <= self.depth and not target.ended(drafted[-1]):
                drafted += yield from self._after(small, drafted[-1:])
            own = yield from self._after(target, drafted)
            for start, draft, path in zip(drafted, [*drafted[1:], None], own, strict=True):
                if draft is None:
                    accepted += [False] * (path != start)
                    break
                first, second = embed([decode(one[len(start) :]) for one in (draft, path)])
                alike = draft == path or (first * second).sum() >= self.threshold
                accepted.append(alike and target.stopped(draft) == target.stopped(path))
                if not accepted[-1]:
                    break
        return [Found(path, sum(accepted) / len(accepted))]
