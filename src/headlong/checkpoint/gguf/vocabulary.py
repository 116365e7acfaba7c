"""The tokens of a GGUF file, and their roles."""

from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

from headlong.checkpoint.config import Config
from headlong.checkpoint.gguf.header import StringArray
from headlong.core import checks
from headlong.core.errors import HeadlongError

# A file names one end token, where the checkpoint had several. llama.cpp too knows them by text.
_END_MARKERS = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class GgufVocabulary:
    """The keys under tokenizer.ggml. `size` is the number of rows that the model has for them."""

    def __init__(self, metadata: Config, size: int) -> None:
        self.metadata = metadata
        if not metadata.has("tokenizer.ggml.tokens"):
            raise HeadlongError(f"{metadata.where} has no tokenizer.")
        self.tokens = list(self.strings("tokens"))[:size]
        self.size = len(self.tokens)
        self.types = self.numbers("token_type", TokenType.NORMAL)

    @cached_property
    def added(self) -> dict[str, int]:
        """Those that are found in a text before it is split."""
        added = np.isin(self.types, [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED])
        tokens = self.tokens
        return {tokens[token]: token for token in np.flatnonzero(added).tolist() if tokens[token]}

    def special(self, role: str) -> int | None:
        """Some files write "none" as an id that no token has."""
        key = f"tokenizer.ggml.{role}_token_id"
        if not self.metadata.has(key):
            return None
        token = checks.integer(
            f"{key!r} in {self.metadata.where}", self.metadata.values[key], -1, 2**64
        )
        return token if 0 <= token < self.size else None

    def end_tokens(self) -> list[int]:
        markers = _END_MARKERS & self.added.keys()
        if "<|return|>" in markers:  # In gpt-oss this one ends only the reasoning.
            markers.discard("<|end|>")
        named = [self.special(role) for role in ("eos", "eot", "eom")]
        listed = self._array("eos_token_ids", "iu").tolist()
        ends = [*named, *listed, *sorted(self.added[marker] for marker in markers)]
        return [
            token for token in dict.fromkeys(ends) if token is not None and 0 <= token < self.size
        ]

    def suppressed(self) -> list[int]:
        return [t for t in self._array("suppress_tokens", "iu").tolist() if 0 <= t < self.size]

    def strings(self, key: str) -> StringArray:
        value = self.metadata.values.get(f"tokenizer.ggml.{key}")
        if not isinstance(value, StringArray):
            raise self._wrong(key, "strings")
        return value

    def numbers(self, key: str, default: int) -> npt.NDArray[Any]:
        """One for each token."""
        if not len(numbers := self._array(key, "iuf")):
            return np.full(self.size, default)
        if len(numbers) < self.size:
            raise self._wrong(key, "numbers, one for each token")
        return numbers[: self.size]

    def blob(self, key: str) -> bytes:
        return self._array(key, "iu").tobytes()

    def _array(self, key: str, kinds: str) -> npt.NDArray[Any]:
        value = self.metadata.values.get(f"tokenizer.ggml.{key}", np.zeros(0, int))
        if not isinstance(value, np.ndarray) or value.dtype.kind not in kinds:
            raise self._wrong(key, "numbers" if "f" in kinds else "whole numbers")
        return value

    def _wrong(self, key: str, items: str) -> HeadlongError:
        where = self.metadata.where
        return HeadlongError(f"'tokenizer.ggml.{key}' in {where} must be an array of {items}.")
