"""A prediction for a whole recording, and the part of it that the next window will need."""

from rapidfuzz import fuzz

# Nobody speaks more in one window.
_WINDOW_CHARACTERS = 1500
# So much of a window's end is looked for: first near, and then this far to either side.
_TAIL, _REACH = 80, 50_000
_MIN_SCORE = 70


class Script:
    def __init__(self, text: str) -> None:
        self._text = " " + " ".join(text.split())
        # A letter must keep its place.
        self._folded = self._text.replace("İ", "i").lower()
        self._offset = 0

    def ahead(self) -> str:
        """With a space before it, as the model writes."""
        return self._text[self._offset : self._offset + _WINDOW_CHARACTERS].rstrip()

    def advance(self, heard: str) -> None:
        """To the place after this text. If it has none, the speaker may yet come back here."""
        tail, offset = heard.lower()[-_TAIL:], self._offset
        if not tail.strip() or not self._text.strip():
            return
        near = offset + max(0, len(heard) // 2 - _TAIL), offset + 2 * len(heard)
        places = [near, (offset, offset + _REACH), (max(0, offset - _REACH), offset)]
        for first, last in places if len(tail) == _TAIL else places[:1]:
            found = fuzz.partial_ratio_alignment(
                tail, self._folded[first:last], score_cutoff=_MIN_SCORE
            )
            if found:
                end = first + found.dest_end
                space = self._text.find(" ", end - 1, end + _TAIL // 4)
                self._offset = end if space < 0 else space
                return
