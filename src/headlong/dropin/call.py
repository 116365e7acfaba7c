"""One call of `generate`: whether Headlong can answer it, and the way back to transformers."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers.integrations
from transformers.generation.configuration_utils import GenerationMode
from transformers.generation.utils import GENERATION_MODES_MAPPING, GenerationMixin

from headlong.core.errors import HeadlongError
from headlong.dropin.arguments import Withheld

# What `generate` makes by itself, and a caller might also give it, with another meaning.
_MADE_BY_GENERATE = {"cache", "encoder_outputs", "position_ids"}
_HARMLESS = {"attention_mask", "logits_to_keep", "use_cache"}


class UnfitError(Exception):
    """Says why a call must go to transformers' own loop."""


@dataclass(frozen=True)
class Call:
    model: Any
    # The decoder's prompts, one for each sequence to return.
    input_ids: torch.Tensor
    # The model's main input, once for each prompt. For a seq2seq model it is the source.
    inputs_tensor: torch.Tensor
    processors: Any
    criteria: Any
    config: Any
    model_kwargs: dict[str, Any]
    withheld: Withheld

    @property
    def has_encoder(self) -> bool:
        return bool(self.model.config.is_encoder_decoder)

    @property
    def has_16_bits(self) -> bool:
        return bool(self.model.dtype.itemsize == 2)

    @property
    def max_new_tokens(self) -> int:
        return int(self.criteria.max_length) - self.input_ids.shape[1]

    def wants(self, output: str) -> bool:
        return bool(
            self.config.return_dict_in_generate and getattr(self.config, f"output_{output}")
        )

    def require_fit(self) -> None:
        if (mode := self._mode()) not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            raise UnfitError(f"It asks for {mode.value.replace('_', ' ')}.")
        if type(self.model)._sample is not GenerationMixin._sample:
            raise UnfitError("The model has a decoding loop of its own.")
        if self.wants("attentions") or self.wants("hidden_states"):
            raise UnfitError("It asks for attentions or hidden states.")
        if self.withheld.arguments.get("synced_gpus") or _is_sharded(self.model):
            raise UnfitError("The model runs in step with other processes.")
        if any(module.training for module in self.model.modules()):
            raise UnfitError("The model is in training mode: call model.eval() first.")
        inputs = {name for name, value in self.model_kwargs.items() if not _is_empty(value)}
        made = _MADE_BY_GENERATE - self.withheld.given
        if others := sorted(inputs - _HARMLESS - made):
            raise UnfitError(f"It gives the model {', '.join(others)}.")
        if self.inputs_tensor.is_floating_point() or self.inputs_tensor.ndim != 2:
            raise UnfitError("Its input is not token ids.")
        if self.config.cache_implementation in ("quantized", "offloaded", "offloaded_static"):
            raise UnfitError(f"It asks for a cache that is {self.config.cache_implementation}.")
        if self.criteria.max_length is None or self.max_new_tokens < 1:
            raise UnfitError("It leaves no room for new tokens, or sets no limit on them.")

    def require_float32(self) -> None:
        """For the native engine. An answer that is half in 16 bits would be nobody's."""
        if not self.has_16_bits:
            return
        if self.config.guidance_scale not in (None, 1):
            raise UnfitError("Its guidance_scale runs the model itself.")
        if self.config.token_healing:
            raise UnfitError("Its token_healing runs the model itself.")

    def unpadded_inputs(self) -> list[list[int]]:
        """For each sequence to return: its source, or else its prompt."""
        tokens = self.input_ids
        if self.has_encoder:
            tokens = self.inputs_tensor.repeat_interleave(self.copies, dim=0)
        rows: list[list[int]] = tokens.tolist()
        if (mask := self.model_kwargs.get("attention_mask")) is None:
            return rows
        # Only padding on that side leaves every token's position as it is without the padding.
        side = "right" if self.has_encoder else "left"
        inputs = []
        for row, marks in zip(rows, mask.bool().tolist(), strict=True):
            if (
                len(marks) != len(row)
                or not any(marks)
                or marks != sorted(marks, reverse=self.has_encoder)
            ):
                raise UnfitError(f"Its attention_mask hides more than padding on the {side}.")
            inputs.append([token for token, mark in zip(row, marks, strict=True) if mark])
        return inputs

    @property
    def copies(self) -> int:
        """How many sequences each prompt gets."""
        return len(self.input_ids) // len(self.inputs_tensor)

    def hand_over(self) -> Any:
        mode = self._mode()
        loop = getattr(type(self.model), GENERATION_MODES_MAPPING[mode], None)
        if loop is None:
            raise HeadlongError(
                f"transformers fetches {mode.value.replace('_', ' ')} from the hub, and only "
                "without custom_generate: leave that out."
            )
        withheld = self.withheld.arguments | {"inputs_tensor": self.inputs_tensor}
        taken = inspect.signature(loop).parameters
        return loop(
            self.model,
            self.input_ids,
            logits_processor=self.processors,
            stopping_criteria=self.criteria,
            generation_config=self.config,
            **{name: value for name, value in withheld.items() if name in taken},
            **self.model_kwargs,
        )

    def _mode(self) -> GenerationMode:
        assistant = self.withheld.arguments.get("assistant_model")
        mode: GenerationMode = self.config.get_generation_mode(assistant)
        return mode


def _is_empty(value: object) -> bool:
    """A multimodal model's features come as a dict, even when it was given only text."""
    return all(map(_is_empty, value.values())) if type(value) is dict else value is None


def _is_sharded(model: Any) -> bool:
    """Then every process must make the same calls, and drafts are sized by the clock."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return False
    tests: Any = transformers.integrations
    split = (
        tests.is_deepspeed_zero3_enabled() or tests.is_fsdp_managed_module(model) or model.tp_size
    )
    return bool(split) and torch.distributed.get_world_size() > 1
