"""From one vocabulary's tokens to another's, by way of text.

How a piece of text is tokenised depends on what stands before it. So new tokens are always recoded
together with the last few old ones, and the old ones alone show what to take off again.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from headlong.core.request import Vocabulary, shared_length

# No word is likely to have more tokens.
LOOK_BEHIND = 16


class Tokenizing(Vocabulary, Protocol):
    @property
    def special_tokens(self) -> set[int]: ...

    def encode(self, text: str, *, special: bool) -> list[int]: ...

    def encode_answer(self, text: str) -> list[int]: ...


class Retokenized(NamedTuple):
    # The end of the old text's tokens, and what stands in its place once the new text follows.
    removed: list[int]
    added: list[int]


def retokenize(
    old: Sequence[int], new: Sequence[int], source: Tokenizing, to: Tokenizing
) -> Retokenized:
    behind = old[-LOOK_BEHIND:]
    before = to.encode_answer(source.decode(behind))
    after = to.encode_answer(source.decode([*behind, *new]))
    same = shared_length(before, after)
    return Retokenized(before[same:], after[same:])


def continuation(recoded: Retokenized, vocabulary: Vocabulary) -> list[int]:
    """Tokens for the new text alone, for a reader whose old tokens cannot be taken back."""
    written = sum(len(vocabulary.spell(token)) for token in recoded.removed)
    tokens: list[int] = []
    for token in recoded.added:
        spelling = vocabulary.spell(token)
        if written <= 0:
            tokens.append(token)
        elif written < len(spelling):
            tokens += vocabulary.split(spelling[written:])
        written -= len(spelling)
    return tokens
