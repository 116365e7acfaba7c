"""OpenAI's chat completions and text completions."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar

from headlong.api.runner import Task
from headlong.chat.syntaxes.json_calls import as_json
from headlong.core.result import Chunk, Logprob, Result
from headlong.server.fields import CompletionRequest, parse_request
from headlong.server.offsets import Offsets, TokenOffset, token_text
from headlong.server.replies import Event, Reply
from headlong.server.service import Service, ServingPlan
from headlong.server.workers import check_cancelled
from headlong.tokenizer.base import Tokenizer

# JSON has no infinity. This is what OpenAI writes for it.
_IMPOSSIBLE = -9999.0
_PIECE_CHARACTERS = 2**13
_WORD_GAP = re.compile(r"(?<=\S) (?=\S)")


class _ChoicesReply(Reply):
    last_line = b"data: [DONE]\n\n"
    # The `object` of the whole reply, and of an event.
    kinds: ClassVar[tuple[str, str]]

    def __init__(self, service: Service, plan: ServingPlan) -> None:
        super().__init__(service, plan)
        # Each task fills so many consecutive choices, since greedy ones are computed once.
        self._copies = plan.request.n // plan.tasks
        self._head = {"id": self.id, "created": self.created, "model": service.settings.name}

    @abstractmethod
    def _whole_choice(self, number: int, result: Result) -> Event: ...

    @abstractmethod
    def _next_choice(self, number: int, chunk: Chunk, last: bool) -> Event: ...

    def whole(self, results: Sequence[Result]) -> Event:
        choices: list[Event] = []
        for number, result in enumerate(results):
            choices += self._choices(number, self._whole_choice(number, result), result)
        usage = self.usage(results)
        return {
            **self._head,
            "object": self.kinds[0],
            "choices": choices,
            "usage": usage,
            **self.warn(),
        }

    def events(self, number: int, chunk: Chunk) -> Iterator[Event]:
        drafts = {"headlong": {"from_draft": chunk.from_draft, "tokens": len(chunk.token_ids)}}
        extra = drafts if self.request.include_drafts else {}
        if chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs or extra:
            choices = self._choices(number, self._next_choice(number, chunk, last=False))
            yield from (self._event([one]) | extra for one in choices)
        if chunk.result:
            nothing = Chunk(text="", token_ids=[], from_draft=False, logprobs=None)
            choices = self._choices(number, self._next_choice(number, nothing, True), chunk.result)
            yield from (self._event([one]) for one in choices)

    def last_events(self, results: Sequence[Result]) -> Iterator[Event]:
        if self.request.include_usage:
            yield self._event([]) | {"usage": self.usage(results)}

    def usage(self, results: Sequence[Result]) -> Event:
        """A prompt counts once, however many choices it has."""
        firsts = results[:: self.request.n // self._copies]
        prompt = sum(result.stats.prompt_tokens for result in firsts)
        completion = self._copies * sum(len(result.token_ids) for result in results)
        prediction = str(self.request.options.get("prediction", "")).replace("\r\n", "\n")
        predicted = _encoded(self.tokenizer, prediction)
        usable = predicted[: 2 * self.service.settings.token_limit]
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
                "reasoning_tokens": self._copies * sum(map(self.reasoning_tokens, results)),
            },
        }

    def _event(self, choices: list[Event]) -> Event:
        usage = {"usage": None} if self.request.include_usage else {}
        return {**self._head, "object": self.kinds[1], "choices": choices, **usage, **self.warn()}

    def _choices(self, number: int, body: Event, result: Result | None = None) -> list[Event]:
        check_cancelled()
        return [
            {"index": index, **body, "finish_reason": result and result.finish_reason}
            for index in range(number * self._copies, (number + 1) * self._copies)
        ]

    def _printed(self, number: int, logprobs: Sequence[Logprob] | None) -> list[Logprob]:
        """Evaluators that ask for an echo count on an entry for every token."""
        ends = () if self.request.echo else self.tasks[number].options.eos_token_id
        return [entry for entry in logprobs or () if entry.token_id not in ends]


class ChatReply(_ChoicesReply):
    id_prefix, kinds = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, service: Service, plan: ServingPlan) -> None:
        super().__init__(service, plan)
        # The tasks whose first event has been sent, and their calls whose names have.
        self._begun: set[int | tuple[int, int]] = set()

    @staticmethod
    def parse(fields: Mapping[str, Any], service: Service) -> CompletionRequest:
        has_template = service.tokenizer.chat_template is not None
        if fields.get("reasoning_effort") == "none" and service.can_end_reasoning:
            # Some templates have no switch. Where one has closed the reasoning, this does nothing.
            fields = {**fields, "reasoning_budget": 0}
        return parse_request(fields, True, has_template, service.settings)

    def events(self, number: int, chunk: Chunk) -> Iterator[Event]:
        if number not in self._begun:
            self._begun.add(number)
            first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
            yield from (self._event([one]) for one in self._choices(number, first))
        yield from super().events(number, chunk)

    def _whole_choice(self, number: int, result: Result) -> Event:
        message: Event = result.message | {"refusal": None}
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = as_json(call["function"]["arguments"])
            message["content"] = result.text or None
        return {"message": message, "logprobs": self._logprobs(number, result.logprobs)}

    def _next_choice(self, number: int, chunk: Chunk, last: bool) -> Event:
        delta: Event = {} if last else {"content": chunk.text}
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        for call in chunk.tool_calls:
            entry: Event = {"index": call.index, "function": {"arguments": call.arguments}}
            if (number, call.index) not in self._begun:
                self._begun.add((number, call.index))
                entry |= {"id": call.id, "type": "function"}
                entry["function"]["name"] = call.name
            delta.setdefault("tool_calls", []).append(entry)
        return {"delta": delta, "logprobs": self._logprobs(number, chunk.logprobs or None)}

    def _logprobs(self, number: int, logprobs: Sequence[Logprob] | None) -> Event | None:
        content = [
            self._token(entry) | {"top_logprobs": [self._token(top) for top in entry.top]}
            for entry in self._printed(number, logprobs)
        ]
        return None if logprobs is None else {"content": content, "refusal": None}

    def _token(self, entry: Logprob) -> Event:
        content = self.tokenizer.token_bytes(entry.token_id)
        text = content.decode(errors="replace")
        return {"token": text, "logprob": _finite(entry), "bytes": list(content)}


class TextReply(_ChoicesReply):
    id_prefix, kinds = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, service: Service, plan: ServingPlan) -> None:
        super().__init__(service, plan)
        self._offsets: dict[int, Offsets] = {}
        # The prompts that are yet to be echoed: the text, the first token, and the others' scores.
        self._echoes: dict[int, tuple[str, int, list[Logprob] | None]] = {}

    @staticmethod
    def parse(fields: Mapping[str, Any], service: Service) -> CompletionRequest:
        return parse_request(fields, False, False, service.settings)

    def expect(self, first: int, tasks: Sequence[Task]) -> None:
        super().expect(first, tasks)
        given = self.request.prompts[first // len(tasks)]
        for number, task in enumerate(tasks, first):
            request = task.request
            if self.request.echo:
                whole = isinstance(given, str) and not request.options.truncate
                text = str(given) if whole else self.tokenizer.decode(request.input)
                self._echoes[number] = text, request.input[0], task.scored
            if request.options.logprobs is not None:
                apart = request.continues_prompt and not self.request.echo
                self._offsets[number] = Offsets(self.tokenizer, request.prompt if apart else ())

    def _whole_choice(self, number: int, result: Result) -> Event:
        return self._choice(number, result.text, result.logprobs, last=True)

    def _next_choice(self, number: int, chunk: Chunk, last: bool) -> Event:
        return self._choice(number, chunk.text, chunk.logprobs or None, last)

    def _choice(self, number: int, text: str, logprobs: list[Logprob] | None, last: bool) -> Event:
        entries, unscored = self._printed(number, logprobs), None
        if echo := self._echoes.pop(number, None):
            # Nothing comes before the first token, so it has no probability.
            unscored = Logprob(token_id=echo[1], token="", logprob=0.0)
            text, entries = echo[0] + text, [unscored, *(echo[2] or ()), *entries]
        offsets = self._offsets.get(number)
        placed = offsets.place(text, entries, last) if offsets else []
        shaped = {
            "tokens": [one.token for one in placed],
            "token_logprobs": [
                None if one.entry is unscored else _finite(one.entry) for one in placed
            ],
            "top_logprobs": [
                None if one.entry is unscored else self._by_text(one) for one in placed
            ],
            "text_offset": [one.offset for one in placed],
        }
        return {"text": text, "logprobs": shaped if placed or logprobs is not None else None}

    def _by_text(self, placed: TokenOffset) -> dict[str, float]:
        best: dict[str, float] = {}
        for entry in (*placed.entry.top, placed.entry):
            own = entry.token_id == placed.entry.token_id
            text = placed.token if own else token_text(self.tokenizer, entry.token_id)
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
