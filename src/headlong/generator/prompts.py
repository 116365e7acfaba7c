"""From a prompt to the tokens that the model reads, within its limit."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from tokenizers import Encoding

from headlong.core import checks
from headlong.core.errors import HeadlongError, HeadlongWarning, brief
from headlong.core.options import Options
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


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer
    context_length: int
    has_encoder: bool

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
                return self._fit(text, None, options)
            prompt = [{"role": "user", "content": text}]
        items = checks.items(
            "The prompt", prompt, "a string, or a list of chat messages or token ids"
        )
        if not items or isinstance(items[0], Integral):
            tokens = list(checks.token_ids("the prompt", items))
            if len(tokens) > self.most_tokens:
                # Which ids the model needs at the end, only the caller knows.
                raise self._too_long(f"{len(tokens)} tokens", "Shorten it")
            return Encoded(tokens, 0, not self.has_encoder)
        *earlier, last = checked_messages(items)
        if template is None:
            cause = "raw=True turns off the" if options.raw else "This model has no"
            raise HeadlongError(f"{cause} chat template, so the prompt must be a string.")
        return self._fit(
            last["content"],
            lambda text: template.render([*earlier, last | {"content": text}]),
            options,
        )

    def predictions(self, text: str) -> list[list[int]]:
        text = text[: self.most_characters]
        spellings = dict.fromkeys([text.replace("\r\n", "\n"), text])
        encoded = (self.tokenizer.encode(spelling, special=False).ids for spelling in spellings)
        return [tokens for tokens in encoded if tokens]

    def _fit(self, text: str, frame: Callable[[str], str] | None, options: Options) -> Encoded:
        """Cuts the text, not the tokens, to keep what the template and the tokenizer add."""
        if options.truncate:
            text = text[: self.most_characters // 2]
        limit = self.most_tokens
        while True:
            whole = frame(text) if frame else text
            if len(whole) > self.most_characters:
                raise self._too_long(f"{len(whole)} characters", "Shorten it")
            encoding = self.tokenizer.encode(whole, special=frame is None)
            if len(encoding) <= limit:
                break
            if not options.truncate:
                raise self._too_long(
                    f"{len(encoding)} tokens", "Shorten it, set truncate to cut it"
                )
            if not self.has_encoder:
                answer = options.max_new_tokens or USUAL_ANSWER_TOKENS
                limit = self.context_length - min(answer, self.context_length // 2)
            text = self._without_last(len(encoding) - limit, text)
        self._warn_of_unknown(whole, encoding)
        focus = encoding.char_to_token(max(0, whole.rfind(text.strip()))) if frame else 0
        return Encoded(encoding.ids, focus or 0, frame is None and not self.has_encoder)

    def _without_last(self, tokens: int, text: str) -> str:
        offsets = self.tokenizer.encode(text, special=False).offsets
        kept = text[: min(offsets[-tokens][0], len(text) - 1)] if tokens < len(offsets) else ""
        if not kept:
            raise HeadlongError(
                f"Cutting the input to this model's {self.most_tokens} tokens would leave nothing "
                "of its last message. Leave out earlier messages."
            )
        return kept

    def _too_long(self, size: str, advice: str) -> HeadlongError:
        return HeadlongError(
            f"The input has {size}, and this model takes {self.most_tokens} tokens. {advice}, or "
            "load the model with a larger context_length."
        )

    def _warn_of_unknown(self, text: str, encoding: Encoding) -> None:
        unknown = self.tokenizer.unknown_token
        if unknown in encoding.ids:
            spans = zip(encoding.ids, encoding.offsets, strict=True)
            lost = (text[start:end] for token, (start, end) in spans if token == unknown)
            warnings.warn(
                f"This model's tokenizer cannot represent {brief(' '.join(dict.fromkeys(lost)))}. "
                "The model does not see those characters, so its answer will lack them.",
                HeadlongWarning,
                stacklevel=2,
            )
