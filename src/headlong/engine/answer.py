"""An answer as it grows. Every limit is applied token by token, however many a pass brings."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from headlong.chat.parser import MessageParser
from headlong.core.batch import Floats, RowSampling, Scores
from headlong.core.draft import Distribution, Draft, Origin
from headlong.core.request import Request
from headlong.core.result import Chunk, FinishReason, Hypothesis, Logprob, Result, Stats
from headlong.core.trace import Phase, Trace
from headlong.sampling.distributions import Rng, RngStream, distribution_of
from headlong.sampling.selector import LogitsGuidance, TokenSelector


class TextSink(Protocol):
    """Turns tokens into text, and watches for stop strings."""

    @property
    def stopped(self) -> bool: ...

    @property
    def stop_string(self) -> str | None: ...

    def push(self, token: int) -> str: ...

    def finish(self) -> str: ...


class Answer:
    def __init__(
        self, request: Request, text_stream: TextSink, guidance: LogitsGuidance | None = None
    ) -> None:
        self.trace = Trace()
        self.tokens: list[int] = []
        self.stats = Stats(prompt_tokens=len(request.input))
        self.result: Result | None = None
        self.sequences: list[Hypothesis] | None = None
        # Appended to by whichever thread runs the passes, and emptied by the reader of a stream.
        self.chunks: deque[Chunk] | None = None
        # Gives a whole answer's `parsed`.
        self.parse: Callable[[str], object] = lambda text: None
        self._request = request
        self._selector = TokenSelector(request, guidance)
        self._text_stream = text_stream
        self._parser = text_stream if isinstance(text_stream, MessageParser) else None
        self._finish_reason: FinishReason | None = None
        self._texts: list[str] = []
        self._logprobs: list[Logprob] = []
        self._streamed = 0
        self._from_draft = False
        self._clock_started = time.perf_counter()

    @property
    def finished(self) -> bool:
        return self._finish_reason is not None

    @property
    def stop_string(self) -> str | None:
        return self._text_stream.stop_string

    def start_clock(self) -> None:
        self.trace.start_clock()
        self._clock_started = time.perf_counter()

    def choose(self, scores: Scores, row: int) -> int:
        return self._selector.choose(scores, row, self.tokens)

    def sampling(self, draft: Draft) -> dict[int, RowSampling]:
        return self._selector.sampling(self.tokens, draft)

    def logits(self, scores: Scores, row: int) -> Floats:
        logits = self._selector.processed(scores, row, self.tokens)
        if (sampler := self._selector.sampler) is None or logits.max() == -np.inf:
            return logits
        kept, _ = sampler.candidates(logits)
        filtered = np.full_like(logits, -np.inf)
        filtered[kept] = logits[kept]
        return filtered

    def distribution(
        self, scores: Scores, row: int, ahead: Sequence[int] = ()
    ) -> Distribution | None:
        return distribution_of(self._selector, scores, row, [*self.tokens, *ahead])

    def rng(self) -> Rng:
        return Rng(self._request.seed, RngStream.VERIFIER, len(self.tokens))

    def append(self, token: int, scores: Scores, row: int, *, from_draft: bool) -> None:
        if from_draft != self._from_draft:
            self._stream()
            self._from_draft = from_draft
        wanted = self._request.options.logprobs
        self.add(
            token, None if wanted is None else self._selector.logprob(scores, row, token, wanted)
        )

    def add(self, token: int, logprob: Logprob | None = None) -> None:
        if logprob:
            self._logprobs.append(logprob)
        self.tokens.append(token)
        ended = token in self._request.options.eos_token_id
        stream, parser = self._text_stream, self._parser
        text = "" if ended else stream.push(token)
        if ended or stream.stopped or len(self.tokens) >= self._request.max_new_tokens:
            text += parser.finish(cut_off=not ended) if parser else stream.finish()
            whole = ended or stream.stopped or self._request.ends_at_limit
            called = parser and parser.message.calls
            self._finish_reason = "length" if not whole else "tool_calls" if called else "stop"
        self._texts.append(text)

    def end_empty(self) -> None:
        """For a request that only scores or caches its prompt."""
        self._finish_reason = "length"
        self._publish()

    def hypothesis(self, score: float) -> Hypothesis:
        assert self._finish_reason is not None
        return Hypothesis(
            text="".join(self._texts),
            token_ids=self.tokens.copy(),
            finish_reason=self._finish_reason,
            logprobs=self._logprobs_from(0),
            score=float(score),
        )

    def end_pass(self, draft: Draft, accepted: Sequence[int]) -> None:
        self.trace.end_pass(draft, accepted, len(self.tokens))
        stats = self.stats
        stats.passes += 1
        stats.drafted += len(draft)
        stats.accepted += len(accepted)
        if predicted := draft.origins.count(Origin.PREDICTION):
            right = sum(draft.origins[node] is Origin.PREDICTION for node in accepted)
            stats.accepted_prediction_tokens += right
            stats.rejected_prediction_tokens += predicted - right
        self._publish()

    def extend_pass(self) -> None:
        """The time and the tokens since the last pass still belong to it."""
        self.trace.lap(Phase.VERIFICATION)
        self.trace.extend_pass(len(self.tokens))
        self._publish()

    def _publish(self) -> None:
        """Streams the new tokens, and the result once there is one."""
        if self._finish_reason is not None:
            self.stats.seconds += time.perf_counter() - self._clock_started
            text, message = "".join(self._texts), self._parser and self._parser.message
            self.result = Result(
                text=text,
                token_ids=self.tokens,
                finish_reason=self._finish_reason,
                logprobs=self._logprobs_from(0),
                stats=self.stats,
                sequences=self.sequences,
                reasoning="".join(message.thoughts) or None if message else None,
                tool_calls=message.calls if message else [],
                parsed=self.parse(text) if self._finish_reason == "stop" else None,
            )
        self._stream()

    def _logprobs_from(self, first: int) -> list[Logprob] | None:
        return None if self._request.options.logprobs is None else self._logprobs[first:]

    def _stream(self) -> None:
        first, self._streamed = self._streamed, len(self.tokens)
        if self.chunks is not None and (first < len(self.tokens) or (self.result and not first)):
            reasoning, calls = self._parser.take() if self._parser else ("", [])
            chunk = Chunk(
                text="".join(self._texts[first:]),
                token_ids=self.tokens[first:],
                from_draft=self._from_draft,
                logprobs=self._logprobs_from(first),
                reasoning=reasoning,
                tool_calls=calls,
                result=self.result,
            )
            self.chunks.append(chunk)
