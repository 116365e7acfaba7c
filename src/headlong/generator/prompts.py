"""From a prompt to the tokens that the model reads, within its limit."""

import json
import warnings
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from headlong.core import checks
from headlong.core.errors import HeadlongError, HeadlongWarning, TooLongError, brief, unknown_name
from headlong.core.options import Options
from headlong.core.request import shared_length
from headlong.text.chat import checked_messages
from headlong.text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]

# A text with more characters than this for each token of the context is not even tokenised.
CHARACTERS_PER_TOKEN = 64
# Without max_new_tokens, an answer may be twice as long as its input, and at least this long.
USUAL_ANSWER_TOKENS = 256


class Encoded(NamedTuple):
    tokens: list[int]
    # Where among them the last chat message starts.
    focus: int
    # Whether the answer goes on with this text, rather than replying to it.
    continued: bool
    # The prompt's characters that the tokenizer drops or replaces, each once.
    dropped: str = ""


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer
    context_length: int
    has_encoder: bool
    # Whether the model could read more than context_length if it were allowed to.
    extensible: bool = True

    @property
    def most_tokens(self) -> int:
        """A decoder-only model needs room for one token of answer."""
        return self.context_length - (not self.has_encoder)

    @property
    def most_characters(self) -> int:
        return CHARACTERS_PER_TOKEN * self.context_length

    def encode(self, prompt: object, options: Options) -> Encoded:
        template = None if options.raw else self.tokenizer.chat_template
        if isinstance(prompt, str):
            text = checks.text("The prompt", prompt)
            if template is None:
                return self._fit(text, None, options, "")
            prompt = [{"role": "user", "content": text}]
        items = checks.items(
            "The prompt", prompt, "a string, or a list of chat messages or token ids"
        )
        if not items or isinstance(items[0], Integral):
            if len(items) > self.most_tokens:
                # Which ids the model needs at the end, only the caller knows.
                raise self._too_long(f"{len(items)} tokens", [])
            return Encoded(list(checks.token_ids("the prompt", items)), 0, not self.has_encoder)
        *earlier, last = checked_messages(items)
        if template is None:
            cause = "raw=True turns off the" if options.raw else "This model has no"
            raise HeadlongError(f"{cause} chat template, so the prompt must be a string.")
        variables = json.loads(options.chat_template_kwargs or "{}")
        return self._fit(
            last["content"],
            lambda text: template.render([*earlier, last | {"content": text}], variables),
            options,
            " ".join(message["content"] for message in earlier),
        )

    def predictions(self, text: str) -> list[list[int]]:
        text = text[: self.most_characters]
        spellings = dict.fromkeys([text.replace("\r\n", "\n"), text])
        encoded = (self.tokenizer.encode_answer(spelling) for spelling in spellings)
        return [tokens for tokens in encoded if tokens]

    def _fit(
        self, text: str, frame: Callable[[str], str] | None, options: Options, earlier: str
    ) -> Encoded:
        """Cuts the text, not the tokens, to keep what the template and the tokenizer add."""

        def framed(part: str) -> str:
            whole = frame(part) if frame else part
            if len(whole) > self.most_characters:
                raise self._too_long(f"{len(whole)} characters", [])
            return whole

        def tokens_of(part: str) -> list[int]:
            return self.tokenizer.encode(framed(part), special=frame is None)

        if options.truncate:
            text = text[: self.most_characters // 2]
        tokens = tokens_of(text)
        if len(tokens) > self.most_tokens:
            if not options.truncate:
                raise self._too_long(f"{len(tokens)} tokens", ["set truncate to cut it"])
            text = self._cut(text, lambda length: len(tokens_of(text[:length])), options)
            tokens = tokens_of(text)
        if dropped := self.tokenizer.dropped(f"{earlier} {text}", tokens):
            _warn_of_dropped(dropped)
        if frame is None:
            return Encoded(self._in_language(tokens, options), 0, not self.has_encoder, dropped)
        whole = framed(text)
        before = self.tokenizer.encode(whole[: max(0, whole.rfind(text.strip()))], special=False)
        return Encoded(tokens, shared_length(before, tokens), False, dropped)

    def _cut(self, text: str, tokens_up_to: Callable[[int], int], options: Options) -> str:
        """A cut prompt leaves room for its answer."""
        answer = min(options.max_new_tokens or USUAL_ANSWER_TOKENS, self.context_length // 2)
        limit = self.context_length - (0 if self.has_encoder else answer)
        length = bisect_right(range(1, len(text)), limit, key=tokens_up_to)
        if not length:
            raise HeadlongError(
                f"Cutting the input to this model's {self.most_tokens} tokens would leave nothing "
                "of its last message. Leave out earlier messages."
            )
        return text[:length]

    def language_token(self, option: str, code: str) -> int:
        languages = self.tokenizer.languages
        if not languages:
            raise HeadlongError(f"This model has no tokens for languages: leave out {option}.")
        if code not in languages:
            raise unknown_name(option, code, languages)
        return languages[code]

    def _in_language(self, tokens: list[int], options: Options) -> list[int]:
        """Replaces the token for the tokenizer's usual language, which it puts first or last."""
        if options.source_language is not None:
            frame = self.tokenizer.encode("", special=True)
            place = 0 if frame[0] in self.tokenizer.languages.values() else -1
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


def _warn_of_dropped(characters: str) -> None:
    warnings.warn(
        f"This model's tokenizer cannot represent {brief(characters)}. The model does not see "
        "those characters, so its answer will lack them.",
        HeadlongWarning,
        stacklevel=2,
    )
