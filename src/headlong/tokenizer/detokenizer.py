"""An answer's text, grown token by token. Text is emitted only once nothing can change it."""

import re
from collections.abc import Mapping, Sequence

from headlong.tokenizer.base import Tokenizer

# Two characters of four bytes, if each byte is a token.
_CONTEXT_TOKENS = 8
_MAX_WINDOW = 256
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
# What transformers replaces, in this order, for tokenizers that ask for it.
_UNTIDY = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"]
_ANY_UNTIDY = re.compile("|".join(map(re.escape, _UNTIDY)))
_UNTIDY_REACH = max(map(len, _UNTIDY)) - 1


class Detokenizer:
    """Decodes each token beside the ones before it, on which its spacing may depend."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._unprinted = tokenizer.special_tokens
        self._window = list(context[-_CONTEXT_TOKENS:])
        while self._decode(self._window).startswith(_UNFINISHED):
            del self._window[0]
        self._prefix_tokens = len(self._window)
        self._emitted = len(self._decode(self._window))

    def push(self, token: int) -> str:
        if token in self._unprinted:
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_UNFINISHED)
        new = whole[self._emitted :]
        self._emitted += len(new)
        if new and whole == text:
            self._window = self._window[self._prefix_tokens :]
            self._prefix_tokens = len(self._window)
            self._emitted = len(self._decode(self._window))
        elif len(self._window) > _MAX_WINDOW:
            # Bytes that stay broken for so long will never make a character.
            del self._window[:-_CONTEXT_TOKENS]
            kept = self._decode(self._window)
            given_up = max(0, len(text) - len(whole) - len(kept))
            new += _UNFINISHED * given_up
            self._prefix_tokens, self._emitted = 0, len(kept.rstrip(_UNFINISHED))
        return new

    def finish(self) -> str:
        return self._decode(self._window)[self._emitted :]


class TextStream:
    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int],
        stops: Sequence[str],
        exact: bool = False,
        stand_ins: Mapping[int, str] | None = None,
    ) -> None:
        """`context` is the tokens whose text the answer continues. `exact` text is not tidied.

        A token of `stand_ins` gives that text in place of its own.
        """
        self.stopped = False
        self.stop_string: str | None = None
        self._stand_ins, self._decode = stand_ins or {}, tokenizer.decode
        self._detokenizer = Detokenizer(tokenizer, context)
        self._tidies = tokenizer.tidies_spaces and not exact
        self._stops = stops
        self._untidied = ""
        self._held = ""

    def push(self, token: int) -> str:
        """Returns the text that has become certain."""
        new = self._detokenizer.push(token)
        if stand_in := self._stand_ins.get(token):
            new = new.removesuffix(self._decode([token])) + stand_in
        return self._release(new, final=False)

    def finish(self) -> str:
        """Returns the rest."""
        return "" if self.stopped else self._release(self._detokenizer.finish(), final=True)

    def _release(self, new: str, final: bool) -> str:
        provisional = ""
        if self._tidies:
            new, provisional = self._tidy(new, final)
        text = self._held + new
        if not self._stops:
            return text
        found = [(at, one) for one in self._stops if (at := (text + provisional).find(one)) >= 0]
        if found:
            self.stopped, (at, self.stop_string) = True, min(found)
            return (text + provisional)[:at]
        safe = len(text) if final else min(start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def _tidy(self, new: str, final: bool) -> tuple[str, str]:
        """The text that tidying is done with, and the end that later text may still change."""
        text = self._untidied + new
        cut = len(text)
        while not final and (space := text.rfind(" ", max(0, cut - _UNTIDY_REACH), cut)) >= 0:
            cut = space
        self._untidied = text[cut:]
        return _tidied(text[:cut]), _tidied(self._untidied)


def _tidied(text: str) -> str:
    if _ANY_UNTIDY.search(text):
        for untidy in _UNTIDY:
            text = text.replace(untidy, untidy.strip())
    return text


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
