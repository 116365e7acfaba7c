"""The stored form of the filter that the unmasking rule learn2pd uses."""

import json
from collections.abc import Sequence

import numpy as np
from safetensors.numpy import save

from headlong.checkpoint.config import Config
from headlong.checkpoint.files import locate
from headlong.checkpoint.weights import Weights
from headlong.core.batch import Floats
from headlong.core.errors import HeadlongError

FORMAT, FORMAT_VERSION = "headlong-filter", 1
_NAMES = ("first.weight", "first.bias", "second.weight", "second.bias")


def filter_files(tensors: Sequence[Floats]) -> tuple[bytes, str]:
    """Its weights and its config."""
    hidden, block = tensors[0].shape
    config = {"format": FORMAT, "format_version": FORMAT_VERSION, "block": block, "hidden": hidden}
    named = {name: np.ascontiguousarray(one) for name, one in zip(_NAMES, tensors, strict=True)}
    return save(named), json.dumps(config, indent=2)


def read_filter(name: str) -> list[Floats]:
    files = locate(name, None)
    path = files.find("config.json")
    if path is None or (config := Config.read(path)).values.get("format") != FORMAT:
        raise HeadlongError(
            f"{files.name} is no filter. Make one with headlong train --kind filter."
        )
    if config.size("format_version") > FORMAT_VERSION:
        raise HeadlongError(f"A later release of Headlong wrote {files.name}. Upgrade to read it.")
    block, hidden, weights = config.size("block"), config.size("hidden"), Weights.read(files)
    shapes = (hidden, block), (hidden,), (block, hidden), (block,)
    return [weights.floats(name, *shape).copy() for name, shape in zip(_NAMES, shapes, strict=True)]
