"""From one row's scores to the next token."""

import secrets
from collections.abc import Sequence

import numpy as np

from headlong.core.errors import HeadlongError
from headlong.core.request import Request
from headlong.core.result import Logprob
from headlong.core.rows import Scores
from headlong.parts.processors import processors_for
from headlong.parts.sampling import Sampler


class Chooser:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._processors = processors_for(request)
        self._sampler = None
        if (options := request.options).temperature > 0:
            seed = secrets.randbits(64) if options.seed is None else options.seed
            self._sampler = Sampler(
                options.temperature, options.top_k, options.top_p, options.min_p, seed
            )

    def choose(self, scores: Scores, row: int, answer: Sequence[int]) -> int:
        processors = [p for p in self._processors if len(answer) in p.during]
        if not processors and self._sampler is None:
            return scores.best(row)
        logits = scores.logits(row)
        if processors:
            history = np.array([*self._request.prompt, *answer])
            for processor in processors:
                processor.apply(logits, history)
        best = int(logits.argmax())
        if logits[best] == -np.inf:
            raise HeadlongError(
                f"The options ban every token after {len(answer)} tokens of the answer. Loosen "
                "suppress_tokens, bad_words_ids, no_repeat_ngram_size or min_new_tokens."
            )
        return best if self._sampler is None else self._sampler.sample(logits, len(answer))

    def logprob(self, scores: Scores, row: int, token: int, alternatives: int) -> Logprob:
        total = scores.log_sum_exp(row)

        def entry(token: int, logit: float, top: tuple[Logprob, ...] = ()) -> Logprob:
            text = self._request.vocabulary.decode([token], special=True)
            return Logprob(token_id=token, token=text, logprob=logit - total, top=top)

        top = tuple(entry(*best) for best in scores.top(row, alternatives))
        return entry(token, float(scores.logits(row)[token]), top)
