"""A model's tokenizer, which also serves drafters as their vocabulary."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from headlong.text.chat import ChatTemplate

# How the two families of vocabularies write white space.
_BYTE_LEVEL_MARKS = {"Ġ": " ", "Ċ": "\n", "ĉ": "\t", "č": "\r"}
_SENTENCEPIECE_MARKS = {"▁": " "}
_BYTE_TOKENS = {"<0x0A>": "\n", "<0x09>": "\t", "<0x0D>": "\r"}


class Tokenizer:
    def __init__(self, exported: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_str(exported["tokenizer"])
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.tidies_spaces: bool = exported["tidies_spaces"]
        self.unknown_token: int | None = exported["unknown_token"]
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_tokens = {token for token, entry in added.items() if entry.special}
        template = exported["chat_template"]
        self.chat_template = (
            ChatTemplate(template, exported["special_tokens"]) if template else None
        )

        sample = self.encode("a a", special=False).tokens
        marks = _BYTE_LEVEL_MARKS if "Ġ" in "".join(sample) else _SENTENCEPIECE_MARKS
        self._unmark = str.maketrans(marks)
        self._mark = str.maketrans({space: mark for mark, space in marks.items()})
        self._spellings: dict[int, str] = {}
        self.starts_with_space = "".join(sample).translate(self._unmark).startswith(" ")

    def encode(self, text: str, *, special: bool) -> tokenizers.Encoding:
        """With `special`, the model's own start and end tokens are put around the text."""
        return self._tokenizer.encode(text, add_special_tokens=special)

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=not special)
        return text

    def spell(self, token: int) -> str:
        spelling = self._spellings.get(token)
        if spelling is None:
            # A model may have more ids than its tokenizer has tokens.
            piece = self._tokenizer.id_to_token(token) or f"<{token}>"
            spelling = _BYTE_TOKENS.get(piece) or piece.translate(self._unmark)
            self._spellings[token] = spelling
        return spelling

    def split(self, spelling: str) -> list[int]:
        try:
            pieces = self._tokenizer.model.tokenize(spelling.translate(self._mark))
        except Exception:  # Raised, as the base class, for text that the vocabulary cannot spell.
            return []
        return [piece.id for piece in pieces]
