"""Merges a LoRA adapter into a model of transformers, as it is merged for our own kernels."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from headlong.backends.torch.devices import is_out_of_memory
from headlong.checkpoint.lora import AdaptedWeights, Adapter
from headlong.checkpoint.tensors import Tensor, from_torch, widen
from headlong.checkpoint.weights import Weights
from headlong.core.errors import HeadlongError


def load_adapted(
    load: Callable[[torch.device], Any], adapter: Adapter, device: torch.device
) -> tuple[Any, list[str]]:
    """The model, and what users should know of its adapter."""
    model = load(torch.device("cpu"))
    notices = _merge(model, adapter)
    try:
        return model.to(device), notices
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise MemoryError from error
        raise


def _merge(model: Any, adapter: Adapter) -> list[str]:
    if getattr(model, "is_quantized", False):
        raise HeadlongError(
            f"Cannot merge the adapter {adapter.name} into weights that transformers keeps "
            "quantized. Load the checkpoint that they were made from."
        )
    own: dict[str, Tensor] = {}
    groups: defaultdict[int, list[str]] = defaultdict(list)
    for name, value in model.state_dict(keep_vars=True).items():
        group = groups[id(value)]
        own[name] = own[group[0]] if group else from_torch(name, value)
        group.append(name)
    weights = AdaptedWeights(Weights(type(model).__name__, own), adapter)
    if adapter.vocabulary not in (None, adapter.base_vocabulary):
        model.resize_token_embeddings(adapter.vocabulary, mean_resizing=False)
    state = model.state_dict(keep_vars=True)
    for group in filter(weights.changes_any, groups.values()):
        value = state[group[0]]
        if len(group) == 1:
            value.data.copy_(_values(weights.tensor(group[0], *value.shape)))
            continue
        # The adapter may change tied weights in different ways.
        made: dict[Tensor, torch.nn.Parameter] = {}
        for name in group:
            if (merged := weights.tied(name, group, *value.shape)) not in made:
                made[merged] = torch.nn.Parameter(_values(merged).to(value.dtype), False)
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, made[merged])
    return weights.finish()


def _values(tensor: Tensor) -> torch.Tensor:
    return torch.from_numpy(widen(tensor.stored))
