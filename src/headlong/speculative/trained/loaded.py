"""A trained drafter, built for one target."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from headlong.backends.draft_heads import DraftHead
from headlong.core.batch import Floats, Tokens
from headlong.models.drafters.design import ConfidenceHead, Rescoring
from headlong.speculative.trained.rescoring import NgramRescorer

# How many tokens the transformer of a hybrid writes before its parallel heads.
SERIAL = 2


@dataclass(frozen=True, eq=False, kw_only=True)
class LoadedDrafter:
    kind: str
    # How many tokens ahead it learned to guess.
    span: int
    runners: Mapping[str, DraftHead]
    # What it adds to each slot of the target's KV cache.
    slot_bytes: int = 0

    @property
    def stepwise(self) -> DraftHead | None:
        """Its network, if that is a decoder like any other."""
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class LoadedCacheDrafter(LoadedDrafter):
    """Its networks run on a branch of the target's sequence."""

    masks: Floats | None
    ngrams: NgramRescorer

    @property
    def stepwise(self) -> DraftHead | None:
        return self.runners.get("step")


@dataclass(frozen=True, eq=False, kw_only=True)
class LoadedFeatureDrafter(LoadedDrafter):
    """It reads the target's hidden states. FeatureDesign explains its fields."""

    aux_layers: tuple[int, ...]
    window: int | None
    # Whether it attends to the target's own keys, and without a window.
    reads_all_keys: bool = False
    block_size: int
    mask_token: int
    rescoring: Rescoring | None
    confidence: ConfidenceHead | None
    vocabulary_size: int
    # Each token's row of the LM head, unless that is its id.
    head_rows: Tokens | None
    # Stands for it in the prefix cache, which must not keep it in memory.
    key: object = field(default_factory=object)


@dataclass(frozen=True)
class OwnDrafter:
    """The multi-token prediction head that came with the target, if one did."""

    loaded: LoadedFeatureDrafter | None = None
