"""An earlier translation of a document, as the prediction for each of its sentences."""

from headlong.editing.formats.base import Format
from headlong.editing.passages import passages
from headlong.editing.words import as_shown, sentences

# A prediction has this many sentences on each side of the one that is expected.
_NEIGHBOURS = 2


class EarlierTranslation:
    """The two versions run in step, until a paragraph was added or removed. An answer that the
    earlier one has too shows by how many blocks they then differ."""

    def __init__(self, opened: Format) -> None:
        self._sentences: list[str] = []
        self._first_of_block: list[int] = []
        self._block_of: dict[str, int | None] = {}
        for block in opened.blocks:
            own = [
                as_shown(words[span.start : span.stop])
                for words in passages(opened.text, block)
                for span in sentences(words)
            ]
            if own := [sentence for sentence in own if any(map(str.isalpha, sentence))]:
                for sentence in own:
                    # One that occurs twice shows nothing.
                    known = sentence in self._block_of
                    self._block_of[sentence] = None if known else len(self._first_of_block)
                self._first_of_block.append(len(self._sentences))
                self._sentences += own
        self._shift = 0

    def prediction(self, block: int, sentence: int) -> str:
        """For the sentence of that number in the block of that number."""
        if not self._sentences:
            return ""
        block = min(max(block + self._shift, 0), len(self._first_of_block) - 1)
        at = self._first_of_block[block] + sentence
        after, before = slice(at, at + 1 + _NEIGHBOURS), slice(max(0, at - _NEIGHBOURS), at)
        return " ".join([*self._sentences[after], *self._sentences[before]])

    def observe(self, block: int, answer: str) -> None:
        if (found := self._block_of.get(answer.strip())) is not None:
            self._shift = found - block
