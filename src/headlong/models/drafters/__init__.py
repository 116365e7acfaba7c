"""Drafters that read the target's hidden states, described from their checkpoints."""

from headlong.checkpoint.config import Config
from headlong.checkpoint.weights import Weights
from headlong.core.errors import HeadlongError, brief
from headlong.models.blocks import renamed
from headlong.models.drafters.config import DrafterConfig
from headlong.models.drafters.design import DraftTarget, FeatureDesign
from headlong.models.drafters.dflash import DFlash
from headlong.models.drafters.eagle3 import Eagle3
from headlong.models.drafters.eagle3_variants import Eagle3Variant
from headlong.models.drafters.gemma4_assistant import Gemma4Assistant
from headlong.models.drafters.mtp import describe_mtp

_KINDS = ("eagle3", "dflash", "dflash2", "dspark", "mtp", "gemma4_assistant")


def check_drafter(kind: str, config: Config, target: DraftTarget) -> DrafterConfig:
    """All that can be refused before any weights are fetched."""
    if kind not in _KINDS:
        raise HeadlongError(
            f"{target.name} is a drafter of the type {brief(kind)}. Headlong runs "
            f"{', '.join(_KINDS)}."
        )
    read = DrafterConfig.of(kind, config)
    read.check_fit(target)
    return read


def describe_drafter(config: DrafterConfig, weights: Weights, target: DraftTarget) -> FeatureDesign:
    if config.kind == "mtp":
        return describe_mtp(config.layers, weights, target)
    if config.kind == "gemma4_assistant":
        return Gemma4Assistant(config, weights, target).design()
    if config.kind != "eagle3":
        return DFlash(config, weights, target).design()
    family = Eagle3Variant if config.settings.has("variant") else Eagle3
    return family(config, renamed(weights, {r"^midlayer\.": "layers.0."}), target).design()
