"""A model of transformers, with what the back end knows of it and the way in which it is called.

The model may be the user's own object, so nothing here leaves a trace on it.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.cache_utils import get_layer_types_and_kwargs

from headlong.backends.machine import usable_cores
from headlong.backends.torch.devices import is_out_of_memory
from headlong.core.errors import HeadlongError, first_line

# What transformers calls a layer that puts nothing in the cache.
_STATELESS_KIND = "dummy"
# Priors only: the cost curve learns the rest. A discrete GPU's pass is bound by launching kernels
# and by memory until it has dozens of rows.
_FREE_ROWS = {"cpu": 16.0, "mps": 16.0}
_FREE_ROWS_ELSEWHERE = 64.0


class TorchModel:
    def __init__(self, model: Any, threads: int | None = None) -> None:
        _refuse_overflow(model)
        self.model = model
        self.name: str = model.__class__.__name__
        self.has_encoder: bool = model.config.is_encoder_decoder
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.free_rows = _FREE_ROWS.get(self.device.type, _FREE_ROWS_ELSEWHERE)
        self.keywords = frozenset(inspect.signature(model.forward).parameters)
        # What the decoder's keywords start with.
        self.prefix = "decoder_" if self.has_encoder else ""
        self.takes_positions = f"{self.prefix}position_ids" in self.keywords
        self.text_config = model.config.get_text_config(decoder=True)
        try:
            self.vocabulary_size: int = self.text_config.vocab_size
            self.width: int = self.text_config.hidden_size
            kinds, settings = get_layer_types_and_kwargs(self.text_config)
        except (AttributeError, TypeError) as error:
            raise HeadlongError(
                f"The config of {self.name} does not describe a decoder of text as transformers' "
                f"own configs do: {first_line(error)}"
            ) from error
        self.pad_token: int | None = getattr(self.text_config, "pad_token_id", None)
        self.depth = len(kinds)
        # For each type of layer, the sizes of its layers' windows or chunks.
        self.windows: dict[str, set[int | None]] = {}
        for kind, setting in zip(kinds, settings, strict=False):
            if kind != _STATELESS_KIND:
                self.windows.setdefault(kind, set()).add(setting.get("sliding_window"))
        self._threads = threads
        self._cores = usable_cores()

    def decoder_weights(self) -> list[torch.Tensor]:
        """The weights that a pass of the decoder multiplies by."""
        decoder = self.model.get_decoder() if self.has_encoder else self.model
        tables = {m.weight for m in decoder.modules() if isinstance(m, torch.nn.Embedding)}
        head = self.model.get_output_embeddings()
        heads = set(head.parameters()) if isinstance(head, torch.nn.Module) else set()
        return list((set(decoder.parameters()) - tables) | heads)

    @contextmanager
    def running(self) -> Iterator[None]:
        """For one pass: no gradients, no dropout, and the threads that were asked for."""
        model = self.model
        if (model.device, model.dtype) != (self.device, self.dtype):
            raise HeadlongError(
                f"The model has been changed to {model.dtype} on {model.device} since "
                "headlong.load saw it. Load it again."
            )
        training = [m for m in model.modules() if m.training] if model.training else []
        usual_threads = torch.get_num_threads()
        # PyTorch counts the host's cores, whatever the container's quota.
        threads = self._threads or min(usual_threads, self._cores)
        try:
            for module in training:
                module.training = False
            if threads != usual_threads:
                torch.set_num_threads(threads)
            with torch.no_grad():
                yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise MemoryError from error
            raise
        finally:
            for module in training:
                module.training = True
            if threads != usual_threads:
                torch.set_num_threads(usual_threads)


def _refuse_overflow(model: Any) -> None:
    """T5 clamps what overflows in float16, so its logits would be finite and yet meaningless."""
    fragile = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, weight in model.named_parameters():
        if weight.dtype is torch.float16 and (found := fragile.intersection(name.split("."))):
            raise HeadlongError(
                f"The {found.pop()!r} layers of {model.__class__.__name__} overflow in float16, "
                "and this model has them in float16. Use bfloat16 or float32, or load it with "
                "from_pretrained(..., dtype=torch.float16), which keeps those layers in float32."
            )
