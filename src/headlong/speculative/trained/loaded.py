"""A trained drafter, built for one target."""

from collections.abc import Mapping
from dataclasses import dataclass

from headlong.backends.base import DecoderVariant
from headlong.core.batch import Floats
from headlong.speculative.trained.rescoring import NgramRescorer

# How many tokens the transformer of a hybrid writes before its parallel heads.
SERIAL = 2
MAX_SPAN = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class LoadedDrafter:
    kind: str
    # How many tokens ahead it learned to guess.
    span: int
    # Its networks by name. They run on a branch of the target's sequence.
    runners: Mapping[str, DecoderVariant]
    masks: Floats | None
    ngrams: NgramRescorer

    @property
    def stepwise(self) -> DecoderVariant | None:
        """Its network, if that is a decoder like any other."""
        return self.runners.get("step")
