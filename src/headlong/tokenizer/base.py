"""A model's tokenizer, which also serves drafters as their vocabulary."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from headlong.core.errors import HeadlongError
from headlong.tokenizer.chat import ChatTemplate, template_failure

# How the two families of vocabularies write white space.
_BYTE_LEVEL_MARKS = {"Ġ": " ", "Ċ": "\n", "ĉ": "\t", "č": "\r"}
_SENTENCEPIECE_MARKS = {"▁": " "}
_BYTE_TOKENS = {"<0x0A>": "\n", "<0x09>": "\t", "<0x0D>": "\r"}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# In a byte-level vocabulary a printable byte stands for itself, and the others follow from 256.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 256)
}


class Tokenizer(ABC):
    def __init__(self, exported: Mapping[str, Any]) -> None:
        # transformers' clean_up_tokenization_spaces.
        self.tidies_spaces: bool = exported["tidies_spaces"]
        self.unknown_token: int | None = exported["unknown_token"]
        self.mask_token: int | None = exported["mask_token"]
        self.special_tokens: set[int] = set(exported["special_ids"])
        # A multilingual model's tokens for its languages, by their codes.
        self.languages: dict[str, int] = exported["languages"]
        template, self._special_names = exported["chat_template"], exported["special_tokens"]
        self.chat_template = ChatTemplate(template, self._special_names) if template else None
        # Some checkpoints have a second one, for chats with tools.
        template = exported["tool_template"]
        self.tool_template = ChatTemplate(template, self._special_names) if template else None
        # The checkpoint's description of its messages, for transformers' parser.
        self.response_template: dict[str, Any] | None = exported["response_template"]
        # Whether a prompt that is a string stands for a user's message.
        self.is_chat_model: bool = exported["is_chat_model"]

        sample = "".join(self._piece(token) or "" for token in self.encode_answer("a a"))
        marks = _BYTE_LEVEL_MARKS if "Ġ" in sample else _SENTENCEPIECE_MARKS
        self._byte_level = marks is _BYTE_LEVEL_MARKS
        self._unmark = str.maketrans(marks)
        self._mark = str.maketrans({space: mark for mark, space in marks.items()})
        self._spellings: dict[int, str] = {}
        self.starts_with_space = sample.translate(self._unmark).startswith(" ")

    @abstractmethod
    def encode(self, text: str, *, special: bool) -> list[int]:
        """With `special`, the model's own start and end tokens are put around the text."""

    def encode_chat(
        self, rendered: str, messages: list[dict[str, Any]], variables: Mapping[str, Any]
    ) -> list[int]:
        """`rendered` is what the chat template made of the messages and the variables."""
        return self.encode(rendered, special=False)

    def count(self, text: str) -> int:
        """How many tokens a piece of text has. It need not be a valid prompt."""
        return len(self.encode(text, special=False))

    def use_template(self, source: str) -> None:
        self.chat_template, self.is_chat_model = ChatTemplate(source, self._special_names), True
        self.tool_template = None

    @abstractmethod
    def added_token(self, text: str) -> int | None:
        """The token that is exactly this text, as a template's markers usually are."""

    def encode_answer(self, text: str) -> list[int]:
        """As output tokens, which for a translation model differ from input tokens."""
        return self.encode(text, special=False)

    def encode_inside(self, text: str) -> list[int]:
        """A text that follows another, and so gets no space before it."""
        tokens = self.encode_answer(text)
        if not (self.starts_with_space and tokens):
            return tokens
        first = self.spell(tokens[0])
        spaces = len(text) - len(text.lstrip(" "))
        spelled = "".join(map(self.spell, tokens[: spaces + 1]))
        added = len(spelled) - len(spelled.lstrip(" ")) > spaces
        return [*self.split(first[1:]), *tokens[1:]] if added else tokens

    @abstractmethod
    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str: ...

    def dropped(self, text: str, tokens: Sequence[int]) -> str:
        """The characters of a text that do not come back from its tokens, each once.

        A tokenizer may make them unknown, leave them out, or normalise them, as "²" to "2".
        Another case, another kind of white space and another composition of accents are no loss.
        """
        absent = self._absent(unicodedata.normalize("NFC", text), tokens)
        # A template may leave out text, and special tokens are not printed. So try these alone.
        alone = " ".join(absent)
        return absent and self._absent(absent, self.encode(alone, special=False))

    def _absent(self, text: str, tokens: Sequence[int]) -> str:
        known = [token for token in tokens if token != self.unknown_token]
        seen = set(unicodedata.normalize("NFC", self.decode(known)))
        return "".join(
            character
            for character in dict.fromkeys(text)
            if not (character in seen or character.isspace() or seen.issuperset(character.lower()))
        )

    def spell(self, token: int) -> str:
        spelling = self._spellings.get(token)
        if spelling is None:
            # A model may have more ids than its tokenizer has tokens.
            piece = self._piece(token) or f"<{token}>"
            spelling = _BYTE_TOKENS.get(piece) or piece.translate(self._unmark)
            self._spellings[token] = spelling
        return spelling

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text in UTF-8, which may be part of a character."""
        piece = self._piece(token) or ""
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if self._byte_level and all(sign in _BYTES for sign in piece):
            return bytes(_BYTES[sign] for sign in piece)
        return piece.translate(self._unmark).encode()

    def split(self, spelling: str) -> list[int]:
        return self._split(spelling.translate(self._mark))

    @abstractmethod
    def _piece(self, token: int) -> str | None: ...

    @abstractmethod
    def _split(self, piece: str) -> list[int]: ...


class CompiledTokenizer(Tokenizer):
    """One that the tokenizers library runs. Nearly all are."""

    def __init__(self, exported: Mapping[str, Any]) -> None:
        splits = exported["splits_special_tokens"]
        self._tokenizer = _compile(exported["tokenizer"], splits)
        infilling = exported["infilling"]
        self._fill_token: str | None = infilling and infilling["token"]
        self._infillers = {
            special: _compile(infilling[name], splits)
            for name, special in (("plain", False), ("special", True))
            if infilling
        }
        super().__init__(exported)

    def encode(self, text: str, *, special: bool) -> list[int]:
        if self._fill_token and self._fill_token in text:
            text, suffix, *more = text.split(self._fill_token)
            if more:
                raise HeadlongError(f"A prompt may hold {self._fill_token} only once.")
            if suffix:
                return _encode(self._infillers[special], (f" {text}", suffix), special=True)
        return _encode(self._tokenizer, text, special)

    def count(self, text: str) -> int:
        return len(self.encode_answer(text))

    def encode_answer(self, text: str) -> list[int]:
        return _encode(self._tokenizer, text, special=False)

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=not special)
        return text

    def _piece(self, token: int) -> str | None:
        piece: str | None = self._tokenizer.id_to_token(token)
        return piece

    def added_token(self, text: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(text)
        return token

    def _split(self, piece: str) -> list[int]:
        try:
            return [token.id for token in self._tokenizer.model.tokenize(piece)]
        except Exception:  # Raised, as the base class, for text that the vocabulary cannot spell.
            return []


def _compile(
    source: str | tokenizers.Tokenizer, splits_special_tokens: bool
) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(source) if isinstance(source, str) else source
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # The library does not save this setting with the others.
    tokenizer.encode_special_tokens = splits_special_tokens
    return tokenizer


def _encode(
    tokenizer: tokenizers.Tokenizer, text: str | tuple[str, str], special: bool
) -> list[int]:
    # Unlike encode, this lets other threads run, and spends no time on offsets.
    tokens: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids
    return tokens


class PythonTokenizer(Tokenizer):
    """One that needs Python code of transformers, as Marian's, M2M100's and ByT5's do."""

    def __init__(self, exported: Mapping[str, Any], tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._tokens: dict[str, int] = tokenizer.get_vocab()
        self._pieces = {token: piece for piece, token in self._tokens.items()}
        super().__init__(exported)

    def encode(self, text: str, *, special: bool) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=special, verbose=False).input_ids)

    def encode_chat(
        self, rendered: str, messages: list[dict[str, Any]], variables: Mapping[str, Any]
    ) -> list[int]:
        arguments = {"add_generation_prompt": True, **variables}
        try:
            encoded = self._tokenizer.apply_chat_template(
                messages, tokenizer_kwargs={"verbose": False}, **arguments
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise template_failure(error) from None
        return list(encoded["input_ids"])

    def use_template(self, source: str) -> None:
        super().use_template(source)
        self._tokenizer.chat_template = source

    def encode_answer(self, text: str) -> list[int]:
        # Marian's text_target= would switch the tokenizer's mode while other threads use it.
        if (target := getattr(self._tokenizer, "spm_target", None)) is None:
            return super().encode_answer(text)
        return list(self._tokenizer.convert_tokens_to_ids(target.encode(text, out_type=str)))

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        known = [token for token in tokens if token in self._pieces]
        return str(
            self._tokenizer.decode(
                known, skip_special_tokens=not special, clean_up_tokenization_spaces=False
            )
        )

    def _piece(self, token: int) -> str | None:
        return self._pieces.get(token)

    def added_token(self, text: str) -> int | None:
        return self._tokens.get(text)

    def _split(self, piece: str) -> list[int]:
        tokens = []
        while length := next((n for n in range(len(piece), 0, -1) if piece[:n] in self._tokens), 0):
            tokens.append(self._tokens[piece[:length]])
            piece = piece[length:]
        return tokens
