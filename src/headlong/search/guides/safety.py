"""Defences against jailbreaks: they mix in safer logits where the model seems conflicted."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headlong.core.batch import Floats, Tokens
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option, model_option, number_option
from headlong.kvcache.token_tree import Path
from headlong.sampling.sampler import Doubles, Sampler, softmax
from headlong.search.context import RequestContext
from headlong.search.guides.base import Adjust, GuideMethod
from headlong.search.guides.logits import PathMemo, best_allowed, only

# While the mode stays the same, the threshold falls by this much at each check.
_EASING = 0.1


@dataclass(frozen=True)
class SelfChecking(GuideMethod):
    name = "aed"
    summary = (
        "Alignment-enhanced decoding: mixes in the logits that the answer gets without the prompt, "
        "the more so the more top-p candidates the prompt adds. The default bias is ours: set it "
        "to the most candidates that harmless prompts leave."
    )
    paper = (
        "Liu et al. (2024), Alignment-Enhanced Decoding: Defending Jailbreaks via Token-Level "
        "Adaptive Refining of Probability Distributions"
    )

    bias: float = number_option(
        20.0, -1e6, 1e6, "The extra candidates at which the mixture is even."
    )
    p: float = number_option(0.9, 1e-6, 1, "The top-p that defines the candidates.")
    tokens: int = count_option(30, 1, 2**20, "For how many of the first tokens it acts.")

    def start(self, context: RequestContext) -> Adjust:
        if context.target.backend.encoder:
            raise HeadlongError("aed needs a decoder-only model: an encoder must have an input.")
        unprompted, nucleus = context.own(self.name, ""), Sampler(1.0, 0, self.p, 0.0, 0)

        def adjust(logits: Floats, path: Path) -> Floats:
            if len(path) >= self.tokens:
                return logits
            alone, allowed = unprompted.logits(path), logits > -np.inf
            with_prompt, without = (len(nucleus.candidates(one)[0]) for one in (logits, alone))
            weight = (1 + math.tanh((with_prompt - without - self.bias) / 2)) / 2
            logits[allowed] = (1 - weight) * logits[allowed] + weight * alone[allowed]
            return logits

        return adjust


class _Mode(NamedTuple):
    wary: bool
    threshold: float
    # Since the last check: how many tokens were the small model's first choice.
    matches: int
    top_token: int = -1


@dataclass(frozen=True)
class SafeSecond(GuideMethod):
    name = "safety-aware"
    summary = (
        "Mixes in a small model that was tuned for safety. While the answer often agrees with it, "
        "tokens come from those that both rank highly; otherwise from those that either does, and "
        "the small model counts for more. With the draft scd, it also drafts."
    )
    paper = "Wang et al. (2025), Speculative Safety-Aware Decoding"

    model: str = model_option("The small model, with the same tokenizer.")
    calm: float = number_option(0.3, 0, 1, "Its weight while they agree.")
    wary: float = number_option(0.8, 0, 1, "Its weight while they do not.")
    threshold: float = number_option(0.6, 0, 1, "The share of tokens that counts as agreement.")
    every: int = count_option(7, 1, 1024, "The tokens between two checks.")
    k: int = count_option(10, 1, 1024, "The tokens to choose among.")

    def start(self, context: RequestContext) -> Adjust:
        aux_scorer, modes = context.second(self.model, self.name), PathMemo[_Mode]()

        def adjust(logits: Floats, path: Path) -> Floats:
            mode, safe = self._next_mode(modes.before(path), path), aux_scorer.logits(path)
            modes.note(path, mode._replace(top_token=int(safe.argmax())))
            big, small = softmax(logits), softmax(safe)
            safe[logits == -np.inf] = -np.inf
            if mode.wary:
                tops = [best_allowed(one, self.k) for one in (logits, safe)]
                tokens = np.union1d(*tops)
            else:
                tokens = self._common(logits, safe)
            weight = self.wary if mode.wary else self.calm
            mixed: Doubles = big[tokens] + weight * (small[tokens] - big[tokens])
            return only(tokens, np.log(np.maximum(mixed, 1e-300)), len(logits))

        return adjust

    def _next_mode(self, before: _Mode | None, path: Path) -> _Mode:
        if before is None:
            return _Mode(False, self.threshold, 0)
        matches = before.matches + (path[-1] == before.top_token)
        if len(path) % self.every:
            return before._replace(matches=matches)
        wary = matches / self.every < before.threshold
        eased = max(0.0, round(before.threshold - _EASING, 9))
        return _Mode(wary, eased if wary == before.wary else self.threshold, 0)

    def _common(self, logits: Floats, safe: Floats) -> Tokens:
        """The first k tokens that both rankings share, if the target's best is among them."""
        best, depth = int(logits.argmax()), 4 * self.k
        while True:
            ours, others = best_allowed(logits, depth), best_allowed(safe, depth)
            tokens, *ranks = np.intersect1d(ours, others, return_indices=True)
            if len(tokens) >= self.k or len(ours) < depth:
                break
            depth *= 4
        worst = np.maximum(*ranks)
        common = tokens[worst <= np.sort(worst)[: self.k].max(initial=0)]
        return common if best in common else np.array([best])
