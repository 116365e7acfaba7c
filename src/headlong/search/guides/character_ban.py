"""Bans tokens by their characters, and gives their probability to the others."""

import re
from dataclasses import dataclass

import numpy as np

from headlong.core import checks
from headlong.core.batch import Floats, Tokens
from headlong.core.memo import Memo
from headlong.core.method import text_option
from headlong.kvcache.token_tree import Path
from headlong.search.context import RequestContext
from headlong.search.guides.base import Adjust, GuideMethod

_MAX_CHARACTERS = 1024


class _Banned(Memo[Tokens]):
    def __init__(self) -> None:
        super().__init__(16)


@dataclass(frozen=True)
class CharacterBan(GuideMethod):
    name = "gidle"
    summary = (
        "Bans the tokens that contain certain characters, and renormalises the rest, which changes "
        "the scores in a search. A character that is written byte by byte is not seen."
    )
    paper = (
        "Lee (2025), (G)I-DLE: Generative Inference via Distribution-preserving Logit Exclusion "
        "with KL Divergence Minimization for Constrained Decoding"
    )

    characters: str = text_option("", "The characters to ban, with ranges as in 0-9.")

    def start(self, context: RequestContext) -> Adjust:
        checks.integer("The length of gidle's characters", len(self.characters), 0, _MAX_CHARACTERS)
        banned = context.target.tenant_state.of(_Banned).get(
            self.characters, lambda: self._tokens(context)
        )

        def adjust(logits: Floats, path: Path) -> Floats:
            # A search rescales whatever its guides leave.
            logits[banned] = -np.inf
            return logits

        return adjust

    def _tokens(self, context: RequestContext) -> Tokens:
        if not (spans := re.findall("(.)(?:-(.))?", self.characters, re.DOTALL)):
            return np.zeros(0, np.intp)
        ranges = ("-".join(map(re.escape, sorted([a, b or a]))) for a, b in spans)
        pattern, vocabulary = re.compile(f"[{''.join(ranges)}]"), context.request.vocabulary

        def text(token: int) -> str:
            """Decoded alone, a word of some vocabularies loses the space before it."""
            return " " * vocabulary.spell(token).startswith(" ") + vocabulary.decode([token])

        tokens = range(context.target.backend.vocabulary_size)
        return np.flatnonzero([bool(pattern.search(text(token))) for token in tokens])
