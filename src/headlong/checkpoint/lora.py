"""A LoRA adapter, merged into each weight of its base model when that weight is packed.

The result is that of peft's own forward pass. Its `merge_and_unload` differs where the embedding
and the LM head are tied, since it adds the update of either to both.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from headlong.checkpoint.block_formats import block_format
from headlong.checkpoint.config import Config
from headlong.checkpoint.lora_config import LoraConfig
from headlong.checkpoint.tensors import FLOAT_TYPES, Stored, Tensor, widen
from headlong.checkpoint.weights import Weights
from headlong.core.batch import Floats
from headlong.core.errors import HeadlongError

_PART = re.compile(
    r"(.+?)\.(?:token_adapter\.)?"
    r"(lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(?:\.default)?(?:\.weight|(\.bias))?"
)
_WRAPPERS = re.compile(r"\.(?:base_layer|original_module|token_adapter|modules_to_save)(?=\.)")
# Classes and versions of transformers put the same weights under different runs of these.
_PREFIXES = re.compile(r"(?:(?:model|language_model|transformer)\.)*")
_TABLE = re.compile(r"(?:^|\.)(?:embed_tokens|embed_in|wte|shared|word_embeddings)\.weight$")
# What no text passes through. `shared` only owns the table of an encoder-decoder.
_NOT_FOR_TEXT = re.compile(r"vision|visual|audio|multi_modal|^mtp\.|^shared\.")
# The parts of a change that also reach the weights that are tied to its own.
_FOR_ALL_TIED = {"original", "trainable_tokens_delta"}
# Their layers store [inputs, outputs].
_TRANSPOSING = ("gpt2", "openai-gpt")
# An update is made for so many weights at a time, and so needs next to no memory of its own.
_STEP_WEIGHTS = 2**18


@dataclass(eq=False)
class _Change:
    """What the adapter holds for one weight."""

    name: str
    # "original" replaces the weight and those tied to it, and "saved" only this one. The other keys
    # are peft's.
    parts: dict[str, Tensor] = field(default_factory=dict)

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]


class Adapter:
    def __init__(
        self, name: str, settings: LoraConfig, tensors: Iterable[Tensor], base: Config
    ) -> None:
        self.name, self.settings = name, settings
        # GGUF has GPT-2's matrices the usual way round.
        turned = base.flag("outputs_first", False)
        self._inputs_first = base.text("model_type") in _TRANSPOSING and not turned
        self.changes: dict[str, _Change] = {}
        for tensor in tensors:
            if tensor.dtype not in FLOAT_TYPES:
                raise self.misfit(tensor, f"is stored as {tensor.dtype}")
            weight, part = self._role(tensor.name.removeprefix("base_model.model."))
            turns = turned and part == "saved" and ".c_" in weight
            change = self.changes.setdefault(weight, _Change(weight))
            change.parts[part] = tensor.transposed() if turns else tensor
            if base.flag("tiled_value_heads", False) and ".linear_attn." in weight:
                raise self.misfit(
                    tensor, "is for heads that GGUF reorders. Load the original model"
                )
        if not self.changes:
            raise HeadlongError(f"The adapter {name} has no weights. Save it again.")
        text = base.section("text_config") if base.has("text_config") else base
        self.base_vocabulary = text.values.get("vocab_size")
        self._shares_kv = bool(text.values.get("num_kv_shared_layers"))

    @property
    def vocabulary(self) -> int | None:
        """The rows of its own embedding table, to which tokens may have been added."""
        for change in self.changes.values():
            table = change.parts.get("saved") or change.parts.get("original")
            if table and len(table.shape) == 2 and _TABLE.search(change.name):
                return table.shape[0]
        return None

    def updated(self, change: _Change, weight: Tensor) -> Tensor:
        """With the low-rank update, if there is one."""
        parts, module, settings = change.parts, change.module, self.settings
        if bias := parts.get("lora_B.bias"):
            self.require_shape(bias, *weight.shape)
            scale = np.float32(settings.scale(module))
            return weight.derived(weight.shape, lambda b: widen(b) + self.read(bias) * scale, "F32")
        if not any(part.startswith("lora_") for part in parts):
            return weight
        is_table = any(part.startswith("lora_embedding_") for part in parts)
        names = [f"lora_{'embedding_' * is_table}{letter}" for letter in "AB"]
        names += ["lora_magnitude_vector"] * settings.config.flag("use_dora", False)
        for name in sorted({part for part in parts if part.startswith("lora_")} ^ {*names}):
            has = "has" if name in parts else "lacks"
            raise HeadlongError(
                f"The adapter {self.name} {has} {module}.{name}, against its config. Save it again."
            )
        down, up, *magnitude = (parts[name] for name in names)
        if len(weight.shape) != 2:
            raise self.misfit(down, "adapts a convolution, and only matrices are merged")
        transposed = is_table or (self._inputs_first and not module.endswith("lm_head"))
        outputs, inputs = weight.shape[::-1] if transposed else weight.shape
        self.require_shape(down, settings.rank(module), inputs)
        self.require_shape(up, outputs, settings.rank(module))
        for lengths in magnitude:
            self.require_shape(lengths, outputs)
        merge = partial(self._merge, down, up, magnitude, settings.scale(module), transposed)
        return weight.derived(weight.shape, merge, "F32")

    def with_tokens(self, change: _Change, table: Tensor) -> Tensor:
        """Despite their name, peft's deltas replace the tokens' rows."""
        rows = change.parts["trainable_tokens_delta"]
        tokens = list(self.settings.trained_tokens(change.module))
        self.require_shape(rows, len(tokens), table.shape[1])
        if max(tokens, default=0) >= table.shape[0]:
            raise self.misfit(rows, f"is for token {max(tokens)}, which the model lacks")

        def replace_rows(stored: Stored) -> Floats:
            values = widen(stored)
            values[tokens] = self.read(rows)
            return values

        return table.derived(table.shape, replace_rows, "F32")

    def read(self, tensor: Tensor) -> Floats:
        values = widen(tensor.stored)
        tensor.release()
        if not np.isfinite(values).all():
            raise HeadlongError(
                f"{tensor.name} of the adapter {self.name} is not finite. Its training diverged."
            )
        return values

    def require_shape(self, tensor: Tensor, *shape: int) -> Tensor:
        if tensor.shape != shape:
            raise self.misfit(
                tensor,
                f"has the shape {tensor.shape}, but the model and the adapter's config call for "
                f"{shape}{self._trained_on()}",
            )
        return tensor

    def misfit(self, tensor: Tensor, fault: str) -> HeadlongError:
        return HeadlongError(f"Cannot merge the adapter {self.name}: its {tensor.name} {fault}.")

    def account_for(self, unused: Sequence[_Change]) -> str:
        for change in unused:
            name = _canonical(change.name)
            idle = self._shares_kv and re.search(r"\.[kv]_(proj|norm)\.", name)
            if not (idle or _NOT_FOR_TEXT.search(name)):
                lack = f"is for {change.name}, which the model lacks{self._trained_on()}"
                raise self.misfit(next(iter(change.parts.values())), lack)
        return (
            f"The adapter {self.name} changes {len(unused)} weights that generating text does not "
            f"use, such as {unused[0].name}. They are left out."
        )

    def config_for(self, base: Config) -> Config:
        """With the adapter's vocabulary."""
        if self.vocabulary in (None, self.base_vocabulary):
            return base
        size: dict[str, object] = {"vocab_size": self.vocabulary}
        if base.has("text_config"):
            size = {"text_config": {**base.section("text_config").values, **size}}
        return Config({**base.values, **size}, base.where)

    def _role(self, key: str) -> tuple[str, str]:
        """The weight that a tensor is for, and which part of its change it is."""
        if found := _PART.fullmatch(key):
            module, part, bias = found.groups()
            return f"{module}{bias or '.weight'}", part + (bias or "")
        key = key.replace(".modules_to_save.default.", ".modules_to_save.")
        wrappers, name = _WRAPPERS.findall(key), _WRAPPERS.sub("", key)
        saved = ".modules_to_save" in wrappers if wrappers else self.settings.saves(name)
        return name, "saved" if saved else "original"

    def _merge(
        self,
        down: Tensor,
        up: Tensor,
        magnitude: Sequence[Tensor],
        scale: float,
        transposed: bool,
        stored: Stored,
    ) -> Floats:
        left, right = self.read(up), self.read(down)
        if transposed:
            left, right = right.T, left.T
        merged = np.empty((len(left), right.shape[1]), np.float32)
        step = max(1, _STEP_WEIGHTS // merged.shape[1])
        for start in range(0, len(merged), step):
            rows = slice(start, start + step)
            np.matmul(left[rows], right, out=merged[rows])
            merged[rows] *= np.float32(scale)
            merged[rows] += widen(stored[rows])
        for lengths in magnitude:  # DoRA sets the length of each output's weights.
            by_output = merged.T if transposed else merged
            norms = np.sqrt(np.einsum("oi,oi->o", by_output, by_output, dtype=np.float64))
            by_output *= (self.read(lengths) / norms.astype(np.float32))[:, None]
        return merged

    def _trained_on(self) -> str:
        base = self.settings.config.values.get("base_model_name_or_path")
        return f". It was trained on {base}" if base else ""


@dataclass
class _Merges:
    """Shared by all views of one checkpoint's weights."""

    used: set[_Change] = field(default_factory=set)
    # By the weight that was asked for. Asking again gives the same tensor, which is packed once.
    made: dict[str, Tensor] = field(default_factory=dict)
    widened: list[Tensor] = field(default_factory=list)


class AdaptedWeights(Weights):
    """Merges what an architecture asks for, since only that knows which weights are tied."""

    def __init__(
        self,
        base: Weights,
        adapter: Adapter,
        changes: Mapping[str, _Change] | None = None,
        merges: _Merges | None = None,
    ) -> None:
        vars(self).update(vars(base))
        self._base, self.adapter, self._merges = base, adapter, merges or _Merges()
        self._named = adapter.changes if changes is None else changes
        self._changes = {_canonical(name): change for name, change in self._named.items()}

    def renamed(self, rename: Callable[[str], str]) -> "AdaptedWeights":
        changes = {rename(name): change for name, change in self._named.items()}
        return AdaptedWeights(self._base.renamed(rename), self.adapter, changes, self._merges)

    def has(self, name: str) -> bool:
        return self._base.has(name) or bool(self._part(name, "saved", "original"))

    def changes_any(self, names: Iterable[str]) -> bool:
        return any(_canonical(name) in self._changes for name in names)

    def tensor(self, name: str, *shape: int, dtype: str | None = None) -> Tensor:
        base = partial(self._base.tensor, name, *shape, dtype=dtype)
        return self._adapted(name, [name], shape, base)

    def tied(self, name: str, group: Sequence[str], *shape: int) -> Tensor:
        if not self.changes_any(group):
            return self._base.tied(name, group, *shape) if group else self.tensor(name, *shape)
        rows = self.adapter.base_vocabulary if shape[0] == self.adapter.vocabulary else None
        before = {one: self._base.tied(one, group, rows or shape[0], *shape[1:]) for one in group}
        tied = [one for one in group if before[one] is before[name]]
        self._adapted(name, tied, shape, lambda: self._base.tied(name, group, *shape))
        made = self._merges.made
        after = {one: made[key] for one in group if (key := _canonical(one)) in made}
        return Weights(self.adapter.name, after).tied(name, group, *shape)

    def finish(self) -> list[str]:
        """For when all weights have been asked for. Returns what users should know."""
        adapter, used, widened = self.adapter, self._merges.used, self._merges.widened
        unused = [one for one in adapter.changes.values() if one not in used]
        notices = [adapter.account_for(unused)] if unused else []
        if widened:
            grown = sum(4 * math.prod(tensor.shape) for tensor in widened)
            notices.append(
                f"The adapter {adapter.name} changes {len(widened)} quantized matrices. They are "
                f"widened to be merged, and take {grown / 1e6:,.0f} MB in the precision 'full', or "
                "about a quarter of that in 'int8'."
            )
        return notices

    def _adapted(
        self, name: str, tied: Sequence[str], shape: tuple[int, ...], base: Callable[[], Tensor]
    ) -> Tensor:
        adapter, merges, key = self.adapter, self._merges, _canonical(name)
        if key == "final_logits_bias" and not self._part(name, "saved", "original"):
            return self._resized_bias(name, shape[-1])
        if key in merges.made:
            return adapter.require_shape(merges.made[key], *shape)
        changes = [change for one in tied if (change := self._changes.get(_canonical(one)))]
        if not changes:
            return base()
        own = self._changes.get(key, _Change(name))
        merges.used |= {own, *(one for one in changes if one.parts.keys() <= _FOR_ALL_TIED)}
        originals = [one.parts["original"] for one in changes if "original" in one.parts]
        whole = own.parts.get("saved") or next(iter(originals), None)
        weight = first = adapter.require_shape(whole, *shape) if whole else base()
        if adapter.settings.config.flag("ensure_weight_tying", False) and "saved" not in own.parts:
            weight = next((one.parts["saved"] for one in changes if "saved" in one.parts), weight)
        # Trained tokens pass from the embedding to a tied head, and not the other way.
        for change in (own, *(one for one in changes if _TABLE.search(one.name))):
            if "trainable_tokens_delta" in change.parts:
                weight = adapter.with_tokens(change, weight)
                break
        weight = merges.made[key] = adapter.updated(own, weight)
        if block_format(first.dtype) and weight.dtype == "F32":
            merges.widened.append(weight)
        return weight

    def _resized_bias(self, name: str, size: int) -> Tensor:
        """BART's is no parameter, so peft does not save it. transformers pads it with zeros."""
        before = self.adapter.base_vocabulary or size
        padding = (0, 0), (0, max(0, size - before))
        bias = self._base.tensor(name, 1, before)
        return bias.derived((1, size), lambda stored: np.pad(stored[:, :size], padding))

    def _part(self, name: str, *parts: str) -> Tensor | None:
        found = change.parts if (change := self._changes.get(_canonical(name))) else {}
        return next((found[part] for part in parts if part in found), None)


def _canonical(name: str) -> str:
    return _PREFIXES.sub("", name, count=1)
