"""Answers in OpenAI's shapes, whole or as the events of a stream."""

import re
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from headlong.api.runner import Task
from headlong.core.errors import brief
from headlong.core.result import Chunk, Logprob, Result
from headlong.server.fields import CompletionRequest
from headlong.server.offsets import Offsets, TokenOffset, token_text
from headlong.server.workers import check_cancelled
from headlong.tokenizer.base import Tokenizer

# JSON has no infinity. This is what OpenAI writes for it.
_IMPOSSIBLE = -9999.0
_PIECE_CHARACTERS = 2**13
_WORD_GAP = re.compile(r"(?<=\S) (?=\S)")


class Reply:
    def __init__(
        self,
        request: CompletionRequest,
        model: str,
        tokenizer: Tokenizer,
        copies: int,
        ends: Sequence[int],
    ) -> None:
        """Each task fills `copies` consecutive choices, since greedy ones are computed once."""
        self._request, self._tokenizer, self._copies = request, tokenizer, copies
        self._ends = ends
        prefix = "chatcmpl" if request.chat else "cmpl"
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._offsets: dict[int, Offsets] = {}
        # The tasks whose first event has been sent.
        self._begun: set[int] = set()
        self._unsent_warnings: list[str] = []

    def expect(self, first: int, tasks: Sequence[Task]) -> None:
        """Takes note of one prompt's tasks, whose numbers start at `first`."""
        request = tasks[0].request
        if request.dropped:
            which = (
                f"prompt {first // len(tasks)}" if len(self._request.prompts) > 1 else "the prompt"
            )
            self._unsent_warnings.append(
                f"This model's tokenizer cannot represent {brief(request.dropped)} in {which}. "
                "The model did not see those characters."
            )
        if request.options.logprobs is not None and not self._request.chat:
            context = request.prompt if request.continues_prompt else ()
            for number in range(first, first + len(tasks)):
                self._offsets[number] = Offsets(self._tokenizer, context)

    def whole(self, results: Sequence[Result], usage: dict[str, Any]) -> dict[str, Any]:
        choices: list[dict[str, Any]] = []
        for number, result in enumerate(results):
            message = {"role": "assistant", "content": result.text, "refusal": None}
            payload = {"message": message} if self._request.chat else {"text": result.text}
            choices += self._choices(number, payload, result.logprobs, result.finish_reason)
        kind = "chat.completion" if self._request.chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": usage, **self._warn()}

    def events(self, number: int, chunks: Sequence[Chunk]) -> Iterator[dict[str, Any]]:
        def event(
            delta: dict[str, str], logprobs: list[Logprob] | None = None, reason: str | None = None
        ) -> Iterator[dict[str, Any]]:
            payload = {"delta": delta} if self._request.chat else {"text": delta.get("content", "")}
            return (self._event([one]) for one in self._choices(number, payload, logprobs, reason))

        if number not in self._begun and self._request.chat:
            self._begun.add(number)
            yield from event({"role": "assistant", "content": ""})
        for group in [[chunk] for chunk in chunks] if self._request.include_drafts else [chunks]:
            text = "".join(chunk.text for chunk in group)
            logprobs = [entry for chunk in group for entry in chunk.logprobs or ()]
            drafts = {"from_draft": group[0].from_draft, "tokens": len(group[0].token_ids)}
            if text or logprobs or self._request.include_drafts:
                extra = {"headlong": drafts} if self._request.include_drafts else {}
                yield from (one | extra for one in event({"content": text}, logprobs or None))
        if result := chunks[-1].result:
            yield from event({}, reason=result.finish_reason)

    def usage_event(self, usage: dict[str, Any]) -> dict[str, Any]:
        return self._event([]) | {"usage": usage}

    def usage(self, results: Sequence[Result], longest_answer: int) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = results[:: self._request.n // self._copies]
        prompt = sum(result.stats.prompt_tokens for result in firsts)
        completion = self._copies * sum(len(result.token_ids) for result in results)
        prediction = str(self._request.options.get("prediction", "")).replace("\r\n", "\n")
        predicted = _encoded(self._tokenizer, prediction)
        usable = predicted[: 2 * longest_answer]
        shared = self._copies * sum(_shared_tokens(usable, result.token_ids) for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(result.stats.reused_tokens for result in firsts)
            },
            "completion_tokens_details": {
                "accepted_prediction_tokens": shared,
                "rejected_prediction_tokens": self._copies * len(results) * len(predicted) - shared,
            },
        }

    def _event(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self._request.chat else "text_completion"
        usage = {"usage": None} if self._request.include_usage else {}
        return {**self._head, "object": kind, "choices": choices, **usage, **self._warn()}

    def _warn(self) -> dict[str, list[str]]:
        warnings, self._unsent_warnings = self._unsent_warnings, []
        return {"warnings": warnings} if warnings else {}

    def _choices(
        self,
        number: int,
        body: Mapping[str, Any],
        logprobs: list[Logprob] | None,
        reason: str | None,
    ) -> list[dict[str, Any]]:
        check_cancelled()
        shaped: dict[str, Any] | None = None
        entries = [entry for entry in logprobs or () if entry.token_id not in self._ends]
        if logprobs is not None and self._request.chat:
            content = [
                self._token(entry) | {"top_logprobs": [self._token(top) for top in entry.top]}
                for entry in entries
            ]
            shaped = {"content": content, "refusal": None}
        elif offsets := self._offsets.get(number):
            placed = offsets.place(body["text"], entries, last=reason is not None)
            if placed or logprobs is not None:
                shaped = {
                    "tokens": [one.token for one in placed],
                    "token_logprobs": [_finite(one.entry) for one in placed],
                    "top_logprobs": [self._by_text(one) for one in placed],
                    "text_offset": [one.offset for one in placed],
                }
        return [
            {"index": index, **body, "logprobs": shaped, "finish_reason": reason}
            for index in range(number * self._copies, (number + 1) * self._copies)
        ]

    def _token(self, entry: Logprob) -> dict[str, Any]:
        content = self._tokenizer.token_bytes(entry.token_id)
        text = content.decode(errors="replace")
        return {"token": text, "logprob": _finite(entry), "bytes": list(content)}

    def _by_text(self, placed: TokenOffset) -> dict[str, float]:
        best: dict[str, float] = {}
        for entry in (*placed.entry.top, placed.entry):
            own = entry.token_id == placed.entry.token_id
            text = placed.token if own else token_text(self._tokenizer, entry.token_id)
            best.setdefault(text, _finite(entry))
        return best


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, _IMPOSSIBLE)


def _encoded(tokenizer: Tokenizer, text: str) -> list[int]:
    """In pieces that end with a word, to bound the memory and to allow cancellation."""
    tokens, start = list[int](), 0
    while start < len(text):
        check_cancelled()
        gap = _WORD_GAP.search(text, start + _PIECE_CHARACTERS, start + 2 * _PIECE_CHARACTERS)
        end = gap.start() if gap else start + 2 * _PIECE_CHARACTERS
        tokens += tokenizer.encode_answer(text[start:end])
        # Such a vocabulary puts that space back.
        start = end + bool(gap and tokenizer.starts_with_space)
    return tokens


def _shared_tokens(prediction: Sequence[int], answer: Sequence[int]) -> int:
    """The tokens of the prediction that appear in the answer, whether or not they were drafted.

    One that matches without either of its neighbours is chance, unless it starts both texts.
    """
    check_cancelled()
    left, shared = Counter(pairwise([None, *answer])), set()
    for at, pair in enumerate(pairwise([None, *prediction])):
        if left[pair] > 0:
            left[pair] -= 1
            shared |= {max(0, at - 1), at}
    return min(len(shared), len(answer))
