"""The text that stands for each token, where a character may take several tokens."""

from collections.abc import Sequence

from headlong.core.request import Request
from headlong.tokenizer.base import Tokenizer
from headlong.tokenizer.detokenizer import Detokenizer


def answer_labels(tokenizer: Tokenizer, request: Request, tokens: Sequence[int]) -> list[str]:
    """Joined, they are the answer. A character belongs to the token that completes it."""
    detokenizer = Detokenizer(tokenizer, request.prompt if request.continues_prompt else ())
    labels = [
        token_label(tokenizer, token)
        if token in tokenizer.special_tokens
        else detokenizer.push(token)
        for token in tokens
    ]
    if labels:
        labels[-1] += detokenizer.finish()
    return labels


def token_label(tokenizer: Tokenizer, token: int) -> str:
    """For a token by itself. A part of a character is shown as its bytes."""
    text = tokenizer.decode([token], special=True)
    if "\N{REPLACEMENT CHARACTER}" in text:
        return tokenizer.token_bytes(token).decode(errors="backslashreplace")
    # Decoded alone, a word of some vocabularies loses the space before it.
    spaced = tokenizer.spell(token).startswith(" ") and not text.startswith(" ")
    return " " * spaced + text
