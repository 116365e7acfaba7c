"""A trained drafter, built for one target."""

from collections.abc import Mapping
from dataclasses import dataclass

from headlong.core.backend import Variant
from headlong.core.batch import Floats
from headlong.speculative.trained.rescoring import Ngrams

# How many tokens the transformer of a hybrid writes before its parallel heads.
SERIAL = 2
MOST_SPAN = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class Trained:
    kind: str
    # How many tokens ahead it learned to guess.
    span: int
    # Its networks by name. They run on a branch of the target's sequence.
    stacks: Mapping[str, Variant]
    masks: Floats | None
    ngrams: Ngrams

    @property
    def stepwise(self) -> Variant | None:
        """Its network, if that is a decoder like any other."""
        return self.stacks.get("step")
