"""Answers in OpenAI's shapes, whole or as the events of a stream."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from headlong.core.result import Chunk, Logprob, Result
from headlong.server.fields import Order
from headlong.text.tokenizer import Tokenizer

# JSON has no infinity. This is what OpenAI writes for it.
_IMPOSSIBLE = -9999.0


class Reply:
    def __init__(
        self, order: Order, model: str, tokenizer: Tokenizer, copies: int, ends: Sequence[int]
    ) -> None:
        """Each task stands for `copies` choices in a row."""
        self._order, self._tokenizer, self._copies = order, tokenizer, copies
        self._ends = ends
        prefix = "chatcmpl" if order.chat else "cmpl"
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        # For each task that has been heard from, where its next token starts in its text.
        self._offsets: dict[int, int] = {}

    def whole(self, results: Sequence[Result], usage: dict[str, Any]) -> dict[str, Any]:
        choices: list[dict[str, Any]] = []
        for number, result in enumerate(results):
            message = {"role": "assistant", "content": result.text, "refusal": None}
            said: dict[str, Any] = (
                {"message": message} if self._order.chat else {"text": result.text}
            )
            choices += self._choices(number, said, result.logprobs, result.finish_reason)
        kind = "chat.completion" if self._order.chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": usage}

    def events(self, number: int, chunks: Sequence[Chunk]) -> Iterator[dict[str, Any]]:
        def event(
            delta: dict[str, str], logprobs: list[Logprob] | None = None, reason: str | None = None
        ) -> Iterator[dict[str, Any]]:
            said: dict[str, Any] = (
                {"delta": delta} if self._order.chat else {"text": delta.get("content", "")}
            )
            return (self._event([one]) for one in self._choices(number, said, logprobs, reason))

        if number not in self._offsets and self._order.chat:
            yield from event({"role": "assistant", "content": ""})
        for group in [[chunk] for chunk in chunks] if self._order.include_drafts else [chunks]:
            text = "".join(chunk.text for chunk in group)
            logprobs = [entry for chunk in group for entry in chunk.logprobs or ()]
            drafts = {"from_draft": group[0].from_draft, "tokens": len(group[0].token_ids)}
            if text or logprobs or self._order.include_drafts:
                extra = {"headlong": drafts} if self._order.include_drafts else {}
                yield from (one | extra for one in event({"content": text}, logprobs or None))
        if result := chunks[-1].result:
            yield from event({}, reason=result.finish_reason)

    def usage_event(self, usage: dict[str, Any]) -> dict[str, Any]:
        return self._event([]) | {"usage": usage}

    def usage(self, results: Sequence[Result], longest_answer: int) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = results[:: self._order.n // self._copies]
        read = sum(result.stats.prompt_tokens for result in firsts)
        written = self._copies * sum(len(result.token_ids) for result in results)
        prediction = str(self._order.options.get("prediction", "")).replace("\r\n", "\n")
        predicted = self._tokenizer.encode_answer(prediction) if prediction else []
        reach = predicted[: 2 * longest_answer]
        right = self._copies * sum(_shared_tokens(reach, result.token_ids) for result in results)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {
                "cached_tokens": sum(result.stats.reused_tokens for result in firsts)
            },
            "completion_tokens_details": {
                "accepted_prediction_tokens": right,
                "rejected_prediction_tokens": self._copies * len(results) * len(predicted) - right,
            },
        }

    def _event(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self._order.chat else "text_completion"
        usage = {"usage": None} if self._order.include_usage else {}
        return {**self._head, "object": kind, "choices": choices, **usage}

    def _choices(
        self, number: int, said: dict[str, Any], logprobs: list[Logprob] | None, reason: str | None
    ) -> list[dict[str, Any]]:
        start = self._offsets.setdefault(number, 0)
        shaped: dict[str, Any] | None = None
        logprobs = logprobs and [entry for entry in logprobs if entry.token_id not in self._ends]
        if logprobs is not None and self._order.chat:
            content = [
                self._token(entry) | {"top_logprobs": [self._token(top) for top in entry.top]}
                for entry in logprobs
            ]
            shaped = {"content": content, "refusal": None}
        elif logprobs is not None:
            tokens = [self._token(entry) for entry in logprobs]
            if tokens and not start and not said["text"].startswith(" "):
                # Some vocabularies write a space before the first word, which the text lacks.
                tokens[0]["token"] = tokens[0]["token"].removeprefix(" ")
            offsets = list(accumulate((len(token["token"]) for token in tokens), initial=start))
            self._offsets[number] = offsets.pop()
            shaped = {
                "tokens": [token["token"] for token in tokens],
                "token_logprobs": [token["logprob"] for token in tokens],
                "top_logprobs": [self._by_text([*entry.top, entry]) for entry in logprobs],
                "text_offset": offsets,
            }
        return [
            {"index": index, **said, "logprobs": shaped, "finish_reason": reason}
            for index in range(number * self._copies, (number + 1) * self._copies)
        ]

    def _token(self, entry: Logprob) -> dict[str, Any]:
        content = self._tokenizer.token_bytes(entry.token_id)
        text, logprob = content.decode(errors="replace"), max(entry.logprob, _IMPOSSIBLE)
        return {"token": text, "logprob": logprob, "bytes": list(content)}

    def _by_text(self, entries: list[Logprob]) -> dict[str, float]:
        best: dict[str, float] = {}
        for token in map(self._token, entries):
            best.setdefault(token["token"], token["logprob"])
        return best


def _shared_tokens(prediction: Sequence[int], answer: Sequence[int]) -> int:
    """The tokens of the prediction that appear in the answer, whether or not they were drafted.

    One that matches without either of its neighbours is chance, unless it starts both texts.
    """
    left, shared = Counter(pairwise([None, *answer])), set()
    for at, pair in enumerate(pairwise([None, *prediction])):
        if left[pair] > 0:
            left[pair] -= 1
            shared |= {max(0, at - 1), at}
    return min(len(shared), len(answer))
