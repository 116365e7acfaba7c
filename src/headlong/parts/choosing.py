"""From one row's scores to the next token."""

from collections.abc import Sequence

import numpy as np

from headlong.core.errors import HeadlongError
from headlong.core.request import Request
from headlong.core.result import Logprob
from headlong.core.rows import Floats, Scores
from headlong.parts.processors import processors_for
from headlong.parts.sampling import Sampler, gumbel_noise, likeliest

# A guess at a sampled token looks no further down. The rest seldom hold a twentieth of the mass.
_SAMPLED_CANDIDATES = 48


class Chooser:
    """Keeps no state: `answer` is always the tokens before the one that is asked about."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._processors = processors_for(request)
        self._constraint = request.constraint and request.constraint.fresh()
        self.end_tokens = request.options.eos_token_id
        self.sampler = None
        if (options := request.options).temperature > 0:
            self.sampler = Sampler(
                options.temperature, options.top_k, options.top_p, options.min_p, request.seed
            )

    def choose(self, scores: Scores, row: int, answer: Sequence[int]) -> int:
        if self.sampler is None and not self._processes(answer):
            return scores.best(row)
        logits = self.processed(scores, row, answer)
        best = int(logits.argmax())
        if logits[best] == -np.inf and self._constraint:
            cause = (
                self._constraint.failure or "the options or the vocabulary leave no token for it"
            )
            raise HeadlongError(
                f"The constraint cannot be met after {len(answer)} tokens: {cause}."
            )
        if logits[best] == -np.inf:
            raise HeadlongError(
                f"The options ban every token after {len(answer)} tokens of the answer. Loosen "
                "suppress_tokens, bad_words_ids, no_repeat_ngram_size or min_new_tokens."
            )
        return best if self.sampler is None else self.sampler.sample(logits, len(answer))

    def processed(self, scores: Scores, row: int, answer: Sequence[int]) -> Floats:
        """The logits after penalties and bans."""
        logits = scores.logits(row)
        if self._processes(answer):
            history = np.array([*self._request.prompt, *answer])
            for processor in self._processors:
                if len(answer) in processor.during:
                    processor.apply(logits, history)
        if self._constraint:
            logits[~self._constraint.allowed(answer)] = -np.inf
        return logits

    def favourites(
        self, scores: Scores, row: int, answer: Sequence[int], count: int
    ) -> list[tuple[int, float]]:
        """A drafting model's guesses at what `choose` will give the target, best first.

        A sampled guess uses the target's own noise. Each comes with its score, on the scale of the
        logits. There may be none.
        """
        sampler = self.sampler
        wanted = count if sampler is None else max(count, _SAMPLED_CANDIDATES)
        if self._processes(answer):
            logits = self.processed(scores, row, answer)
            top = [(int(token), float(logits[token])) for token in likeliest(logits, wanted)]
            top = [(token, logit) for token, logit in top if logit > -np.inf]
        else:
            top = scores.top(row, wanted)
        if sampler is None or not top:
            return top
        places, scaled = sampler.candidates(np.array([logit for _, logit in top], np.float32))
        tokens = np.array([token for token, _ in top])[places]
        noisy = (scaled + gumbel_noise(sampler.seed, len(answer), tokens)) * sampler.temperature
        return [(int(tokens[at]), float(noisy[at])) for at in likeliest(noisy, count)]

    def logprob(self, scores: Scores, row: int, token: int, alternatives: int) -> Logprob:
        total = scores.log_sum_exp(row)

        def entry(token: int, logit: float, top: tuple[Logprob, ...] = ()) -> Logprob:
            text = self._request.vocabulary.decode([token], special=True)
            return Logprob(token_id=token, token=text, logprob=logit - total, top=top)

        top = tuple(entry(*best) for best in scores.top(row, alternatives))
        return entry(token, float(scores.logits(row)[token]), top)

    def _processes(self, answer: Sequence[int]) -> bool:
        acting = (len(answer) in processor.during for processor in self._processors)
        return self._constraint is not None or any(acting)
