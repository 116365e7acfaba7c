"""A user's model object: what it is, and whether the native engine may stand in for it."""

from collections.abc import Hashable
from typing import Any

import torch
import transformers

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Tensor, from_torch
from headlong.checkpoint.weights import Weights
from headlong.core.errors import HeadlongError, NotNativeError

_STOCK_MODULES = (
    "transformers.models.",
    "transformers.activations",
    "transformers.pytorch_utils",
    "torch.nn.modules.",
)
_SAMPLED_VALUES = 16


def unwrap(model: Any) -> Any:
    """The model of transformers inside the wrappers of torch.compile and PEFT."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, transformers.PreTrainedModel) and hasattr(model, "get_base_model"):
        # Most adapters live in the layers of the base model. Learned prompts live in the wrapper.
        if model.active_peft_config.is_prompt_learning:
            raise HeadlongError("Adapters that learn a prompt or a prefix are not supported.")
        model = model.get_base_model()
    if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise HeadlongError(
            f"{type(model).__name__} is not a model of transformers that generates text. Load it "
            "with AutoModelForCausalLM or AutoModelForSeq2SeqLM."
        )
    if model.device.type == "meta":
        raise HeadlongError("The model is on the meta device, so it has no weights to run.")
    return model


def config_of(model: Any) -> Config:
    return Config(model.config.to_dict(), "the model's config")


def generation_config_of(model: Any) -> Config:
    return Config(model.generation_config.to_diff_dict(), "the model's generation_config")


def weights_of(model: Any) -> Weights:
    """Views of the model's memory, or copies from a GPU. Tied weights are one tensor."""
    views: dict[Hashable, Tensor] = {}
    tensors = {}
    for name, value in model.state_dict().items():
        if (key := (value.data_ptr(), value.shape, value.stride())) not in views:
            views[key] = from_torch(name, value.cpu())
        tensors[name] = views[key]
    return Weights(model.__class__.__name__, tensors)


def require_stock(model: Any) -> None:
    """Raises if the model may do more than its config and its weights tell."""
    if change := _first_change(model):
        raise NotNativeError(f"The native engine cannot stand in for a model {change}.")


def _first_change(model: Any) -> str | None:
    device = model.device
    if torch.is_autocast_enabled(device.type):
        return "under autocast"
    for name, module in model.named_modules():
        kind, where = type(module), f"in {name}" if name else "at its top"
        if not kind.__module__.startswith(_STOCK_MODULES):
            return f"with a {kind.__name__} {where}"
        if "forward" in vars(module):
            return f"with a forward method of its own {where}"
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        # transformers leaves idle hooks behind, once it has been asked for hidden states.
        if any(
            getattr(h, "__module__", "") != "transformers.utils.output_capturing" for h in hooks
        ):
            return f"with a hook {where}"
        for weight in module.parameters(recurse=False):
            if weight.device != device or device.type not in ("cpu", "cuda"):
                return f"on {weight.device}"
            if type(weight) is not torch.nn.Parameter or weight.dtype.itemsize not in (2, 4):
                return f"with weights of another type {where}"
    return None


def fingerprint(model: Any, with_values: bool) -> Hashable:
    """Changes when the model does.

    PyTorch counts the changes to a tensor, except those through its `.data`, as in merging an
    adapter. A few of each tensor's values give those away, unless only a part of it changed.
    """
    marks: list[Hashable] = [repr(vars(model.config)), torch.is_autocast_enabled(model.device.type)]
    for module in model.modules():
        hooks = (*module._forward_hooks, *module._forward_pre_hooks)
        marks.append((id(module), id(vars(module).get("forward")), hooks))
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is None:
                continue
            marks.append((tensor.device, tensor.dtype, tensor.shape))
            if with_values:
                version = 0 if tensor.is_inference() else tensor._version
                values = tensor.detach().flatten()[:: tensor.numel() // _SAMPLED_VALUES + 1]
                marks.append((tensor.data_ptr(), version, *values.tolist()))
    return tuple(marks)
