"""What a protocol has to supply: a request from its fields, and a reply from the answers."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

from headlong.api.runner import Task
from headlong.chat.parser import merged
from headlong.core.errors import brief
from headlong.core.options import Options
from headlong.core.result import Chunk, Result, Stats
from headlong.server.bodies import encode
from headlong.server.errors import ApiError
from headlong.server.fields import CompletionRequest
from headlong.server.service import Service, ServingPlan

Event: TypeAlias = dict[str, Any]


class TaskNotes(NamedTuple):
    """What a reply needs of a task. To keep all of it would keep its prompt's indexes."""

    options: Options
    stats: Stats


class Reply(ABC):
    id_prefix: ClassVar[str] = ""
    # Whether an event's type is also sent as its name.
    names_events: ClassVar[bool] = False
    last_line: ClassVar[bytes] = b""

    def __init__(self, service: Service, plan: ServingPlan) -> None:
        self.service, self.request, self.tokenizer = service, plan.request, service.tokenizer
        self.id, self.created = self.id_prefix + uuid.uuid4().hex, int(time.time())
        self.tasks: dict[int, TaskNotes] = {}
        self._unsent_warnings = list(plan.request.warnings)

    @staticmethod
    @abstractmethod
    def parse(fields: Mapping[str, Any], service: Service) -> CompletionRequest: ...

    @abstractmethod
    def whole(self, results: Sequence[Result]) -> Event: ...

    @abstractmethod
    def events(self, number: int, chunk: Chunk) -> Iterator[Event]: ...

    def last_events(self, results: Sequence[Result]) -> Iterator[Event]:
        return iter(())

    def error_event(self, error: ApiError) -> Event:
        return error.body()

    def expect(self, first: int, tasks: Sequence[Task]) -> None:
        """Takes note of one prompt's tasks, whose numbers start at `first`."""
        for number, task in enumerate(tasks, first):
            self.tasks[number] = TaskNotes(task.request.options, task.answer.stats)
        # The latest, for the protocols that have only one.
        self.answer = tasks[0].answer
        if dropped := tasks[0].request.dropped:
            which = (
                f"prompt {first // len(tasks)}" if len(self.request.prompts) > 1 else "the prompt"
            )
            self._unsent_warnings.append(
                f"This model's tokenizer cannot represent {brief(dropped)} in {which}. "
                "The model did not see those characters."
            )

    def warn(self) -> dict[str, list[str]]:
        warnings, self._unsent_warnings = self._unsent_warnings, []
        return {"warnings": warnings} if warnings else {}

    def reasoning_tokens(self, result: Result) -> int:
        count = self.tokenizer.count(result.reasoning) if result.reasoning else 0
        return min(count, len(result.token_ids))

    def lines(self, number: int, chunks: Sequence[Chunk]) -> Iterator[bytes]:
        for chunk in chunks if self.request.include_drafts else [_together(chunks)]:
            _check_calls(chunk)
            yield self._encoded(self.events(number, chunk))

    def ending(self, results: Sequence[Result]) -> bytes:
        return self._encoded(self.last_events(results)) + self.last_line

    def failure(self, error: ApiError) -> bytes:
        return self._encoded([self.error_event(error)]) + self.last_line

    def _encoded(self, events: Iterable[Event]) -> bytes:
        return b"".join(
            (b"event: %s\n" % event["type"].encode() if self.names_events else b"")
            + b"data: %s\n\n" % encode(event)
            for event in events
        )


def _check_calls(chunk: Chunk) -> None:
    """No protocol can take back a call that it has begun, but each can say that it is unfinished.

    A call that is yet to be sent fails the stream too, or else the outcome would depend on timing.
    """
    for call in chunk.tool_calls:
        if call.status == "malformed":
            message = (
                f"The model's call of {call.name} is malformed, or a stop string has cut it. "
                "With strict, a tool's calls are well-formed."
            )
            raise ApiError(422, message, "tools", "malformed_tool_call")


def _together(chunks: Sequence[Chunk]) -> Chunk:
    return replace(
        chunks[-1],
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        logprobs=[entry for chunk in chunks for entry in chunk.logprobs or ()],
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=merged(call for chunk in chunks for call in chunk.tool_calls),
    )


def lacking_tools(tools: Iterable[Mapping[str, Any]], kinds: Sequence[str | None]) -> list[str]:
    """A warning for each tool that is of none of these kinds, and so is left out."""
    others = (tool.get("type") for tool in tools if tool.get("type") not in kinds)
    return [f"This server has no tool of the type {brief(kind)}." for kind in others]
