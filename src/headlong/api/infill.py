"""Fill in the middle: the tokens with which code models are shown a gap in a text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from headlong.core.errors import HeadlongError
from headlong.tokenizer.base import Tokenizer
from headlong.tokenizer.counting import CHARACTERS_PER_TOKEN

# Chat models end a gap as their base model did, and not with their own end token.
_ENDS = (
    *("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>"),
)
_FILE_SEPARATORS = "<|file_sep|>", "<file_sep>", "<|filename|>"
# Of a text that must be cut, the part before the gap gets this share.
_SHARE_BEFORE = 3 / 4


class Gap(NamedTuple):
    before: str
    after: str
    # Other files, each as its name and its text.
    others: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class InfillFormat:
    prefix: str
    suffix: str
    # Without one, the suffix comes first.
    middle: str = ""

    @staticmethod
    def of(tokenizer: Tokenizer) -> "InfillFormat":
        for one in _FORMATS:
            if None not in map(tokenizer.added_token, filter(None, vars(one).values())):
                return one
        raise HeadlongError(
            "This model has no tokens to fill in the middle, so it takes no suffix."
        )

    def tokens(self, tokenizer: Tokenizer, gap: Gap, limit: int) -> list[int]:
        """At most `limit`. The other files are cut first, then what is farthest from the gap."""
        prefix, suffix, middle = (_ids(tokenizer, [one]) for one in vars(self).values())
        start = tokenizer.encode("", special=True)[:1]
        room = max(0, limit - len(start + prefix + suffix + middle))
        before, after = _last(tokenizer, gap.before, room), _first(tokenizer, gap.after, room)
        after = after[: room - min(len(before), round(room * _SHARE_BEFORE))]
        before = before[max(0, len(before) + len(after) - room) :]
        others = _last(tokenizer, _files(tokenizer, gap.others), room - len(before) - len(after))
        if not middle:
            return start + others + suffix + after + prefix + before
        return start + others + prefix + before + suffix + after + middle

    def end_tokens(self, tokenizer: Tokenizer) -> list[int]:
        return _ids(tokenizer, [*_ENDS, *_FILE_SEPARATORS, *vars(self).values()])


_FORMATS = [
    # Qwen, Granite 4 and CodeGemma.
    InfillFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    # StarCoder and Granite 3.
    InfillFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    # SantaCoder.
    InfillFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    # DeepSeek Coder.
    InfillFormat("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001
    # Code Llama.
    InfillFormat("▁<PRE>", "▁<SUF>", "▁<MID>"),
    # Codestral.
    InfillFormat("[PREFIX]", "[SUFFIX]"),
]


def _ids(tokenizer: Tokenizer, markers: Sequence[str]) -> list[int]:
    found = map(tokenizer.added_token, filter(None, markers))
    return [token for token in found if token is not None]


def _files(tokenizer: Tokenizer, files: Sequence[tuple[str, str]]) -> str:
    known = (one for one in _FILE_SEPARATORS if tokenizer.added_token(one) is not None)
    if (separator := next(known, None)) is None or not files:
        return "".join(f"{text}\n\n" for _, text in files)
    # The file with the gap needs a name too.
    return "".join(f"{separator}{name}\n{text}" for name, text in [*files, ("filename", "")])


def _first(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    return tokenizer.encode_inside(text[: CHARACTERS_PER_TOKEN * count])[:count]


def _last(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    if not (count and text):
        return []
    return tokenizer.encode(text[-CHARACTERS_PER_TOKEN * count :], special=False)[-count:]
