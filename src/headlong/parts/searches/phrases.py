"""Beam search for an answer that has certain words and phrases."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from headlong.core import checks
from headlong.core.errors import HeadlongError, brief
from headlong.core.options import MOST_PHRASES, Options
from headlong.core.tree import Path
from headlong.parts.choosing import Top
from headlong.parts.kit import Kit
from headlong.parts.searches.beam import Beam, BeamSearch, Rule

# Scripts from here on put no space between words.
_UNSPACED = "\u0e00"


@dataclass(frozen=True)
class Allocating(BeamSearch):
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

    def rule(self, kit: Kit) -> Rule:
        options = kit.request.options
        texts = dict.fromkeys([*options.required_words, *translations(kit.desk.prompt, options)])
        checks.integer("The number of required phrases", len(texts), high=MOST_PHRASES)
        # A phrase within another comes with that one.
        texts = dict.fromkeys(t for t in texts if sum(f" {t} " in f" {u} " for u in texts) == 1)
        phrases = [_tokens(kit, text) for text in texts]
        if (needed := sum(map(len, phrases))) > kit.request.max_new_tokens:
            raise HeadlongError(f"The required words take {needed} tokens. Raise max_new_tokens.")
        return _Banks(kit, phrases) if phrases else Rule(kit)


def translations(prompt: str, options: Options) -> Iterator[str]:
    """Of the terms that the prompt has as whole words, in any case. A longer term goes first."""
    rest = " ".join(prompt.casefold().split())
    for term, translation in sorted(options.glossary, key=lambda pair: -len(pair[0])):
        if (term := term.casefold()) in rest:
            edges = (r"(?<!\w)", r"(?!\w)") if max(term) < _UNSPACED else ("", "")
            rest, count = re.subn(re.escape(term).join(edges), "\0", rest)
            yield from [translation][:count]


def _tokens(kit: Kit, text: str) -> Path:
    vocabulary, size = kit.request.vocabulary, kit.target.backend.vocabulary_size
    spaced = not vocabulary.starts_with_space and text[0] < _UNSPACED
    tokens = tuple(kit.desk.encode(" " * spaced + text))
    if vocabulary.decode(tokens).strip() != text or max(tokens) >= size:
        raise HeadlongError(f"This model's tokenizer cannot write {brief(text)}.")
    return tokens


class _Progress(NamedTuple):
    # The required tokens that the path has, with those of a phrase that it is in the middle of.
    met: int
    missing: tuple[Path, ...]
    # Whether it is the best child of its parent, or takes up a required token.
    offered: bool = True


class _Banks(Rule):
    by_cost_alone = False

    def __init__(self, kit: Kit, phrases: list[Path]) -> None:
        super().__init__(kit)
        self.also = list(dict.fromkeys(token for phrase in phrases for token in phrase))
        self.first = Beam(0.0, (), _Progress(0, tuple(phrases)))
        self._needed, self._stops = sum(map(len, phrases)), kit.desk.stops
        self._last = self.limit - bool(self.options.forced_eos_token_id)

    def children(self, beam: Beam, top: Top) -> list[Beam]:
        children: list[Beam] = []
        for token, logprob in top:
            path = (*beam.path, token)
            missing = tuple(one for one in beam.state.missing if path[-len(one) :] != one)
            begun = max((_begun(path, phrase) for phrase in missing), default=0)
            met = self._needed - sum(map(len, missing)) + begun
            ends = token in self.options.eos_token_id or (self.options.stop and self._stops(path))
            # It must still have room for all that it lacks.
            if not (missing and ends) and self._needed - met <= self._last - len(path):
                offered = (
                    not children or met > beam.state.met or (begun == 1 and met >= beam.state.met)
                )
                children.append(Beam(beam.cost - logprob, path, _Progress(met, missing, offered)))
        return children

    def select(self, candidates: Iterable[Beam]) -> list[Beam]:
        pool = [beam for at, beam in enumerate(candidates) if at < self.width or beam.state.offered]
        counts, banks = Counter(beam.state.met for beam in pool), self._needed + 1
        room = [self.width // banks] * banks
        room[-1] += self.width % banks
        # What a bank cannot fill goes to the next below, and from the lowest back to the top.
        for bank in [*reversed(range(banks))] * 2:
            spare = max(0, room[bank] - counts[bank])
            room[bank] -= spare
            room[bank - 1] += spare
        chosen = []
        for beam in pool:
            room[beam.state.met] -= 1
            chosen += [beam] * (room[beam.state.met] >= 0)
        return chosen


def _begun(path: Path, phrase: Path) -> int:
    return max(size for size in range(len(phrase)) if not size or path[-size:] == phrase[:size])
