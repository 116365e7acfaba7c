"""JSON schemas, regular expressions and grammars, compiled for a tokenizer by llguidance."""

import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import llguidance
import numpy as np
import numpy.typing as npt
from llguidance.gbnf_to_lark import any_to_lark

from headlong.core.errors import HeadlongError
from headlong.core.memo import Memo
from headlong.core.options import Options
from headlong.core.request import ONE_LINE_JSON, shared_length
from headlong.tokenizer.base import Tokenizer

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_KEPT_VOCABULARIES = 4
_MAX_TOKEN_LENGTH = 32
# Several times what the deepest grammar within our limit of length takes.
_STACK_BYTES = 2**28
_sizing_stacks = threading.Lock()


class GrammarMatcher:
    """Follows whichever answer it is asked about, by rolling back to where that one differs."""

    def __init__(self, start: llguidance.LLMatcher, vocabulary_size: int, skipped: int) -> None:
        self._start, self._state = start, start.deep_copy()
        self._vocabulary_size, self._skipped = vocabulary_size, skipped
        self._consumed: list[int] = []

    def fresh(self) -> "GrammarMatcher":
        return GrammarMatcher(self._start, self._vocabulary_size, self._skipped)

    def allowed(self, answer: Sequence[int]) -> npt.NDArray[np.bool_]:
        if len(answer) < self._skipped:
            return np.ones(self._vocabulary_size, bool)
        bits = self._state.compute_bitmask() if self.permits(answer) else b""
        mask = np.frombuffer(b"" if self._state.is_error() else bits, np.uint8)
        if not mask.size:
            return np.zeros(self._vocabulary_size, bool)
        return np.unpackbits(mask, count=self._vocabulary_size, bitorder="little").view(bool)

    def forced(self, answer: Sequence[int]) -> list[int]:
        reached = len(answer) >= self._skipped and self.permits(answer)
        return self._state.compute_ff_tokens() if reached else []

    @property
    def failure(self) -> str:
        return _cause(self._state.get_error())

    def permits(self, answer: Sequence[int]) -> bool:
        """Also moves the matcher to the end of the answer."""
        tokens = list(answer[self._skipped :])
        kept = len(self._consumed)
        if tokens[:kept] != self._consumed:
            kept = shared_length(self._consumed, tokens)
            # A grammar with stop words cannot roll back, and no state recovers from an error.
            if not self._state.rollback(len(self._consumed) - kept):
                self._state, kept = self._start.deep_copy(), 0
        self._consumed = tokens[: kept + self._state.try_consume_tokens(tokens[kept:])]
        return len(self._consumed) == len(tokens)


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int) -> None:
        self._tokenizer, self._vocabulary_size = tokenizer, vocabulary_size
        self._vocabularies = Memo[llguidance.LLTokenizer](_KEPT_VOCABULARIES)

    def compile(
        self,
        options: Options,
        starts_text: bool,
        skipped: int,
        message: str | None = None,
        markers: tuple[int, ...] = (),
    ) -> GrammarMatcher:
        """The first `skipped` tokens of the answer are not the grammar's.

        `message` is a grammar in Lark, around the options' own as `@body`. It names the tokens
        of `markers` by their ids, and no text matches them.
        """
        if not (ends := options.eos_token_id):
            raise HeadlongError("A constraint needs an end token. Set eos_token_id.")
        # Such a vocabulary writes a space before the first word, which is not part of the text.
        if message is None and starts_text and self._tokenizer.starts_with_space:
            message = 'start: " " @body'
        grammars = [{"lark_grammar": message}] if message else []
        if options.constraints:
            grammars.append(_definition(options) | {"name": "body"})
        name = " or ".join([*options.constraints, *["A schema in tools"] * bool(options.tools)])
        vocabulary = self._vocabularies.get(
            (ends, markers), lambda: self._vocabulary(ends, markers)
        )
        definition = json.dumps({"grammars": grammars})
        start = _on_a_deep_stack(
            lambda: llguidance.LLMatcher(vocabulary, definition, log_level=0, limits=_LIMITS)
        )
        # Some grammars show their cost only at the first token. Others must not wait for it.
        trial = GrammarMatcher(start, self._vocabulary_size, 0)
        trial.fresh().forced([])
        if not (trial := trial.fresh()).allowed([]).any() and trial.failure:
            raise HeadlongError(f"{name} cannot be used: {trial.failure}")
        return GrammarMatcher(start, self._vocabulary_size, skipped)

    def _vocabulary(self, ends: Sequence[int], markers: Sequence[int]) -> llguidance.LLTokenizer:
        tokenizer, ids = self._tokenizer, range(self._vocabulary_size)
        special = {*ends, *markers, *tokenizer.special_tokens}
        tokens = [tokenizer.token_bytes(token) for token in ids]
        special.update(token for token in ids if not tokens[token])
        spelled = _GrammarVocabulary(
            tokenizer,
            [piece or b"<%d>" % token for token, piece in enumerate(tokens)],
            [token for token in special if token in ids],
            ends[0],
        )
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(spelled), eos_token=list(ends))


@dataclass(frozen=True)
class _GrammarVocabulary:
    """What llguidance wants to know of a tokenizer."""

    tokenizer: Tokenizer
    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        """The text goes on from earlier text, so no space may be put before it."""
        tokens = self.tokenizer.encode_answer(text.decode())
        if not self._spell(tokens, text):
            tokens = self.tokenizer.split(text.decode())
        return tokens if self._spell(tokens, text) else self._longest_first(text)

    def _spell(self, tokens: list[int], text: bytes) -> bool:
        usable = all(t < len(self.tokens) and t not in self.special_token_ids for t in tokens)
        return usable and b"".join(self.tokens[token] for token in tokens) == text

    def _longest_first(self, text: bytes) -> list[int]:
        ids, tokens = self._ids, []
        sizes = range(_MAX_TOKEN_LENGTH, 0, -1)
        while text and (piece := next((text[:n] for n in sizes if text[:n] in ids), None)):
            tokens.append(ids[piece])
            text = text[len(piece) :]
        return tokens

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        special = set(self.special_token_ids)
        return {piece: token for token, piece in enumerate(self.tokens) if token not in special}


def _on_a_deep_stack(work: Callable[[], llguidance.LLMatcher]) -> llguidance.LLMatcher:
    """The compiler recurses along a chain of rules, and to run out of stack ends the process."""
    with ThreadPoolExecutor(1) as pool:
        with _sizing_stacks:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                done = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return done.result()


def _definition(options: Options) -> dict[str, Any]:
    """The constraint in llguidance's own form."""
    (name,) = options.constraints
    try:
        if options.regex is not None:
            whole = llguidance.LLMatcher.grammar_from_regex(options.regex)
        elif options.json_schema is not None:
            whole = llguidance.LLMatcher.grammar_from_json_schema(
                options.json_schema, ONE_LINE_JSON
            )
        else:
            return {"lark_grammar": any_to_lark(options.grammar or "")}
    except Exception as error:  # The converter from GBNF raises all kinds.
        raise HeadlongError(f"{name} cannot be used: {_cause(str(error))}") from None
    body: dict[str, Any] = json.loads(whole)["grammars"][0]
    return body


def _cause(message: str) -> str:
    return " ".join(message.split())[:300]
