"""A request once its text has become tokens."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from headlong.core import _native
from headlong.core.batch import Floats
from headlong.core.options import Options

Index = TypeVar("Index")
# Where in a chat model's message its prompt ends: before it, in its reasoning, or past that.
Section: TypeAlias = Literal["start", "reasoning", "answer"]
# For llguidance. Where any white space is allowed, a small model may write it without end.
ONE_LINE_JSON: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Vocabulary(Protocol):
    """Tokens as pieces of text, for matching across different tokenisations of the same text.

    Spaces and line ends are spelled as themselves, and joined spellings spell the joined tokens.
    """

    @property
    def starts_with_space(self) -> bool:
        """Whether the first word of a text is spelled with a space before it."""

    def spell(self, token: int) -> str: ...

    def split(self, spelling: str) -> list[int]:
        """Tokens for a piece of a word."""

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        """The text that a reader sees; special tokens only if asked for."""


class Constraint(Protocol):
    """The answers that a grammar permits. Each method is given the answer so far."""

    def fresh(self) -> "Constraint":
        """An independent copy, so that a drafter's errors cannot reach the answer's own."""

    def allowed(self, answer: Sequence[int]) -> npt.NDArray[np.bool_]:
        """For each token, whether it may come next."""

    def permits(self, answer: Sequence[int]) -> bool: ...

    def forced(self, answer: Sequence[int]) -> list[int]:
        """The tokens that must come next."""

    @property
    def failure(self) -> str:
        """Why nothing is allowed any more, if the grammar itself has failed."""


@dataclass(frozen=True, eq=False)
class EncodedAudio:
    """A window of a recording. It is encoded once, for all passes and models that listen to it."""

    # The encoder's input and its last hidden states, with a row for each position.
    frames: Floats
    states: Floats
    # The target's slots with the keys and values for cross-attention. Its maker holds them.
    source: Sequence[int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    options: Options
    vocabulary: Vocabulary
    # What the user gave: the encoder's input, or a decoder-only model's prompt. Beside `audio`, it
    # is the decoder's prompt.
    input: Sequence[int]
    audio: EncodedAudio | None = None
    # Where in `input` the last chat message starts.
    focus: int = 0
    # The prompt's characters that the tokenizer drops or replaces, each once.
    dropped: str = ""
    # The prediction, then the same with other line ends.
    predictions: Sequence[Sequence[int]] = ()
    # More text to draft from: what a tool call may repeat, and the input spells otherwise.
    excerpts: Sequence[int] = ()
    # None unless the answer is a chat message that may hold reasoning or calls.
    section: Section | None = None
    # The decoder's input before its first token: the prompt, or the start token.
    prompt: Sequence[int]
    # Whether the answer continues the prompt's own text, rather than replying to it.
    continues_prompt: bool = False
    min_new_tokens: int = 0
    max_new_tokens: int
    # The option, or else a random one. Drafters share it, to sample with the target's own noise.
    seed: int = 0
    constraint: Constraint | None = None
    # Whisper's: the tokens that cannot start an answer, and the rules for its timestamps.
    begin_suppress_tokens: Sequence[int] = ()
    timestamps: _native.TimestampRules | None = None
    # Whether reaching max_new_tokens completes the answer, as it does when gaps are filled.
    ends_at_limit: bool = False
    _indexes: dict[Hashable, Any] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def index(self, build: Callable[..., Index], *arguments: Hashable) -> Index:
        """`build(request, *arguments)`, made only once. Nobody may change it.

        A drafter asks for it in `prepare` too, so that no pass waits while a long text is indexed.
        """
        if (key := (build, *arguments)) not in self._indexes:
            self._indexes[key] = build(self, *arguments)
        index: Index = self._indexes[key]
        return index


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens the two start with in common."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))
