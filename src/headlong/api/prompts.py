"""From a prompt to the model's input tokens, within its context length."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from headlong.api.infill import Gap, InfillFormat
from headlong.chat.described import DescribedFormat
from headlong.chat.detection import format_of
from headlong.chat.fitting import folded, plainer
from headlong.chat.formats import ChatFormat
from headlong.chat.harmony import HarmonyFormat
from headlong.chat.history import with_calls_shown
from headlong.chat.turn import AssistantTurn, section_after
from headlong.core import checks
from headlong.core.errors import HeadlongError, HeadlongWarning, TooLongError, brief
from headlong.core.options import Options
from headlong.core.request import Section, shared_length
from headlong.core.tools import offered_tools
from headlong.tokenizer.base import Tokenizer
from headlong.tokenizer.chat import ChatTemplate, TemplateFailedError, template_messages
from headlong.tokenizer.counting import CHARACTERS_PER_TOKEN, TokenCounter

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]
# Tokenizes a text with the template around it. None means far too many tokens.
_Frame: TypeAlias = Callable[[str], list[int] | None]

# A prediction is cut to the context length, or to this many tokens if that is more.
MIN_PREDICTION_TOKENS = 2**14
# Without max_new_tokens, an answer may be twice as long as its input, and at least this long.
USUAL_ANSWER_TOKENS = 256
# More than any template takes to begin the model's message.
_OPENING_TOKENS = 32


class Encoded(NamedTuple):
    tokens: list[int]
    # Where among them the last chat message starts.
    focus: int
    # Whether the answer continues this text, rather than replying to it.
    continued: bool
    # The prompt's characters that the tokenizer drops or replaces, each once.
    dropped: str = ""
    # For a chat: the message that is asked for, and more text to draft it from.
    turn: AssistantTurn | None = None
    excerpts: Sequence[int] = ()
    # Further tokens that end the answer.
    ends: Sequence[int] = ()


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer
    context_length: int
    has_encoder: bool
    # Whether the model could be loaded with a larger context_length.
    extensible: bool = True

    @property
    def most_tokens(self) -> int:
        """A decoder-only model needs room for one token of answer."""
        return self.context_length - (not self.has_encoder)

    @property
    def most_characters(self) -> int:
        return CHARACTERS_PER_TOKEN * self.context_length

    @cached_property
    def chat_format(self) -> ChatFormat:
        return format_of(self.tokenizer)

    def turn(self, options: Options, tokens: Sequence[int], section: Section) -> AssistantTurn:
        own = self.chat_format
        if isinstance(own, DescribedFormat):
            own = replace(own, prompt=self._end_of(tokens))
        return AssistantTurn(own, self.tokenizer, options, section)

    def _end_of(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens[-_OPENING_TOKENS:], special=True)

    def encode(self, prompt: object, options: Options) -> Encoded:
        encoded = self._encode(prompt, options)
        for_chat = offered_tools(options.tools, options.tool_choice), options.continue_final_message
        if encoded.turn is None and any(for_chat):
            name = "tools" if for_chat[0] else "continue_final_message"
            raise HeadlongError(f"{name} needs chat messages, and a model with a chat template.")
        return encoded

    def _encode(self, prompt: object, options: Options) -> Encoded:
        if options.suffix is not None:
            prompt = Gap(checks.text("With a suffix, the prompt", prompt), options.suffix)
        if isinstance(prompt, Gap):
            return self._encode_gap(prompt, options)
        if isinstance(prompt, str):
            text = checks.text("The prompt", prompt)
            if options.raw or not self.tokenizer.is_chat_model:
                return self._encode_text(text, options)
            prompt = [{"role": "user", "content": text}]
        items = checks.items(
            "The prompt", prompt, "a string, or a list of chat messages or token ids"
        )
        if items and not isinstance(items[0], Integral):
            return self._encode_messages(template_messages(items), options)
        if len(items) > self.most_tokens:
            # Ids are never truncated: only the caller knows which ones must come last.
            raise self._too_long(f"{len(items)} tokens", [])
        return Encoded(list(checks.token_ids("the prompt", items)), 0, not self.has_encoder)

    def predictions(self, text: str) -> list[list[int]]:
        limit = max(self.context_length, MIN_PREDICTION_TOKENS)
        text = text[: self.most_characters]
        if len(text) > limit:
            text = text[: TokenCounter(self.tokenizer).prefix_length(text, limit)]
        spellings = dict.fromkeys([text.replace("\r\n", "\n"), text])
        encoded = (self.tokenizer.encode_answer(spelling) for spelling in spellings)
        return [tokens for tokens in encoded if tokens]

    def _encode_text(self, text: str, options: Options) -> Encoded:
        counter = TokenCounter(self.tokenizer)

        def tokens_of(part: str) -> list[int] | None:
            if counter.join_within([part], self.most_tokens) is None:
                return None
            return self.tokenizer.encode(part, special=True)

        text, tokens = self._fit(text, tokens_of, counter, options, len(text))
        dropped = self._dropped(text, tokens)
        return Encoded(self._in_language(tokens, options), 0, not self.has_encoder, dropped)

    def _encode_gap(self, gap: Gap, options: Options) -> Encoded:
        infill = InfillFormat.of(self.tokenizer)
        tokens = infill.tokens(self.tokenizer, gap, self.most_tokens + 1)
        if len(tokens) > self.most_tokens and not options.truncate:
            raise self._too_long("too many tokens", ["set truncate to cut it"])
        if len(tokens) > self.most_tokens:
            tokens = infill.tokens(self.tokenizer, gap, self._cut_length(options))
        return Encoded(tokens, 0, True, ends=infill.end_tokens(self.tokenizer))

    def _encode_messages(self, messages: list[dict[str, Any]], options: Options) -> Encoded:
        template, variables = self._template(options)
        shown = with_calls_shown(messages, self.chat_format.syntax, template.source)
        if isinstance(self.chat_format, HarmonyFormat):
            # Its template passes over a later system message without a word.
            shown = folded(shown, after_results=False)
        try:
            return self._encode_chat(shown, template, variables, options)
        except TemplateFailedError:
            usual = variables.get("tools")
            for chat, tools in chain(plainer(shown, usual), [(messages, usual)]):
                with suppress(TemplateFailedError):
                    given = variables | {"tools": tools} if tools else variables
                    return self._encode_chat(chat, template, given, options)
            raise

    def _template(self, options: Options) -> tuple[ChatTemplate, dict[str, object]]:
        """With its variables."""
        template = self.tokenizer.chat_template
        if options.raw or template is None:
            cause = "raw=True turns off the" if options.raw else "This model has no"
            raise HeadlongError(f"{cause} chat template, so the prompt must be a string.")
        variables = json.loads(options.chat_template_kwargs or "{}")
        if options.continue_final_message:
            variables |= {"continue_final_message": True, "add_generation_prompt": False}
        if tools := offered_tools(options.tools, options.tool_choice):
            template = self.tokenizer.tool_template or template
            if "tools" not in template.source:
                raise HeadlongError(
                    "This model's chat template has no place for tools. Choose a model that was "
                    "trained to call them."
                )
            if not self.chat_format.has_calls:
                raise HeadlongError("Headlong does not know how this model writes a tool call.")
            variables["tools"] = [tool.definition for tool in tools.values()]
        return template, variables

    def _encode_chat(
        self,
        messages: list[dict[str, Any]],
        template: ChatTemplate,
        variables: dict[str, object],
        options: Options,
    ) -> Encoded:
        counter = TokenCounter(self.tokenizer)
        *earlier, last = messages
        *before, whole = (message.get("content", "") for message in messages)

        def tokens_of(part: str) -> list[int] | None:
            chat = messages if part == whole else [*earlier, last | {"content": part}]
            pieces = map(partial(checks.text, "The prompt"), template.render(chat, variables))
            rendered = counter.join_within(pieces, self.most_tokens)
            if rendered is None:
                return None
            return self.tokenizer.encode_chat(rendered, chat, variables)

        characters = len(whole) + sum(map(len, before))
        text, tokens = self._fit(whole, tokens_of, counter, options, characters)
        # The last message starts where the same chat with another one begins to differ.
        other = tokens_of("b" if text.lstrip().startswith("a") else "a") or []
        dropped = self._dropped(" ".join([*before, text]), tokens)
        begun = text if options.continue_final_message else None
        section = section_after(self.chat_format, self._end_of(tokens), begun)
        turn = self.turn(options, tokens, section).constrained()
        focus, excerpts = shared_length(other, tokens), turn.excerpts(messages)
        continued = bool(begun) and not self.has_encoder
        return Encoded(tokens, focus, continued, dropped, turn, excerpts, turn.end_tokens)

    def _fit(
        self, text: str, tokens_of: _Frame, counter: TokenCounter, options: Options, characters: int
    ) -> tuple[str, list[int]]:
        tokens = tokens_of(text)
        if tokens is not None and len(tokens) <= self.most_tokens:
            return text, tokens
        if options.truncate:
            return self._cut(text, tokens_of, counter, options)
        size = f"{len(tokens)} tokens" if tokens else f"too many tokens in {characters} characters"
        raise self._too_long(size, ["set truncate to cut it"])

    def _cut(
        self, text: str, tokens_of: _Frame, counter: TokenCounter, options: Options
    ) -> tuple[str, list[int]]:
        """Cuts the text, not the tokens, to keep what the template and the tokenizer add."""
        limit, frame = self._cut_length(options), tokens_of("")
        space = budget = 0 if frame is None else limit - len(frame)
        may_grow = True
        while budget > 0 and (part := text[: counter.prefix_length(text, budget)]):
            tokens = tokens_of(part)
            excess = space if tokens is None else len(tokens) - limit
            if tokens is not None and (excess == 0 or (excess < 0 and not may_grow)):
                return part, tokens
            # The counter only estimates, so scale the budget by how far off it was.
            budget, may_grow = budget * space // max(1, space + excess), False
        raise HeadlongError(
            f"Cutting the input to this model's {self.most_tokens} tokens would leave nothing "
            "of its last message. Leave out earlier messages."
        )

    def _cut_length(self, options: Options) -> int:
        """A cut prompt leaves room for its answer."""
        answer = min(options.max_new_tokens or USUAL_ANSWER_TOKENS, self.context_length // 2)
        return self.context_length - (0 if self.has_encoder else answer)

    def language_token(self, option: str, code: str) -> int:
        languages = self.tokenizer.languages
        if not languages:
            raise HeadlongError(f"This model has no tokens for languages: leave out {option}.")
        return languages[checks.choice(option, code, languages)]

    @property
    def puts_language_last(self) -> bool:
        frame = self.tokenizer.encode("", special=True)
        return frame[0] not in self.tokenizer.languages.values()

    def _in_language(self, tokens: list[int], options: Options) -> list[int]:
        """Replaces the token for the tokenizer's usual language, which it puts first or last."""
        if options.source_language is not None:
            place = -1 if self.puts_language_last else 0
            tokens[place] = self.language_token("source_language", options.source_language)
        return tokens

    def _too_long(self, size: str, advice: list[str]) -> HeadlongError:
        advice = ["Shorten it", *advice]
        if self.extensible:
            advice.append("load the model with a larger context_length")
        return TooLongError(
            f"The input has {size}, and this model takes {self.most_tokens} tokens. "
            f"{', or '.join(advice)}."
        )

    def _dropped(self, text: str, tokens: list[int]) -> str:
        if dropped := self.tokenizer.dropped(text, tokens):
            warnings.warn(
                f"This model's tokenizer cannot represent {brief(dropped)}. The model does not see "
                "those characters, so its answer will lack them.",
                HeadlongWarning,
                stacklevel=2,
            )
        return dropped
