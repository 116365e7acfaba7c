"""The message that a request asks a chat model for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from headlong.chat.budget import ReasoningBudget
from headlong.chat.formats import AllowedMessage, ChatFormat
from headlong.chat.lark import LarkWriter
from headlong.chat.syntaxes.json_calls import as_json
from headlong.core.errors import HeadlongError
from headlong.core.options import Options
from headlong.core.request import Constraint, Section
from headlong.core.tools import Tool, offered_tools
from headlong.tokenizer.base import Tokenizer

# So much of the latest messages is offered to drafts as a call would quote it.
_QUOTED_CHARACTERS = 2**15
_ANY_OBJECT = {"type": "object"}


def section_after(tags_of: ChatFormat, prompt_end: str, begun: str | None) -> Section:
    """Where a prompt leaves its message. `begun` is the text that is to be continued."""
    if tags := tags_of.reasoning:
        opened = begun and tags.opening in begun and tags.closing not in begun
        if opened or prompt_end.rstrip().endswith((tags.opening + tags.label).rstrip()):
            return "reasoning"
        if prompt_end.rstrip().endswith(tags.closing) or (
            begun == "" and tags_of.needs_header("start")
        ):
            return "answer"
    return "answer" if begun else "start"


@dataclass(frozen=True)
class AssistantTurn:
    format: ChatFormat
    tokenizer: Tokenizer
    options: Options
    section: Section

    @cached_property
    def tools(self) -> dict[str, Tool]:
        return offered_tools(self.options.tools, self.options.tool_choice)

    @property
    def several_calls(self) -> bool:
        syntax, options = self.format.syntax, self.options
        named = options.tool_choice.startswith("one ")
        return options.parallel_tool_calls and not named and (syntax is None or syntax.parallel)

    @cached_property
    def token_markers(self) -> dict[str, int]:
        markers = filter(None, self.format.markers(bool(self.tools)))
        found = {marker: self.tokenizer.added_token(marker) for marker in markers}
        return {marker: token for marker, token in found.items() if token is not None}

    @property
    def is_parsed(self) -> bool:
        return bool(self.tools) or not self.format.is_plain(self.section)

    @property
    def end_tokens(self) -> list[int]:
        syntax = self.format.syntax if self.tools else None
        token = self.tokenizer.added_token(syntax.end_token) if syntax else None
        return [] if token is None else [token]

    def constrained(self) -> "AssistantTurn":
        """An answer under a schema starts at once, unless something speaks for reasoning first."""
        options = self.options
        waits = self.tools or options.reasoning_budget or self.format.needs_header(self.section)
        return self if waits or not options.constraints else replace(self, section="answer")

    def grammar(self) -> str | None:
        """That of the whole message, if it needs one. The answer's own constraint is `@body`."""
        (mode, *names), has_body = self.options.tool_choice.split(), bool(self.options.constraints)
        forced = mode in ("required", "one")
        tools = [tool for name, tool in self.tools.items() if name in names or not names]
        strict = any(tool.strict for tool in tools)
        if not (forced or names or strict or (has_body and self.is_parsed)):
            return None
        if self.format.syntax is None and tools:
            raise HeadlongError(
                "Headlong has no grammar for this model's tool calls. Set tool_choice to 'auto', "
                "and leave out strict and any constraint."
            )
        if not forced:
            tools = [one if one.strict else replace(one, schema=_ANY_OBJECT) for one in tools]
        body = '" "? @body' if self.tokenizer.starts_with_space else "@body"
        text = "" if forced else body if has_body else "TEXT"
        lark = LarkWriter(self.token_markers)
        allowed = AllowedMessage(self.section, tools, self.several_calls, text)
        try:
            return lark.grammar(self.format.rule(lark, allowed))
        except RecursionError:
            raise HeadlongError("A schema in tools is nested too deeply.") from None

    def within_budget(self, inner: Constraint | None, vocabulary_size: int) -> Constraint | None:
        tags, budget = self.format.reasoning, self.options.reasoning_budget
        if budget is None or self.format.is_plain(self.section):
            return inner
        if budget >= (self.options.max_new_tokens or budget + 1):
            return inner
        if tags is None or tags.closing not in self.token_markers:
            raise HeadlongError(
                "This model has no token of its own that ends its reasoning. Leave out "
                "reasoning_budget."
            )
        opening = self.tokenizer.encode(tags.opening + tags.label, special=False)
        if tags.opening in self.token_markers:
            opening = opening[opening.index(self.token_markers[tags.opening]) :]
        opening, closing = opening * (self.section == "start"), self.token_markers[tags.closing]
        markers = self.format.reasoning_ends(bool(self.tools))
        ends = frozenset(token for one, token in self.token_markers.items() if one in markers)
        line_ends = self.tokenizer.encode_inside("\n") if tags.own_line else []
        line_end = line_ends[0] if len(line_ends) == 1 else None
        return ReasoningBudget(
            inner, budget, opening, closing, line_end, ends, self.tokenizer, vocabulary_size
        )

    def excerpts(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """What a call may repeat, and the prompt spells otherwise: texts, and each tool's frame."""
        if not (self.tools and (syntax := self.format.syntax)):
            return []
        texts = [str(one.get("content", "")) for one in messages if syntax.escapes]
        quoted = [escaped for text in texts if (escaped := as_json(text))[1:-1] != text]
        frames = [syntax.write(name, tool.blanks()) for name, tool in self.tools.items()]
        pieces = " ".join(quoted)[-_QUOTED_CHARACTERS:], "".join(frames)[:_QUOTED_CHARACTERS]
        return self.tokenizer.encode_answer("".join(pieces))
