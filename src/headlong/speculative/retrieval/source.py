"""A text to copy from, addressed by character so that another tokenisation of it still fits."""

import copy
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from headlong.core.draft import Origin
from headlong.core.request import Request, Vocabulary

# A seam is tokenised anew up to the end of its word, but no further than this.
_MAX_SEAM_LENGTH = 48


class CopySource:
    def __init__(self, origin: Origin, tokens: Sequence[int], vocabulary: Vocabulary) -> None:
        self.origin = origin
        self._vocabulary = vocabulary
        spellings = [vocabulary.spell(token) for token in tokens]
        self.text = "".join(spellings)
        # One character for each token, so that str.find can search for runs of tokens.
        self.codes = "".join(map(chr, tokens))
        # Where each token starts in the text, and where the last one ends.
        self.offsets = [0, *accumulate(map(len, spellings))]

    def append(self, token: int) -> None:
        self.text += self._vocabulary.spell(token)
        self.codes += chr(token)
        self.offsets.append(len(self.text))

    def fork(self) -> "CopySource":
        forked = copy.copy(self)
        forked.offsets = self.offsets.copy()
        return forked

    def index_at(self, offset: int) -> int:
        """The number of the token that holds the character."""
        return bisect_right(self.offsets, offset) - 1

    def token_at(self, offset: int) -> tuple[int, int] | None:
        """The token that a writer at `offset` would write next, and the offset after it."""
        index = self.index_at(offset)
        if index >= len(self.codes):
            return None
        if self.offsets[index] == offset:
            return ord(self.codes[index]), self.offsets[index + 1]
        seam = self.text[offset : min(self.word_end(offset), offset + _MAX_SEAM_LENGTH)]
        for token in self._vocabulary.split(seam)[:1]:
            spelling = self._vocabulary.spell(token)
            if seam.startswith(spelling):
                return token, offset + len(spelling)
        return None

    def word_end(self, offset: int) -> int:
        """The first token boundary after `offset` that is not inside a word."""
        text, offsets = self.text, self.offsets
        for index in range(self.index_at(offset) + 1, len(offsets) - 1):
            end = offsets[index]
            # Some vocabularies spell the space before a rare word as a token of its own.
            if not (text[end].isalpha() and (text[end - 1].isalpha() or text[end - 1] == " ")):
                return end
        return len(text)


def known_sources(request: Request) -> list[CopySource]:
    """The predictions, any excerpts, and last the input."""
    vocabulary = request.vocabulary
    predictions = [CopySource(Origin.PREDICTION, p, vocabulary) for p in request.predictions]
    inputs = [request.excerpts, request.input] if request.excerpts else [request.input]
    return [*predictions, *(CopySource(Origin.INPUT, tokens, vocabulary) for tokens in inputs)]
