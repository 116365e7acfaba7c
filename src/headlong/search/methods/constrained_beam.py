"""Beam search for an answer that has certain words and phrases."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from headlong.core import checks
from headlong.core.errors import HeadlongError, brief
from headlong.core.method import number_option
from headlong.core.option_checks import MAX_PHRASES
from headlong.core.options import Options
from headlong.kvcache.token_tree import Path
from headlong.sampling.selector import Top
from headlong.search.context import RequestContext
from headlong.search.methods.beam import Beam, BeamRule, BeamSearch

# Scripts from here on put no space between words.
_UNSPACED = "\u0e00"


@dataclass(frozen=True)
class DynamicBeamAllocation(BeamSearch):
    name = "dba"
    summary = (
        "Dynamic beam allocation, for required_words and a glossary: shares the beam among paths "
        "by how many required tokens they have, and lets only those with all of them end."
    )
    paper = (
        "Post and Vilar (2018), Fast Lexically Constrained Decoding with Dynamic Beam Allocation "
        "for Neural Machine Translation"
    )
    uses = (*BeamSearch.uses, "required_words", "glossary")

    margin: float = number_option(
        2.0,
        0,
        1e6,
        "Drops the paths whose log-probability is so far below a finished answer's. Otherwise one "
        "that may not end can go on with nonsense. The paper has 20.",
    )

    def rule(self, context: RequestContext) -> BeamRule:
        options = context.request.options
        required = map(_composed, options.required_words)
        texts = dict.fromkeys([*required, *translations(context.services.prompt, options)])
        checks.integer("The number of required phrases", len(texts), high=MAX_PHRASES)
        # A phrase within another comes with that one.
        texts = dict.fromkeys(t for t in texts if sum(f" {t} " in f" {u} " for u in texts) == 1)
        phrases = [_phrase(context, text) for text in texts]
        if (needed := sum(len(one.tokens) for one in phrases)) > context.request.max_new_tokens:
            raise HeadlongError(f"The required words take {needed} tokens. Raise max_new_tokens.")
        return _Banks(context, phrases, self.margin) if phrases else BeamRule(context)


def translations(prompt: str, options: Options) -> Iterator[str]:
    """Of the terms that the prompt has as whole words, in any case. A longer term goes first."""
    rest = " ".join(_composed(prompt).casefold().split())
    for term, translation in sorted(options.glossary, key=lambda pair: -len(pair[0])):
        if (term := _composed(term).casefold()) in rest:
            edges = (r"(?<!\w)", r"(?!\w)") if max(term) < _UNSPACED else ("", "")
            rest, count = re.subn(re.escape(term).join(edges), "\0", rest)
            yield from [_composed(translation)][:count]


def _composed(text: str) -> str:
    """Some programs save a letter and its accent apart, which looks the same."""
    return unicodedata.normalize("NFC", text)


class _Phrase(NamedTuple):
    text: str
    # Its tokens after a space, and those at the start or after punctuation.
    tokens: Path
    bare: Path


def _phrase(context: RequestContext, text: str) -> _Phrase:
    vocabulary, size = context.request.vocabulary, context.target.backend.vocabulary_size
    spaced = not vocabulary.starts_with_space and text[0] < _UNSPACED
    tokens, bare = (tuple(context.services.encode(space + text)) for space in (" " * spaced, ""))
    if vocabulary.decode(tokens).strip() != text or max(*tokens, *bare) >= size:
        raise HeadlongError(f"This model's tokenizer cannot write {brief(text)}.")
    return _Phrase(text, tokens, bare)


class _Progress(NamedTuple):
    # The required tokens that the path has, with those of a phrase that it is in the middle of.
    met: int
    missing: tuple[_Phrase, ...]
    # Whether it is the best child of its parent, or takes up a required token.
    offered: bool = True


class _Banks(BeamRule):
    by_cost_alone = False

    def __init__(self, context: RequestContext, phrases: list[_Phrase], margin: float) -> None:
        super().__init__(context)
        self.also = list(dict.fromkeys(t for one in phrases for t in (*one.tokens, *one.bare)))
        self.first = Beam(0.0, (), _Progress(0, tuple(phrases)))
        self._context, self._phrases, self._margin = context, phrases, margin
        self._needed = sum(len(phrase.tokens) for phrase in phrases)
        self._last = self.limit - bool(self.options.forced_eos_token_id)

    def children(self, beam: Beam, top: Top) -> list[Beam]:
        children: list[Beam] = []
        for token, logprob in top:
            path = (*beam.path, token)
            reached = {phrase: self._reached(path, phrase) for phrase in beam.state.missing}
            missing = tuple(one for one, count in reached.items() if count < len(one.tokens))
            begun = max((reached[phrase] for phrase in missing), default=0)
            met = self._needed - sum(len(phrase.tokens) for phrase in missing) + begun
            # It must still have tokens left for all that it lacks.
            fits = self._needed - met <= max(0, self._last - len(path))
            if fits and not self._fails(path, missing):
                offered = not children or met > beam.state.met or (begun and met == beam.state.met)
                state = _Progress(met, missing, bool(offered))
                children.append(Beam(beam.cost - logprob, path, state))
        return children

    def select(self, candidates: Iterable[Beam]) -> list[Beam]:
        pool = [beam for at, beam in enumerate(candidates) if at < self.width or beam.state.offered]
        counts, banks = Counter(beam.state.met for beam in pool), self._needed + 1
        quota = [self.width // banks] * banks
        quota[-1] += self.width % banks
        # What a bank cannot fill goes to the next below, and from the lowest back to the top.
        for bank in [*reversed(range(banks))] * 2:
            spare = max(0, quota[bank] - counts[bank])
            quota[bank] -= spare
            quota[bank - 1] += spare
        chosen = []
        for beam in pool:
            quota[beam.state.met] -= 1
            chosen += [beam] * (quota[beam.state.met] >= 0)
        return chosen

    def ceiling(self, finished: Sequence[Beam]) -> float:
        costs = sorted(beam.cost for beam in finished)[self.options.num_return_sequences - 1 :]
        return costs[0] + self._margin if costs else math.inf

    def _reached(self, path: Path, phrase: _Phrase) -> int:
        """How many of its tokens the end of the path matches."""
        whole, bare = len(phrase.tokens), len(phrase.bare)
        counts = [n for n in range(1, whole + 1) if path[-n:] == phrase.tokens[:n]]
        for n in range(1, bare + 1):
            if path[-n:] == phrase.bare[:n] and self._opens_word(path[:-n]):
                counts.append(max(0, whole - (bare - n)))
        return max(counts, default=0)

    def _opens_word(self, path: Path) -> bool:
        request = self._context.request
        before = path[-1:] or (request.prompt[-1:] if request.continues_prompt else ())
        return not request.vocabulary.decode(before)[-1:].isalnum()

    def _fails(self, path: Path, missing: tuple[_Phrase, ...]) -> bool:
        """Whether it ends without a phrase. A stop string may also cut one off again."""
        services = self._context.services
        if self.options.stop and services.stops(path):
            text = services.text(path)
            return bool(missing) or not all(one.text in text for one in self._phrases)
        return bool(missing) and path[-1] in self.options.eos_token_id
