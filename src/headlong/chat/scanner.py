"""Reads a text that is still arriving. A reader is a generator, and yields when it needs more."""

from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeAlias, TypeVar

from headlong.tokenizer.detokenizer import start_of_partial

Value = TypeVar("Value")
Reading: TypeAlias = Generator[None, None, Value]
Emit: TypeAlias = Callable[[str], object]

_FIRST_SURROGATE = 0xD800


class MalformedCallError(Exception):
    """What began as a tool call is none, or has been cut off."""


class Scanner:
    """A marker that is a token arrives as its stand-in, a surrogate, which no decoded text holds.

    So the same characters, spelled with other tokens, stay text.
    """

    def __init__(self, token_markers: Iterable[str]) -> None:
        self.stand_ins = {
            one: chr(code) for code, one in enumerate(token_markers, _FIRST_SURROGATE)
        }
        self._spellings = {ord(stand_in): one for one, stand_in in self.stand_ins.items()}
        self.marked = lru_cache(None)(self._marked)
        self.unread = ""
        # Whether the text is all there; ended by other than the model; and by the token limit.
        self.ended = self.cut_off = self.at_limit = False
        # What has been read since somebody last cleared this.
        self.passed: list[str] = []

    def _marked(self, text: str) -> str:
        for marker, stand_in in self.stand_ins.items():
            text = text.replace(marker, stand_in)
        return text

    def at(self, *texts: str) -> Reading[str]:
        """The first of these that comes next, or nothing."""
        while True:
            for text in filter(None, texts):
                if self.unread.startswith(marked := self.marked(text)):
                    return text
                if marked.startswith(self.unread) and not self.ended:
                    break
            else:
                return ""
            yield

    def take(self, *texts: str) -> Reading[str]:
        found = yield from self.at(*texts)
        self._pass(len(self.marked(found)))
        return found

    def expect(self, *texts: str) -> Reading[str]:
        """After any white space."""
        yield from self.spaces()
        if not (found := (yield from self.take(*texts))):
            raise MalformedCallError
        return found

    def at_end(self) -> Reading[bool]:
        while not (self.unread or self.ended):
            yield
        return not self.unread

    def character(self) -> Reading[str]:
        if (yield from self.at_end()):
            raise MalformedCallError
        return self._pass(1)

    def spaces(self, which: str = " \t\r\n") -> Reading[str]:
        found = ""
        while not (yield from self.at_end()) and self.unread[0] in which:
            found += self._pass(1)
        return found

    def until(self, emit: Emit, *stops: str) -> Reading[str]:
        """Emits the text before the first stop, and returns that, unread; at the end, nothing."""
        marked = {self.marked(stop): stop for stop in stops if stop}
        while True:
            text = self.unread
            whole = [(at, stop) for one, stop in marked.items() if (at := text.find(one)) >= 0]
            partial = [start_of_partial(text, one) for one in marked if not self.ended]
            at, stop = min([*whole, *((at, "") for at in (*partial, len(text)))])
            if at:
                emit(self._pass(at))
            if stop or self.ended:
                return stop
            yield

    def before(self, *stops: str) -> Reading[str]:
        """The text before the first stop, which stays unread."""
        pieces: list[str] = []
        if not (yield from self.until(pieces.append, *stops)):
            raise MalformedCallError
        return "".join(pieces)

    def _pass(self, length: int) -> str:
        text, self.unread = self.unread[:length].translate(self._spellings), self.unread[length:]
        self.passed.append(text)
        return text
