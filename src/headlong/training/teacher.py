"""The target model: loaded to answer prompts, and described for the weights that it shares."""

import gc
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headlong.api.loading import load
from headlong.api.model import Model, runner_of
from headlong.api.trained import find_weights
from headlong.checkpoint.files import find_config, locate, model_config
from headlong.checkpoint.weights import Weights
from headlong.core.errors import HeadlongError, NotNativeError
from headlong.models import find_architecture
from headlong.models.design_files import TargetName, is_drafter
from headlong.models.operations import Architecture


@dataclass
class Teacher:
    model: Model
    architecture: Architecture
    name: TargetName

    def drafter_weights(self, name: str) -> Path:
        files = locate(name, None)
        if (config := find_config(files, "config.json")) is None or not is_drafter(config):
            raise HeadlongError(f"{files.name} is no drafter that headlong train made.")
        return find_weights(files, config, self.name.fingerprint)

    def unload(self) -> None:
        """Once it has answered, training needs its memory."""
        del self.model
        gc.collect()


def answering_device(training_device: str) -> str:
    """Only the first process answers. Unlike "cuda", "auto" never means the torch back end."""
    first = os.environ.get("RANK", "0") == "0"
    return "auto" if first and training_device in ("auto", "cuda") else "cpu"


def load_teacher(name: str, loading: Mapping[str, Any], device: str = "cpu") -> Teacher:
    """`device` is the one that trains."""
    files = locate(name, loading.get("revision"))
    config = model_config(files)
    try:
        architecture = find_architecture(config)(config, Weights.read(files))
    except NotNativeError as error:
        raise HeadlongError(f"{error} Trained drafters do not run on the torch back end.") from None
    model = load(name, device=answering_device(device), **loading)
    variants = runner_of(model).scheduler.backend.variants
    assert variants is not None
    return Teacher(model, architecture, TargetName(name, variants.fingerprint()))
