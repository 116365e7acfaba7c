"""Architectures: one file for each, named after its `model_type`."""

from collections.abc import Callable
from typing import TypeAlias

from headlong.checkpoint.config import Config
from headlong.checkpoint.weights import Weights
from headlong.core.errors import HeadlongError, brief
from headlong.models import llama, t5
from headlong.models.operations import Architecture

Describe: TypeAlias = Callable[[Config, Weights], Architecture]

ARCHITECTURES: dict[str, Describe] = {"llama": llama.describe, "t5": t5.describe}


def find_architecture(config: Config) -> Describe:
    model_type = config.text("model_type")
    if model_type not in ARCHITECTURES:
        raise HeadlongError(
            f"The architecture {brief(model_type)} is not supported. Choose a model whose "
            f"model_type is one of: {', '.join(ARCHITECTURES)}."
        )
    if config.has("quantization_config"):
        raise HeadlongError(
            f"{config.where} describes a quantised model. Use the checkpoint it was made from."
        )
    return ARCHITECTURES[model_type]
