"""Measures a long text in tokens, chunk by chunk, without reading more of it than is needed."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cache

from headlong.tokenizer.base import Tokenizer

# Far more than the tokens of real text have on average. It bounds the text that is tokenized.
CHARACTERS_PER_TOKEN = 64
_CHUNK_CHARACTERS = 2**14
# A cut splits one word or special token, which may then take this many more tokens.
_MAX_TOKENS_PER_CUT = 64


class TokenCounter:
    """For one request. Text with few tokens for its length repeats itself, so counts are kept."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._count = cache(tokenizer.count)

    def join_within(self, pieces: Iterable[str], limit: int) -> str | None:
        """The whole text, or None as soon as it is sure to have more than `limit` tokens."""
        chunks, at_least = [], 0
        for chunk in _chunks(pieces):
            chunks.append(chunk)
            if len(chunk) == _CHUNK_CHARACTERS:
                at_least += max(0, self._count(chunk) - _MAX_TOKENS_PER_CUT)
                if at_least > limit:
                    return None
        return "".join(chunks)

    def prefix_length(self, text: str, tokens: int) -> int:
        """The characters that make up the text's first tokens, give or take the cuts."""
        length = 0
        for chunk in _chunks([text]):
            if (count := self._count(chunk)) > tokens:
                ends = range(1, len(chunk))
                return length + bisect_right(ends, tokens, key=lambda n: self._count(chunk[:n]))
            length, tokens = length + len(chunk), tokens - count
        return length


def _chunks(pieces: Iterable[str]) -> Iterator[str]:
    held: list[str] = []
    size = 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= _CHUNK_CHARACTERS:
            text, size = "".join(held), size % _CHUNK_CHARACTERS
            for start in range(0, len(text) - size, _CHUNK_CHARACTERS):
                yield text[start : start + _CHUNK_CHARACTERS]
            held = [text[len(text) - size :]]
    yield "".join(held)
