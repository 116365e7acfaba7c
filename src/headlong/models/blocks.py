"""The parts of a block, from a checkpoint's weights."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Tensor
from headlong.checkpoint.weights import Weights
from headlong.models import operations as op


def renamed(weights: Weights, patterns: Mapping[str, str]) -> Weights:
    """Replaces each regular expression in turn."""

    def rename(name: str) -> str:
        for pattern, replacement in patterns.items():
            name = re.sub(pattern, replacement, name)
        return name

    return weights.renamed(rename)


def tied_pair(
    config: Config, weights: Weights, names: Sequence[str], width: int, usually_tied: bool = True
) -> list[Tensor]:
    """The embedding and the LM head."""
    tied = names if config.flag("tie_word_embeddings", usually_tied) else []
    return [weights.tied(name, tied, config.size("vocab_size"), width) for name in names]


def layer_norm(weights: Weights, name: str, width: int, epsilon: float) -> op.Norm:
    weight, bias = (weights.floats(f"{name}.{part}", width) for part in ("weight", "bias"))
    return op.Norm(weight, epsilon, bias)


def scaled(norm: op.Norm, factor: float) -> op.Norm:
    return replace(norm, weight=norm.weight * np.float32(factor))


def projection(
    weights: Weights,
    inputs: int,
    outputs: dict[str, int],
    *,
    norm: op.Norm | None = None,
    bias: bool = False,
    activation: op.Activation = "none",
    gated: bool = False,
) -> op.Projection:
    """The linear layers that `outputs` names, fused into one. A gated one may be stored fused."""
    matrices = tuple(weights.tensor(f"{name}.weight", n, inputs) for name, n in outputs.items())
    if gated and len(matrices) == 1:
        half = matrices[0].shape[0] // 2
        matrices = matrices[0].rows(slice(half)), matrices[0].rows(slice(half, None))
    biases = [weights.floats(f"{name}.bias", n) for name, n in outputs.items() if bias]
    return op.Projection(
        matrices, norm, np.concatenate(biases) if bias else None, activation, gated
    )
