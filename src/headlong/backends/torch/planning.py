"""The size of a model of transformers, from a copy on the meta device, which has no memory."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch

from headlong.backends.machine import available_memory, usable_memory
from headlong.backends.torch.pretrained import DTYPES, LOADING, class_and_config, require_loadable
from headlong.checkpoint.config import Config
from headlong.checkpoint.files import Files
from headlong.core.errors import HeadlongError, first_line
from headlong.core.precision import Precision


class TorchPlan(NamedTuple):
    model: Any
    weight_bytes: int
    # None where only a real pass can tell.
    slot_bytes: int | None
    free_bytes: int
    usable_bytes: int


def plan_on_torch(
    files: Files, config: Config, precision: Precision, device: torch.device, trusted: bool
) -> TorchPlan:
    require_loadable(files, config, trusted)
    try:
        kind, settings, _ = class_and_config(files, config, trusted)
        # The other kinds of attention look at their masks' values.
        with LOADING(), torch.device("meta"):
            model = kind.from_config(
                settings,
                dtype=DTYPES[precision],
                trust_remote_code=trusted,
                attn_implementation="eager",
            )
    except Exception as error:  # transformers and the checkpoint's code may fail in any way.
        raise HeadlongError(f"transformers cannot load {files.name}: {first_line(error)}") from None
    memory = available_memory(), usable_memory()
    if device.type == "cuda":
        memory = torch.cuda.mem_get_info(device)
    weights = sum(weight.nbytes for weight in model.parameters())
    return TorchPlan(model, weights, _slot_bytes(model), *memory)


def _slot_bytes(model: Any) -> int | None:
    token = torch.zeros(1, 1, dtype=torch.long, device="meta")
    decoding = {"decoder_input_ids": token} if model.config.is_encoder_decoder else {}
    # Whatever looks at a value fails on the meta device.
    with suppress(Exception), torch.no_grad():
        cache = model.eval()(input_ids=token, use_cache=True, **decoding).past_key_values
        layers = getattr(cache, "self_attention_cache", cache).layers
        kept = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        return sum(tensor.nbytes for tensor in kept if tensor is not None)
    return None
