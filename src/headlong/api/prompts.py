"""From a prompt to the model's input tokens, within its context length."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from headlong.core import checks
from headlong.core.errors import HeadlongError, HeadlongWarning, TooLongError, brief
from headlong.core.options import Options
from headlong.core.request import shared_length
from headlong.tokenizer.base import Tokenizer
from headlong.tokenizer.chat import template_messages
from headlong.tokenizer.counting import TokenCounter

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]
# Tokenizes a text with the template around it. None means far too many tokens.
_Frame: TypeAlias = Callable[[str], list[int] | None]

# Far more than the tokens of real text have on average. It bounds the text that is tokenized.
CHARACTERS_PER_TOKEN = 64
# A prediction is cut to the context length, or to this many tokens if that is more.
MIN_PREDICTION_TOKENS = 2**14
# Without max_new_tokens, an answer may be twice as long as its input, and at least this long.
USUAL_ANSWER_TOKENS = 256


class Encoded(NamedTuple):
    tokens: list[int]
    # Where among them the last chat message starts.
    focus: int
    # Whether the answer continues this text, rather than replying to it.
    continued: bool
    # The prompt's characters that the tokenizer drops or replaces, each once.
    dropped: str = ""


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

    def encode(self, prompt: object, options: Options) -> Encoded:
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

    def _encode_messages(self, messages: list[dict[str, Any]], options: Options) -> Encoded:
        try:
            return self._encode_chat(messages, options)
        except HeadlongError:
            if all("content" in message for message in messages):
                raise
        # OpenAI's clients send a null content, and many templates fail on a message without one.
        return self._encode_chat([{"content": "", **message} for message in messages], options)

    def _encode_chat(self, messages: list[dict[str, Any]], options: Options) -> Encoded:
        template, counter = self.tokenizer.chat_template, TokenCounter(self.tokenizer)
        if options.raw or template is None:
            cause = "raw=True turns off the" if options.raw else "This model has no"
            raise HeadlongError(f"{cause} chat template, so the prompt must be a string.")
        variables = json.loads(options.chat_template_kwargs or "{}")
        *earlier, last = messages
        *before, whole = (message.get("content", "") for message in messages)

        def tokens_of(part: str) -> list[int] | None:
            chat = messages if part == whole else [*earlier, last | {"content": part}]
            rendered = counter.join_within(template.render(chat, variables), self.most_tokens)
            if rendered is None:
                return None
            return self.tokenizer.encode_chat(checks.text("The prompt", rendered), chat, variables)

        characters = len(whole) + sum(map(len, before))
        text, tokens = self._fit(whole, tokens_of, counter, options, characters)
        # The last message starts where the same chat with another one begins to differ.
        other = tokens_of("b" if text.lstrip().startswith("a") else "a") or []
        dropped = self._dropped(" ".join([*before, text]), tokens)
        return Encoded(tokens, shared_length(other, tokens), False, dropped)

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
        """Cuts the text, not the tokens, to keep what the template and the tokenizer add.

        A cut prompt leaves room for its answer.
        """
        answer = min(options.max_new_tokens or USUAL_ANSWER_TOKENS, self.context_length // 2)
        limit = self.context_length - (0 if self.has_encoder else answer)
        frame = tokens_of("")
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
