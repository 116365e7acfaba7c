"""Undoes what llama.cpp's converter did to a checkpoint's tensors. No block is requantized.

Each function changes the tensors in place, under their names in the file.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from operator import itemgetter

import numpy as np

from headlong.checkpoint.config import Config
from headlong.checkpoint.gguf.hyperparameters import stem_of
from headlong.checkpoint.tensors import Stored, Tensor, widen
from headlong.core.errors import HeadlongError

Tensors = dict[str, Tensor]


def separate_fused(tensors: Tensors, config: Config) -> None:
    """The converter may store neighbouring projections as one."""
    for name, tensor in _named(tensors, "ffn_gate_up_exps.weight"):
        half = _require(tensor, config, len(tensor.shape) == 3).shape[1] // 2
        _separate(tensors, name, config, {"ffn_gate_exps": half, "ffn_up_exps": half}, axis=1)
    if not config.has("linear_num_value_heads"):
        return
    heads = config.size("linear_num_value_heads")
    values = heads * config.size("linear_value_head_dim")
    for name, tensor in _named(tensors, "attn_qkv_gate.weight"):
        _separate(
            tensors, name, config, {"attn_qkv": tensor.shape[0] - values, "attn_gate": values}
        )
    for name, _ in _named(tensors, "ssm_beta_alpha.weight"):
        _separate(tensors, name, config, {"ssm_beta": heads, "ssm_alpha": heads})


def separate_attention(tensors: Tensors, config: Config) -> None:
    """What the converter's --fuse-qkv joined. A delta net's projection has the same name."""
    for name, tensor in _named(tensors, "attn_qkv.weight", "attn_qkv.bias"):
        layer = name.partition("attn_qkv")[0]
        if f"{layer}ssm_out.weight" in tensors:
            continue
        output = tensors.get(f"{layer}attn_output.weight", tensor)
        # Qwen3.5's queries come with their gates.
        queries = output.shape[-1] * (2 if config.has("linear_num_value_heads") else 1)
        keys = (tensor.shape[0] - queries) // 2
        _separate(tensors, name, config, {"attn_q": queries, "attn_k": keys, "attn_v": keys})


def halve_rotary_pairs(tensors: Tensors, config: Config) -> None:
    """llama.cpp rotates neighbours in a head, and transformers its first half with its second."""
    size = config.size("head_dim")
    for name, tensor in _named(
        tensors, *(f"attn_{p}.{k}" for p in "qk" for k in ("weight", "bias"))
    ):
        _require(tensor, config, size % 2 == 0 and tensor.shape[0] % size == 0)

        def halved(stored: Stored) -> Stored:
            order = np.arange(len(stored)).reshape(-1, size // 2, 2).swapaxes(1, 2)
            return stored.take(order.ravel(), axis=0)

        tensors[name] = tensor.derived(tensor.shape, halved)


def subtract_one_from_norms(tensors: Tensors, _: Config) -> None:
    for name, tensor in tensors.items():
        if name.endswith("norm.weight") and not name.endswith("ssm_norm.weight"):
            tensors[name] = tensor.derived(tensor.shape, lambda stored: widen(stored) - 1, "F32")


def restore_recurrent(tensors: Tensors, config: Config) -> None:
    """Convolutions lost an axis, vectors gained one, and A_log became -exp(A_log)."""
    for name, tensor in _named(tensors, "ssm_conv1d.weight", "shortconv.conv.weight"):
        channels, taps = _require(tensor, config, len(tensor.shape) == 2).shape
        tensors[name] = _reshaped(tensor, (channels, 1, taps))
    for name, tensor in _named(tensors, "ssm_a", "ssm_d", "ssm_norm.weight"):
        change = _log_of_negative if name.endswith("ssm_a") else widen
        tensors[name] = _reshaped(tensor, (int(np.prod(tensor.shape)),), change)
    for name, tensor in _named(tensors, "ffn_gate_inp_shexp.weight"):
        tensors[name] = _reshaped(tensor, (1, int(np.prod(tensor.shape))))


def _log_of_negative(stored: Stored) -> Stored:
    with np.errstate(all="ignore"):
        return np.log(-widen(stored).astype(np.float64)).astype(np.float32)


def _reshaped(
    tensor: Tensor, shape: tuple[int, ...], change: Callable[[Stored], Stored] = widen
) -> Tensor:
    return tensor.derived(shape, lambda stored: change(stored).reshape(shape), "F32")


def _named(tensors: Tensors, *stems: str) -> Iterator[tuple[str, Tensor]]:
    return ((name, tensor) for name, tensor in list(tensors.items()) if stem_of(name) in stems)


def _separate(
    tensors: Tensors, name: str, config: Config, outputs: Mapping[str, int], axis: int = 0
) -> None:
    fused, sizes = tensors.pop(name), outputs.values()
    _require(fused, config, min(sizes) > 0 and sum(sizes) == fused.shape[axis])
    for (part, size), end in zip(outputs.items(), accumulate(sizes), strict=True):
        new = name.replace(stem_of(name).partition(".")[0], part)
        shape = (*fused.shape[:axis], size, *fused.shape[axis + 1 :])
        rows = fused.derived(shape, itemgetter((*[slice(None)] * axis, slice(end - size, end))))
        tensors[new] = Tensor(new, rows.dtype, rows.source, rows.release)


def _require(tensor: Tensor, config: Config, fits: bool) -> Tensor:
    if not fits:
        raise HeadlongError(
            f"The tensor {tensor.name} has the shape {tensor.shape}, which does not fit the "
            f"settings of {config.where}."
        )
    return tensor
