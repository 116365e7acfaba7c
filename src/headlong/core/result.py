"""What a request returns."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]
CallStatus: TypeAlias = Literal["unfinished", "finished", "cut_off", "malformed"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprob:
    """A token's log-probability under the model itself, before penalties and temperature.

    `top` holds the likeliest tokens at the same position, best first.
    """

    token_id: int
    token: str
    logprob: float
    top: tuple["Logprob", ...] = ()


@dataclass(slots=True, kw_only=True)
class Stats:
    """How an answer was reached. Unlike the answer, this may differ from run to run."""

    passes: int = 0
    """Passes of the model's decoder that this request took part in."""
    drafted: int = 0
    accepted: int = 0
    seconds: float = 0.0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    """Prompt tokens whose keys an earlier request had left in the cache."""
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    """Tokens that were drafted from the prediction, and were not the model's choice."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Hypothesis:
    """One of the answers that a search found. What `score` measures depends on the search."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprob] | None
    score: float


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    """A call that the model has finished. Its `id` is random, for the tool's result to name."""

    id: str = field(compare=False)
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCallDelta:
    """The next piece of the JSON of a call's arguments. A failed call is in the text instead."""

    index: int
    id: str = field(compare=False)
    name: str
    arguments: str
    status: CallStatus = "unfinished"


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """A finished answer. `token_ids` include the end token; `text` does not."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprob] | None
    stats: Stats
    sequences: list[Hypothesis] | None = None
    """After a search: its best answers, of which the first is this one."""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    parsed: Any = None
    """Under `json_schema`: the whole answer's value, or its object of the Pydantic model."""

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the next message of its chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message


@dataclass(frozen=True, slots=True, kw_only=True)
class Chunk:
    """The next piece of a streamed answer. The last chunk carries the whole `result`.

    `text` may lag behind `token_ids`, by part of a character or what may begin a stop string.
    """

    text: str
    token_ids: list[int]
    from_draft: bool
    logprobs: list[Logprob] | None
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    result: Result | None = None
