"""The settings of config.json that many families share."""

from collections.abc import Collection

from headlong.checkpoint.config import Config
from headlong.core import checks
from headlong.core.errors import HeadlongError, NotNativeError, brief
from headlong.models import operations as op

# The native engine's limit on layers, on experts, on heads and on the size of a head.
MAX_EXTENT = 4096

_ACTIVATIONS: dict[str, op.Activation] = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_OLDER_LAYER_TYPES = {"attention": "full_attention", "mamba": "linear_attention"}


def unsupported(config: Config, setting: str) -> NotNativeError:
    return NotNativeError(f"The native engine lacks {setting}, which {config.where} sets.")


def activation_named(name: str, config: Config) -> op.Activation:
    if name not in _ACTIVATIONS:
        raise NotNativeError(
            f"The native engine lacks the activation {brief(name)} of {config.where}."
        )
    return _ACTIVATIONS[name]


def equal_heads(config: Config, key: str, width: int) -> op.AttentionHeads:
    """As many heads as `key` says, which divide the width among them."""
    count = config.size(key, high=MAX_EXTENT)
    if width % count or width // count > MAX_EXTENT:
        raise HeadlongError(f"{key!r} in {config.where} does not divide {width} into heads.")
    return op.AttentionHeads(count, count, width // count)


def divisor(config: Config, key: str, whole: int) -> int:
    count = config.size(key, high=MAX_EXTENT)
    if whole % count:
        raise HeadlongError(f"{key!r} in {config.where} does not divide {whole}.")
    return count


def optional_number(config: Config, key: str) -> float | None:
    return config.number(key) if config.has(key) else None


def integers(config: Config, key: str) -> list[int]:
    name = f"{key!r} in {config.where}"
    listed = checks.items(name, config.values.get(key) or [], "a list")
    return [checks.integer(f"Each entry of {name}", one) for one in listed]


def layer_types(config: Config, depth: int, known: Collection[str]) -> list[str]:
    listed = checks.items("layer_types", config.values["layer_types"], "a list")
    kinds = [_OLDER_LAYER_TYPES.get(kind, kind) for kind in map(str, listed)]
    if len(kinds) != depth or any(kind not in known for kind in kinds):
        raise HeadlongError(f"{config.where} needs a known entry of layer_types for each layer.")
    return kinds
