"""The target model: loaded to answer prompts, and described for the weights that it shares."""

import gc
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headlong.api.loading import load
from headlong.api.model import Model, runner_of
from headlong.api.placement import describe_checkpoint
from headlong.api.trained import find_weights
from headlong.checkpoint.files import find_config, locate
from headlong.checkpoint.opening import adapter_digest, open_checkpoint
from headlong.core.errors import HeadlongError, NotNativeError
from headlong.models import find_architecture
from headlong.models.design_files import TargetName, is_drafter
from headlong.models.operations import Architecture


@dataclass
class Teacher:
    model: Model
    architecture: Architecture
    name: TargetName
    # The digest of its LoRA adapter, which the fingerprint does not see.
    adapter: str | None = None
    # What its config calls it.
    classes: Sequence[str] = ()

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
    checkpoint = open_checkpoint(name, loading.get("revision"), loading.get("lora"))
    try:
        with checkpoint.naming_failures():
            find_architecture(checkpoint.config)  # Before any weights are fetched.
            architecture, _ = describe_checkpoint(checkpoint.config, checkpoint.weights())
    except NotNativeError as error:
        raise HeadlongError(f"{error} Trained drafters do not run on the torch back end.") from None
    model = load(name, device=answering_device(device), **loading)
    variants = runner_of(model).scheduler.backend.variants
    assert variants is not None
    adapter = adapter_digest(checkpoint.adapter_files) if checkpoint.adapter_files else None
    classes = checkpoint.config.values.get("architectures") or []
    return Teacher(model, architecture, TargetName(name, variants.fingerprint()), adapter, classes)
