"""From a user's prompt and options to a request in tokens."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from headlong.core import checks
from headlong.core.errors import HeadlongError, HeadlongWarning
from headlong.core.options import Options
from headlong.core.request import Request
from headlong.generator.defaults import Defaults
from headlong.text.chat import checked_messages
from headlong.text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]

# A text with more characters than this for each token of the context is not even tokenised.
CHARACTERS_PER_TOKEN = 64
# Without max_new_tokens, an answer may be twice as long as its input, and at least this long.
USUAL_ANSWER_TOKENS = 256
# Behind an encoder, nothing else bounds the answer.
LONGEST_ANSWER = 2**20


@dataclass(frozen=True)
class RequestBuilder:
    tokenizer: Tokenizer
    defaults: Defaults
    vocabulary_size: int
    context_length: int

    def options(self, given: Mapping[str, object]) -> Options:
        options = self.defaults.options.updated(given)
        options.check_token_ids(self.vocabulary_size)
        least, most = options.min_new_tokens, options.max_new_tokens
        if given.get("min_new_tokens") is not None and least and most and least > most:
            raise HeadlongError(f"min_new_tokens ({least}) is above max_new_tokens ({most}).")
        return options

    def build(self, prompt: object, options: Options) -> Request:
        tokens, focus = self._input(prompt, options)
        if not tokens:
            raise HeadlongError("The prompt is empty, so the model has nothing to go on from.")
        if max(tokens) >= self.vocabulary_size:
            raise HeadlongError(
                f"The prompt holds token {max(tokens)}, but this model's ids run from 0 to "
                f"{self.vocabulary_size - 1}. Take that token out."
            )
        start = self.defaults.start_token
        decoder_prompt = tokens if start is None else [start]
        predictions = self._predictions(options.prediction)
        least = options.min_new_tokens
        if least is None:
            least = max(0, self.defaults.min_length - len(decoder_prompt))
        usual = max(USUAL_ANSWER_TOKENS, least, *(2 * len(text) for text in (tokens, *predictions)))
        return Request(
            options=options,
            vocabulary=self.tokenizer,
            input=tokens,
            focus=focus,
            predictions=predictions,
            prompt=decoder_prompt,
            min_new_tokens=least,
            max_new_tokens=self._answer_limit(options, len(decoder_prompt), usual),
        )

    def is_continuation(self, prompt: object, options: Options) -> bool:
        """Whether the answer goes on with the prompt's own text, rather than replying to it."""
        if self.defaults.start_token is not None:
            return False
        is_plain = options.raw or self.tokenizer.chat_template is None
        return _is_token_ids(prompt) or (isinstance(prompt, str) and is_plain)

    @property
    def _input_limit(self) -> int:
        """A decoder-only model needs room for one token of answer."""
        return self.context_length - (self.defaults.start_token is None)

    def _answer_limit(self, options: Options, prompt_tokens: int, usual: int) -> int:
        limit = options.max_new_tokens
        if limit is None and (total := self.defaults.max_length) is not None:
            limit = total - prompt_tokens
            if limit < 1:
                raise HeadlongError(
                    f"The prompt has {prompt_tokens} tokens, and the checkpoint's max_length is "
                    f"{total}. Set max_new_tokens."
                )
        has_encoder = self.defaults.start_token is not None
        room = LONGEST_ANSWER if has_encoder else self.context_length - prompt_tokens
        return min(limit or usual, room)

    def _input(self, prompt: object, options: Options) -> tuple[list[int], int]:
        """The tokens, and where among them the last message starts."""
        if _is_token_ids(prompt):
            tokens = list(checks.token_ids("the prompt", prompt))
            return tokens[: self._kept(len(tokens), options)], 0
        template = self.tokenizer.chat_template
        if isinstance(prompt, str):
            if options.raw or template is None:
                return self._plain_input(checks.text("The prompt", prompt), options), 0
            prompt = [{"role": "user", "content": checks.text("The prompt", prompt)}]
        messages = checked_messages(
            checks.items("The prompt", prompt, "a string, or a list of chat messages or token ids")
        )
        if not messages:
            return [], 0
        if options.raw or template is None:
            cause = "raw=True turns off the" if options.raw else "This model has no"
            raise HeadlongError(f"{cause} chat template, so the prompt must be a string.")

        last = messages[-1]
        last["content"] = self._bounded(last["content"], options)
        while True:
            text = template.render(messages)
            self._bounded(text, Options(), spare=len(last["content"]))
            encoding = self.tokenizer.encode(text, special=False)
            excess = len(encoding) - self._kept(len(encoding), options)
            if not excess:
                break
            last["content"] = self._shortened(last["content"], excess)
        self._warn_of_unknown(encoding.ids)
        return encoding.ids, encoding.char_to_token(
            max(0, text.rfind(last["content"].strip()))
        ) or 0

    def _plain_input(self, text: str, options: Options) -> list[int]:
        text = self._bounded(text, options)
        while True:
            tokens: list[int] = self.tokenizer.encode(text, special=True).ids
            excess = len(tokens) - self._kept(len(tokens), options)
            if not excess:
                self._warn_of_unknown(tokens)
                return tokens
            text = self._shortened(text, excess)

    def _shortened(self, text: str, tokens: int) -> str:
        """Cutting the text, not the tokens, keeps what the template and the tokenizer add."""
        if not text:
            raise HeadlongError(
                f"The input is over this model's {self._input_limit} tokens even without its last "
                "message. Leave out earlier messages."
            )
        offsets = self.tokenizer.encode(text, special=False).offsets
        return text[: min(offsets[-tokens][0], len(text) - 1)] if tokens < len(offsets) else ""

    def _kept(self, tokens: int, options: Options) -> int:
        """How many tokens of an input to keep. A cut prompt leaves room for its answer."""
        if tokens <= self._input_limit:
            return tokens
        if not options.truncate:
            raise HeadlongError(
                f"The input has {tokens} tokens, and this model takes {self._input_limit}. Shorten "
                "it, set truncate to cut it, or load the model with a larger context_length."
            )
        if self.defaults.start_token is not None:
            return self._input_limit
        answer = options.max_new_tokens or USUAL_ANSWER_TOKENS
        return self.context_length - max(1, min(answer, self.context_length // 2))

    def _bounded(self, text: str, options: Options, spare: int = 0) -> str:
        longest = CHARACTERS_PER_TOKEN * self.context_length
        if len(text) - spare > longest and not options.truncate:
            raise HeadlongError(
                f"The input has {len(text)} characters, far more than the {self._input_limit} "
                "tokens that this model takes. Shorten it."
            )
        return text[:longest]

    def _predictions(self, text: str) -> list[list[int]]:
        text = text[: CHARACTERS_PER_TOKEN * self.context_length]
        spellings = dict.fromkeys([text.replace("\r\n", "\n"), text])
        encoded = (self.tokenizer.encode(spelling, special=False).ids for spelling in spellings)
        return [tokens for tokens in encoded if tokens]

    def _warn_of_unknown(self, tokens: list[int]) -> None:
        unknown = self.tokenizer.unknown_token
        if unknown is not None and unknown in tokens:
            warnings.warn(
                "The input has characters that this model's tokenizer cannot represent. The model "
                "does not see them, and they will be missing from its answer.",
                HeadlongWarning,
                stacklevel=2,
            )


def _is_token_ids(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Integral)
