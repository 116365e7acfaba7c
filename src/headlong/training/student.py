"""Runs a design in PyTorch. An executor runs the same operations when it drafts."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy.typing as npt
import torch
from torch.nn import functional

from headlong.checkpoint.tensors import widen
from headlong.core.batch import GIVEN, Floats
from headlong.models import design_files
from headlong.models import operations as op
from headlong.models.designs import DraftNetworks
from headlong.training.attention import AttentionMask
from headlong.training.batches import BEYOND, Batch

_ACTIVATIONS: dict[op.Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda values: values,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


@dataclass(frozen=True)
class _StudentRows:
    mask: AttentionMask
    tokens: torch.Tensor
    vectors: torch.Tensor | None
    positions: torch.Tensor
    buffers: dict[op.Buffer, torch.Tensor] = field(default_factory=dict)

    def read(self, columns: op.Columns) -> torch.Tensor:
        whole = self.buffers[columns.buffer]
        return whole.narrow(-1, columns.offset, columns.width) if _is_part(columns) else whole

    def write(self, columns: op.Columns, values: torch.Tensor, add: bool = False) -> None:
        buffer, first = columns.buffer, columns.offset
        values = self.read(columns) + values if add else values
        if _is_part(columns):
            whole = self.buffers.get(buffer)
            whole = values.new_zeros(*values.shape[:-1], buffer.width) if whole is None else whole
            parts = whole[..., :first], values.to(whole.dtype), whole[..., first + columns.width :]
            values = torch.cat(parts, -1)
        self.buffers[buffer] = values


def _is_part(columns: op.Columns) -> bool:
    return columns.width < columns.buffer.width


class Student(torch.nn.Module):
    """An array of the design that cannot be written is frozen. The others are its parameters.

    Products are in `dtype`. Parameters, norms and the sums of the residual stream are in float32.
    """

    def __init__(
        self,
        design: DraftNetworks,
        heads: op.AttentionHeads,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        arrays: design_files.Arrays | None = None,
        input_scales: Mapping[str, Floats] | None = None,
        kv_shapes: Mapping[int, op.KVShape] | None = None,
    ) -> None:
        """A matrix with `input_scales` is its parameter times those, so steps suit each input."""
        super().__init__()
        self.design, self._device, self._dtype = design, device, dtype
        self._arrays = arrays or design_files.flatten(design)[1]
        self._kv_shape, self._kv_shapes = op.KVShape(heads.keys, heads.size), kv_shapes or {}
        self._scales = dict(input_scales or {})
        self.trained = {
            name: torch.nn.Parameter(torch.tensor(array / self._scales.get(name, 1), device=device))
            for name, array in self._arrays.items()
            if array.flags.writeable and array.dtype.kind == "f"
        }
        self._registered = torch.nn.ParameterList(self.trained.values())
        self._names = {id(self._arrays[name]): name for name in self.trained}
        # By the ids of arrays. Fused matrices of parameters are kept only during a `forward`.
        self._frozen: dict[object, torch.Tensor] = {}
        self._fused: dict[object, torch.Tensor] | None = None
        listed = (
            design.shortlist if len(design.shortlist) else range(design.head.weights[0].shape[0])
        )
        self._shortlist = torch.tensor(listed, dtype=torch.long, device=device)

    def arrays(self) -> design_files.Arrays:
        trained = {name: self.tensor(self._arrays[name]) for name in self.trained}
        return self._arrays | {name: one.detach().cpu().numpy() for name, one in trained.items()}

    def files(
        self, target: design_files.TargetName, record: Mapping[str, object]
    ) -> tuple[bytes, str, str]:
        """Its weights, its config, and the name of the weights' file."""
        weights = design_files.weights_bytes(design_files.flatten(self.design)[0], self.arrays())
        config = design_files.config_values(self.design.kind, target, record)
        return weights, json.dumps(config, indent=2) + "\n", design_files.WEIGHTS

    def forward(self, compute: Callable[["Student"], torch.Tensor]) -> torch.Tensor:
        """Several processes average only the gradients of what is computed inside this call."""
        self._fused = {}
        try:
            return compute(self)
        finally:
            self._fused = None

    def tensor(self, array: npt.NDArray[Any]) -> torch.Tensor:
        if (name := self._names.get(id(array))) is not None:
            scales = self._scales.get(name)
            return (
                self.trained[name] if scales is None else self.trained[name] * self.tensor(scales)
            )
        if id(array) not in self._frozen:
            self._frozen[id(array)] = torch.from_numpy(widen(array)).to(self._device)
        return self._frozen[id(array)]

    def places(self, tokens: torch.Tensor) -> torch.Tensor:
        """Each token's row of the head, or BEYOND. The shortlist is sorted."""
        places = torch.searchsorted(self._shortlist, tokens.contiguous())
        listed = self._shortlist[places.clamp(max=len(self._shortlist) - 1)] == tokens
        return places.where(listed, BEYOND)

    def logits(self, states: torch.Tensor, network: str | None = None) -> torch.Tensor:
        own = self.design.networks[network].head if network else None
        return self._project(own or self.design.head, states)

    def best_tokens(self, logits: torch.Tensor) -> torch.Tensor:
        return self._shortlist[logits.argmax(-1)]

    @torch.no_grad()
    def draft_tokens(self, states: torch.Tensor) -> torch.Tensor:
        return self.best_tokens(self.logits(states))

    def run(
        self,
        name: str,
        mask: AttentionMask,
        tokens: torch.Tensor,
        vectors: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """From [B, N, K] tokens, with a vector for each, to [B, N, K * spread] hidden states."""
        network, count = self.design.networks[name], tokens.shape[-1]
        rows = _StudentRows(mask, tokens, vectors, mask.positions(count))
        for operation in network.operations:
            self._execute(operation, rows)
        mask.done += count
        mask.feedback = rows.buffers[network.feedback] if network.feedback else None
        result = rows.buffers[network.result].float()
        return result.reshape(*tokens.shape[:2], count * network.spread, -1)

    def run_nested(self, mask: AttentionMask, tokens: torch.Tensor) -> list[torch.Tensor]:
        """The results of all networks, of which each starts with the one before."""
        rows = _StudentRows(mask, tokens, None, mask.positions(tokens.shape[-1]))
        done, results = 0, []
        for network in self.design.networks.values():
            for operation in network.operations[done:]:
                self._execute(operation, rows)
            done = len(network.operations)
            results.append(rows.buffers[network.result])
        return results

    def context(self, name: str, batch: Batch) -> dict[int, torch.Tensor]:
        """The keys and values that a network leaves for the batch's hidden states, by KV layer.

        It must not attend before it has stored them all.
        """
        operations, mask = list(self.design.networks[name].operations), AttentionMask(batch)
        while not isinstance(operations[-1], op.StoreKV):
            operations.pop()
        positions = batch.start + torch.arange(batch.aux.shape[1], device=self._device)
        rows = _StudentRows(mask, batch.following[:, None], batch.aux[:, None], positions)
        for operation in operations:
            self._execute(operation, rows)
        return {kv_layer: keys[:, 0] for kv_layer, keys in mask.written.items()}

    def _execute(self, operation: op.Operation, rows: _StudentRows) -> None:
        buffers = rows.buffers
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
                width = groups * len(norm.weight)
                runs = torch.unflatten(rows.read(source.columns(offset, width)), -1, (groups, -1))
                rows.write(out.columns(offset, width), self._normalise(norm, runs).flatten(-2), add)
            case op.Multiply(source, out, gate, activation, scale, add):
                values = rows.read(source) if scale == 1 else rows.read(source) * scale
                values = values * _ACTIVATIONS[activation](rows.read(gate)) if gate else values
                rows.write(out, values, add)
            case op.Linear(projection, source, out, add):
                rows.write(out.columns(), self._project(projection, buffers[source]), add)
            case op.RopeTable(frequencies, out, scale):
                angles = rows.positions[..., None] * self.tensor(frequencies)
                buffers[out] = torch.cat([angles.cos(), angles.sin()], -1) * scale
            case op.Rope(buffer, heads, table, size):
                columns = buffer.columns(0, heads * (size or table.width))
                each = torch.unflatten(rows.read(columns), -1, (heads, -1))
                rows.write(columns, _rope(each, buffers[table].to(each.dtype)))
            case op.StoreKV(buffer, offset, kv_layer):
                shape = 2, *self._kv_shapes.get(kv_layer, self._kv_shape)
                keys = torch.unflatten(buffers[buffer][..., offset:], -1, shape)
                written = rows.mask.written
                written[kv_layer] = (
                    torch.cat([written[kv_layer], keys], 2) if rows.mask.done else keys
                )
            case op.Attend(queries=queries, out=out, heads=heads, distance_bias=bias):
                each = torch.unflatten(rows.read(queries.columns(0, out.width)), -1, (heads, -1))
                biases = None if bias is None else self.tensor(bias)
                buffers[out] = rows.mask.attend(operation, each, biases)
            case op.KeepOutputs():
                pass
            case _:
                raise AssertionError(f"No drafter is built with {operation}.")

    def _normalise(self, norm: op.Norm, values: torch.Tensor) -> torch.Tensor:
        shape, weight = values.shape[-1:], self.tensor(norm.weight)
        if norm.bias is not None:
            bias = self.tensor(norm.bias)
            return functional.layer_norm(values.float(), shape, weight, bias, norm.epsilon)
        return functional.rms_norm(values.float(), list(shape), weight, norm.epsilon)

    def _matrix(self, layer: op.Projection) -> torch.Tensor:
        arrays = [part.stored for part in layer.weights]
        key = tuple(map(id, arrays))
        kept = self._frozen if self._names.keys().isdisjoint(key) else self._fused
        # A kind may run a network without gradients first.
        kept = {} if kept is None or (kept is self._fused and not torch.is_grad_enabled()) else kept
        if key not in kept:
            first, *others = [self.tensor(array).to(self._dtype) for array in arrays]
            kept[key] = torch.cat([first, *others]) if others else first
        return kept[key]

    def _project(self, layer: op.Projection, values: torch.Tensor) -> torch.Tensor:
        if layer.norm is not None:
            values = self._normalise(layer.norm, values)
        bias = None if layer.bias is None else self.tensor(layer.bias).to(self._dtype)
        product = functional.linear(values.to(self._dtype), self._matrix(layer), bias)
        if not layer.gated:
            return _ACTIVATIONS[layer.activation](product)
        gates, gated = product.chunk(2, -1)
        return _ACTIVATIONS[layer.activation](gates) * gated


def _rope(heads: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    cosines, sines = angles[..., None, :].chunk(2, -1)
    half = cosines.shape[-1]
    first, second, rest = torch.split(heads, [half, half, heads.shape[-1] - 2 * half], -1)
    rotated = [first * cosines - second * sines, second * cosines + first * sines, rest]
    return torch.cat(rotated, -1).flatten(-2)
