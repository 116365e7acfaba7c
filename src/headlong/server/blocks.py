"""For the protocols in which an answer is a row of blocks: of reasoning, of text, or of a call."""

import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from headlong.chat.syntaxes.json_calls import as_json
from headlong.core.result import Chunk, Result, ToolCall, ToolCallDelta
from headlong.server.replies import Event, Reply
from headlong.server.service import Service, ServingPlan


@dataclass
class ContentBlock:
    kind: Literal["reasoning", "text", "call"]
    index: int
    pieces: list[str] = field(default_factory=list)
    call: ToolCall | ToolCallDelta | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def is_cut_off(self) -> bool:
        return isinstance(self.call, ToolCallDelta) and self.call.status != "finished"


class BlockReply(Reply):
    names_events = True

    def __init__(self, service: Service, plan: ServingPlan) -> None:
        super().__init__(service, plan)
        self.blocks: list[ContentBlock] = []
        self._begun = False

    @abstractmethod
    def begin(self) -> Iterator[Event]: ...

    @abstractmethod
    def opened(self, block: ContentBlock) -> Iterator[Event]: ...

    @abstractmethod
    def grown(self, block: ContentBlock, piece: str) -> Iterator[Event]: ...

    @abstractmethod
    def closed(self, block: ContentBlock) -> Iterator[Event]: ...

    @abstractmethod
    def summary(self, result: Result) -> Event:
        """The whole reply, with the `blocks`."""

    def whole(self, results: Sequence[Result]) -> Event:
        (result,), blocks = results, self.blocks
        if result.reasoning:
            blocks.append(ContentBlock("reasoning", 0, [result.reasoning]))
        if result.text or not result.tool_calls:
            blocks.append(ContentBlock("text", len(blocks), [result.text]))
        for call in result.tool_calls:
            blocks.append(ContentBlock("call", len(blocks), [as_json(call.arguments)], call))
        return self.summary(result)

    def events(self, number: int, chunk: Chunk) -> Iterator[Event]:
        if not self._begun:
            self._begun = True
            yield from self.begin()
        calls = chunk.tool_calls.copy()
        if calls and self.blocks and self.blocks[-1].is_cut_off:
            yield from self._add("call", calls[0].arguments, calls.pop(0))
        if chunk.reasoning:
            yield from self._add("reasoning", chunk.reasoning)
        if chunk.text or (chunk.result and not chunk.result.text and not chunk.result.tool_calls):
            yield from self._add("text", chunk.text)
        for call in calls:
            yield from self._add("call", call.arguments, call)
        if chunk.result:
            yield from self.closed(self.blocks[-1])

    def _add(
        self,
        kind: Literal["reasoning", "text", "call"],
        piece: str,
        call: ToolCallDelta | None = None,
    ) -> Iterator[Event]:
        last = self.blocks[-1] if self.blocks else None
        if last is None or last.kind != kind or (call and not last.is_cut_off):
            yield from self.closed(last) if last else ()
            self.blocks.append(last := ContentBlock(kind, len(self.blocks), call=call))
            yield from self.opened(last)
        last.call = call
        if piece:
            last.pieces.append(piece)
            yield from self.grown(last, piece)
