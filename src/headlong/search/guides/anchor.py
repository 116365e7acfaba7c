"""Keeps the answer within a budget of divergence from a trusted model."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from headlong.core.batch import Floats, Steps
from headlong.core.draft import Draft, Origin
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option, model_option, number_option
from headlong.kvcache.prefix_cache import PrefixCache
from headlong.kvcache.sequence import CachedSequence
from headlong.kvcache.token_tree import Path
from headlong.sampling.sampler import Doubles, log_softmax
from headlong.search.context import RequestContext
from headlong.search.guides.base import Adjust, GuideMethod
from headlong.search.guides.logits import PathMemo, finite_logprobs

_PROMPT_ROWS = 64
_ROUNDS = 24
# A mixture that leaves less than this share of the allowance unused is close enough.
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Anchored(GuideMethod):
    name = "anchored"
    summary = (
        "Samples as near to the target as it can while the KL divergence from a safe model stays "
        "under k a token. A prompt that the target predicts much better than the safe model starts "
        "the budget in debt."
    )
    paper = (
        "He et al. (2026), Anchored Decoding: Provably Reducing Copyright Risk for Any Language "
        "Model"
    )
    samples = comes_last = True

    model: str = model_option("The safe model, with the same tokenizer.")
    k: float = number_option(0.15, 0, 1000, "The budget for each token, in nats.")
    debt: int = count_option(5, 0, 1024, "The prompt tokens from which that debt is estimated.")

    def start(self, context: RequestContext) -> Adjust:
        options = context.request.options
        if options.top_k or options.top_p < 1 or options.min_p or options.search:
            raise HeadlongError(
                "Any further filter would break the budget of anchored. Leave out search, and set "
                "top_k to 0, top_p to 1 and min_p to 0."
            )
        return _Anchoring(self, context)

    def prefill(self, adjust: Adjust) -> Steps[None]:
        assert isinstance(adjust, _Anchoring)
        return adjust.measure_debt()


class _Anchoring:
    def __init__(self, options: Anchored, context: RequestContext) -> None:
        self._options, self._context = options, context
        self._safe = context.second(options.model, options.name)
        self._assistant = context.assistant(options.model, options.name)
        self._debt = 0.0
        self._spent = PathMemo[float]()

    def measure_debt(self) -> Steps[None]:
        context, request = self._context, self._context.request
        if not self._options.debt or len(prompt := request.prompt) < 2:
            return
        risky = yield from _logprobs(prompt, context.services.new_sequence())
        slots, runner = self._assistant.slots, self._assistant.mapped
        safe = yield from _logprobs(prompt, CachedSequence(runner, slots, PrefixCache(slots, 0)))
        # A special token prints as nothing.
        plain = [bool(request.vocabulary.decode([token])) for token in prompt[1:]]
        leads = np.sort(np.maximum(risky - safe, 0)[plain])[-self._options.debt :]
        self._debt = float(leads.mean()) if len(leads) else 0.0

    def __call__(self, logits: Floats, path: Path) -> Doubles:
        temperature, allowed = self._context.request.options.temperature, logits > -np.inf
        spent = self._spent.before(path) or 0.0
        allowance = max(0.0, (len(path) + 1) * self._options.k - self._debt - spent)
        safe = log_softmax(finite_logprobs(self._safe.logits(path))[allowed] / temperature)
        risky = log_softmax(logits[allowed].astype(np.float64) / temperature)
        mixture, divergence = _nearest(safe, risky, allowance)
        self._spent.note(path, spent + divergence)
        mixed = np.full(len(logits), -np.inf)
        mixed[allowed] = mixture * temperature
        return mixed


def _nearest(safe: Doubles, risky: Doubles, allowance: float) -> tuple[Doubles, float]:
    """Newton's method, with bisection where that leaves the bracket. It never overspends."""
    gap, best = risky - safe, (safe, 0.0)
    low, high, weight = 0.0, 1.0, 1.0
    for _ in range(_ROUNDS if allowance else 0):
        mixture = log_softmax(safe + weight * gap)
        shares = np.exp(mixture)
        divergence = float((shares * (mixture - safe)).sum())
        if divergence <= allowance:
            low, best = weight, (mixture, divergence)
            if weight == 1 or divergence >= (1 - _TOLERANCE) * allowance:
                break
        else:
            high = weight
        slope = weight * float((shares * (gap - (shares * gap).sum()) ** 2).sum())
        aim = (1 - _TOLERANCE / 2) * allowance
        weight -= (divergence - aim) / slope if slope else np.inf
        weight = weight if low < weight < high else (low + high) / 2
    return best


def _logprobs(prompt: Sequence[int], sequence: CachedSequence) -> Steps[Doubles]:
    """Of each token but the first."""
    logprobs = []
    with closing(sequence):
        for start in range(0, len(prompt) - 1, _PROMPT_ROWS):
            first, *rest = prompt[start : start + _PROMPT_ROWS]
            scores = yield sequence.rows([first], Draft.chain(rest, Origin.INPUT))
            sequence.accept(range(len(rest)))
            for row, token in enumerate(prompt[start + 1 : start + _PROMPT_ROWS + 1]):
                logprobs.append(float(scores.logits(row)[token]) - scores.log_sum_exp(row))
    return np.array(logprobs)
