"""Runs a design in PyTorch. An executor runs the same operations when it drafts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy.typing as npt
import torch
from torch.nn import functional

from headlong.checkpoint.tensors import widen
from headlong.core.batch import GIVEN
from headlong.models import operations as op
from headlong.models.design_files import Arrays, flatten
from headlong.models.designs import DrafterDesign
from headlong.training.batches import BEYOND, Batch

_ACTIVATIONS: dict[op.Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda values: values,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


@dataclass
class AttentionMask:
    """What the rows at each anchor see: the target's KV cache up to there, and each other."""

    batch: Batch
    bidirectional: bool = False
    # Whether they see only each other, from position 0.
    apart: bool = False
    # How many rows of each anchor have been run, and their keys and values by KV layer.
    done: int = 0
    written: dict[int, torch.Tensor] = field(default_factory=dict)

    @property
    def cached(self) -> torch.Tensor:
        return torch.zeros_like(self.batch.cached) if self.apart else self.batch.cached


class Student(torch.nn.Module):
    """An array of the design that cannot be written is frozen. The others are its parameters."""

    def __init__(
        self, design: DrafterDesign, heads: op.AttentionHeads, device: torch.device
    ) -> None:
        super().__init__()
        self.design, self._heads, self._device = design, heads, device
        self.description, self._arrays = flatten(design)
        self.trained = {
            name: torch.nn.Parameter(torch.tensor(array, device=device))
            for name, array in self._arrays.items()
            if array.flags.writeable and array.dtype.kind == "f"
        }
        self._registered = torch.nn.ParameterList(self.trained.values())
        self._tensors: dict[int, torch.Tensor] = {
            id(self._arrays[name]): parameter for name, parameter in self.trained.items()
        }
        self._shortlist = torch.tensor(design.shortlist, dtype=torch.long, device=device)

    def arrays(self) -> Arrays:
        return self._arrays | {name: p.detach().cpu().numpy() for name, p in self.trained.items()}

    def forward(self, compute: Callable[["Student"], torch.Tensor]) -> torch.Tensor:
        """Several processes average only the gradients of what is computed inside this call."""
        return compute(self)

    def tensor(self, array: npt.NDArray[Any]) -> torch.Tensor:
        if id(array) not in self._tensors:
            self._tensors[id(array)] = torch.from_numpy(widen(array)).to(self._device)
        return self._tensors[id(array)]

    def places(self, tokens: torch.Tensor) -> torch.Tensor:
        """Each token's row of the head, or BEYOND. The shortlist is sorted."""
        places = torch.searchsorted(self._shortlist, tokens.contiguous())
        listed = self._shortlist[places.clamp(max=len(self._shortlist) - 1)] == tokens
        return places.where(listed, BEYOND)

    def logits(self, states: torch.Tensor, network: str | None = None) -> torch.Tensor:
        own = self.design.networks[network].head if network else None
        return self._project(own or self.design.head, states)

    @torch.no_grad()
    def draft_tokens(self, states: torch.Tensor) -> torch.Tensor:
        return self._shortlist[self.logits(states).argmax(-1)]

    def run(
        self,
        name: str,
        mask: AttentionMask,
        tokens: torch.Tensor,
        vectors: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """From [B, N, K] tokens, with a vector for each, to [B, N, K * spread] hidden states."""
        network, count = self.design.networks[name], tokens.shape[-1]
        offsets = torch.arange(mask.done, mask.done + count, device=tokens.device)
        rows = _StudentRows(mask, tokens, vectors, mask.cached[..., None] + offsets)
        buffers: dict[op.Buffer, torch.Tensor] = {}
        for operation in network.operations:
            self._execute(operation, rows, buffers)
        mask.done += count
        return buffers[network.result].reshape(*tokens.shape[:2], count * network.spread, -1)

    def _execute(
        self, operation: op.Operation, rows: "_StudentRows", buffers: dict[op.Buffer, torch.Tensor]
    ) -> None:
        size = self._heads.size
        match operation:
            case op.Embed(table, scale, out):
                embedded = self.tensor(table.stored)[rows.tokens] * scale
                if (given := (rows.tokens == GIVEN)[..., None]).any():
                    assert rows.vectors is not None
                    embedded = rows.vectors.where(given, embedded)
                buffers[out] = embedded
            case op.Load(out):
                assert rows.vectors is not None
                buffers[out] = rows.vectors
            case op.AddPositions(table, offset, out):
                # Only rows beyond the end of an answer can be beyond the table.
                entries = (rows.positions + offset).clamp(max=table.shape[0] - 1)
                buffers[out] = buffers[out] + self.tensor(table.stored)[entries]
            case op.Normalise(norm, source, out, add, offset, groups):
                end = offset + groups * len(norm.weight)
                runs = torch.unflatten(buffers[source][..., offset:end], -1, (groups, -1))
                normal = self._normalise(norm, runs).flatten(-2)
                if normal.shape[-1] < out.width:
                    normal = buffers[out].slice_scatter(normal, -1, offset, end)
                buffers[out] = buffers[out] + normal if add else normal
            case op.Linear(projection, source, out, add):
                product = self._project(projection, buffers[source])
                buffers[out] = buffers[out] + product if add else product
            case op.RopeTable(frequencies, out):
                angles = rows.positions[..., None] * self.tensor(frequencies)
                buffers[out] = torch.cat([angles.cos(), angles.sin()], -1)
            case op.Rope(buffer, heads, rope_table):
                rotated = _rope(buffers[buffer][..., : heads * size], buffers[rope_table])
                buffers[buffer] = torch.cat([rotated, buffers[buffer][..., heads * size :]], -1)
            case op.StoreKV(buffer, offset, kv_layer):
                keys = torch.unflatten(
                    buffers[buffer][..., offset:], -1, (2, self._heads.keys, size)
                )
                written = rows.mask.written
                written[kv_layer] = (
                    torch.cat([written[kv_layer], keys], 2) if rows.mask.done else keys
                )
            case op.Attend(queries=queries, out=out, heads=heads):
                per_head = torch.unflatten(buffers[queries][..., : heads * size], -1, (heads, size))
                buffers[out] = self._attend(operation, rows, per_head)
            case op.KeepOutputs():
                pass
            case _:
                raise AssertionError(f"No drafter is built with {operation}.")

    def _normalise(self, norm: op.Norm, values: torch.Tensor) -> torch.Tensor:
        shape, weight = values.shape[-1:], self.tensor(norm.weight)
        if norm.bias is not None:
            return functional.layer_norm(
                values, shape, weight, self.tensor(norm.bias), norm.epsilon
            )
        return functional.rms_norm(values, list(shape), weight, norm.epsilon)

    def _project(self, layer: op.Projection, values: torch.Tensor) -> torch.Tensor:
        if layer.norm is not None:
            values = self._normalise(layer.norm, values)
        first, *others = [self.tensor(part.stored) for part in layer.weights]
        bias = None if layer.bias is None else self.tensor(layer.bias)
        product = functional.linear(values, torch.cat([first, *others]) if others else first, bias)
        if not layer.gated:
            return _ACTIVATIONS[layer.activation](product)
        gates, gated = product.chunk(2, -1)
        return _ACTIVATIONS[layer.activation](gates) * gated

    def _attend(
        self, attend: op.Attend, rows: "_StudentRows", queries: torch.Tensor
    ) -> torch.Tensor:
        batch = rows.mask.batch
        if attend.cross:
            keys = batch.source[attend.kv_layer]
            slots = torch.arange(keys.shape[1], device=keys.device)
            mask = (slots < batch.source_lengths[:, None])[:, None, None]
        else:
            keys = rows.mask.written[attend.kv_layer].flatten(1, 2)
            context = 0 if rows.mask.apart else batch.kv[attend.kv_layer].shape[1]
            if context:
                keys = torch.cat([batch.kv[attend.kv_layer], keys], 1)
            distances, mask = rows.view(context, attend.window)
            if attend.distance_bias is not None:
                reach = attend.distance_bias.shape[1] // 2
                entries = distances[:, 0].clamp(-reach, reach) + reach
                bias = functional.embedding(entries, self.tensor(attend.distance_bias).T)
                mask = bias.permute(0, 3, 1, 2).masked_fill(~mask, -torch.inf)
        keys, values = keys.permute(2, 0, 3, 1, 4).unbind()
        mixed = functional.scaled_dot_product_attention(
            queries.flatten(1, 2).transpose(1, 2),
            keys,
            values,
            attn_mask=mask,
            scale=attend.scale,
            enable_gqa=attend.heads > self._heads.keys,
        )
        return mixed.transpose(1, 2).reshape(*queries.shape[:3], -1)


@dataclass(frozen=True)
class _StudentRows:
    mask: AttentionMask
    tokens: torch.Tensor
    vectors: torch.Tensor | None
    positions: torch.Tensor

    def view(self, context: int, window: int | None) -> tuple[torch.Tensor, torch.Tensor]:
        """[B, 1, rows, keys]: how far each key is ahead of each row, and whether the row sees it.

        The keys are `context` of the target's, and then those of every anchor's rows so far.
        """
        cached, (examples, anchors, count) = self.mask.cached, self.tokens.shape
        numbers = partial(torch.arange, device=cached.device)
        own = cached[..., None] + numbers(self.mask.done + count)
        places = torch.cat([numbers(context).expand(examples, -1), own.flatten(1)], 1)[:, None]
        owners = numbers(anchors).repeat_interleave(own.shape[-1])
        mine = (numbers(anchors)[:, None] == owners).expand(examples, -1, -1)
        seen = torch.cat([numbers(context) < cached[..., None], mine], -1).repeat_interleave(
            count, 1
        )
        last = self.positions[..., -1:].expand_as(self.positions)
        newest = (last if self.mask.bidirectional else self.positions).flatten(1)[..., None]
        seen &= places <= newest
        if window is not None:
            seen &= places > newest - window
        return (places - self.positions.flatten(1)[..., None])[:, None], seen[:, None]


def _rope(heads: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    cosines, sines = angles[..., None, :].chunk(2, -1)
    first, second = torch.unflatten(heads, -1, (-1, angles.shape[-1])).chunk(2, -1)
    rotated = [first * cosines - second * sines, second * cosines + first * sines]
    return torch.cat(rotated, -1).flatten(-2)
