"""Where in an answer's text each of its tokens starts, counted in characters."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from headlong.core.result import Logprob
from headlong.tokenizer.base import Tokenizer
from headlong.tokenizer.detokenizer import Detokenizer


class TokenOffset(NamedTuple):
    entry: Logprob
    token: str
    offset: int


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """A part of a character is written as OpenAI does, so that no two of them look alike."""
    content = tokenizer.token_bytes(token)
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)


class Offsets:
    """Follows the tokens through the text, which lacks special tokens and tidied spaces.

    The tokens of one character all have its offset, and those beyond a stop string the text's end.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._tokenizer, self._detokenizer = tokenizer, Detokenizer(tokenizer, context)
        self._text, self._offset = "", 0
        # The tokens whose text a stream still holds back, each with what it adds.
        self._waiting: deque[tuple[Logprob, str]] = deque()

    def place(self, text: str, entries: Sequence[Logprob], last: bool) -> list[TokenOffset]:
        """From the answer's next text and tokens, the tokens whose offsets are now known."""
        self._text += text
        self._waiting += [(entry, self._detokenizer.push(entry.token_id)) for entry in entries]
        placed = []
        while self._waiting and (
            last or self._offset + len(self._waiting[0][1]) <= len(self._text)
        ):
            entry, added = self._waiting.popleft()
            token = token_text(self._tokenizer, entry.token_id)
            if not self._offset and not added.startswith(" "):
                # Some vocabularies write a space before the first word, which the text lacks.
                token = token.removeprefix(" ")
            # Broken bytes become text only once a whole token follows them.
            broken = added.removesuffix(token) if added.endswith(token) else ""
            self._skip(broken)
            placed.append(TokenOffset(entry, token, self._offset))
            self._skip(added[len(broken) :])
        return placed

    def _skip(self, characters: str) -> None:
        for character in characters:
            self._offset += self._text.startswith(character, self._offset)
