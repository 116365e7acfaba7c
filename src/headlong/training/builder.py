"""What drafters are built from: parts of the target, shared or copied, and new layers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from headlong.checkpoint.tensors import Tensor, widen
from headlong.core.batch import Floats
from headlong.core.errors import HeadlongError
from headlong.models import operations as op
from headlong.models.design_files import can_store, read_design
from headlong.models.designs import SHARED, DrafterDesign, shared_names
from headlong.models.drafters.design import TOKENS, DraftTarget
from headlong.training.teacher import Teacher

Part = TypeVar("Part")


def _mapped(part: Any, change: Callable[[npt.NDArray[Any]], npt.NDArray[Any]]) -> Any:
    if isinstance(part, op.Buffer):
        return part
    if isinstance(part, Tensor):
        return part if part.name.startswith(SHARED) else matrix(change(part.stored))
    if isinstance(part, np.ndarray):
        return change(part)
    if isinstance(part, list | tuple):
        return type(part)(_mapped(item, change) for item in part)
    if isinstance(part, dict):
        return {key: _mapped(item, change) for key, item in part.items()}
    if is_dataclass(part) and not isinstance(part, type):
        return replace(
            part, **{f.name: _mapped(getattr(part, f.name), change) for f in fields(part)}
        )
    return part


def _read_only(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view


def trainable(part: Part) -> Part:
    """A copy whose arrays are trained."""
    copied: Part = _mapped(part, lambda array: np.ascontiguousarray(widen(array)))
    return copied


def frozen(part: Part) -> Part:
    fixed: Part = _mapped(part, _read_only)
    return fixed


def matrix(values: Floats) -> Tensor:
    return Tensor("", "F32", values)


class NetworkBuilder:
    def __init__(
        self,
        teacher: Teacher,
        state_size: float = 1.0,
        aux_sizes: Mapping[int, Floats] | None = None,
    ) -> None:
        """The sizes are those of a Dataset."""
        self._teacher, self.state_size, self.aux_sizes = teacher, state_size, aux_sizes or {}
        self.architectures = teacher.classes
        self.architecture = architecture = teacher.architecture
        decoder = architecture.decoder
        self.hidden, self.width = decoder.hidden, decoder.hidden.width
        self._operations = decoder.operations
        self._bounds = op.layer_bounds(decoder.blocks, len(decoder.operations))
        self.heads, self.depth = architecture.heads, len(self._bounds) - 1
        self._names = shared_names(decoder.operations)
        self._random = np.random.default_rng(0)

    @cached_property
    def target(self) -> DraftTarget:
        architecture, table = self.architecture, self.shared_tensor(TOKENS)
        return DraftTarget(
            "The drafter",
            self._operations,
            self.depth,
            self.width,
            architecture.head.weights[0].shape[0],
            architecture.kv_shapes,
            architecture.head,
            lambda _: table,
            lambda tokens: widen(table.stored[list(tokens)]),
        )

    def shared_tensor(self, name: str) -> Tensor:
        operation = self._operations[{n: number for number, n in self._names.items()}[name]]
        if isinstance(operation, op.Linear):
            first, *others = parts = operation.projection.weights
            if any(part.dtype != first.dtype for part in others):
                return Tensor(name, "F32", np.concatenate([widen(part.stored) for part in parts]))
            return Tensor(name, first.dtype, np.concatenate([part.stored for part in parts]))
        assert isinstance(operation, op.Embed | op.AddPositions)
        return Tensor(name, operation.table.dtype, operation.table.stored)

    def earlier_design(self, name: str) -> DrafterDesign:
        """That of a drafter which was trained for the same target."""
        return read_design(self._teacher.drafter_weights(name), self.shared_tensor)

    def first_layers(self, count: int) -> list[op.Operation]:
        """The target's own embedding and layers, which stay as they are."""
        self._require_storable(self._operations[: self._bounds[count]])
        return _on_all_rows(map(self._shared, range(self._bounds[count])))

    def copied_layer(self, layer: int, feed_forward: bool = True) -> list[op.Operation]:
        """It reads and writes the same layer of the KV cache as the original."""
        end = self._bounds[layer + 1]
        if not feed_forward:
            blocks = self.architecture.decoder.blocks
            end = max(block.operations.start for block in blocks if block.layer == layer)
        operations = [*map(_with_scale_in_weights, self._operations[self._bounds[layer] : end])]
        self._require_storable(operations)
        return trainable(_on_all_rows(operations))

    def rope_tables(self) -> list[op.Operation]:
        return [one for one in self.first_layers(0) if isinstance(one, op.RopeTable)]

    def masks(self, count: int) -> Floats:
        embed = self._shared(0)
        assert isinstance(embed, op.Embed)
        table = embed.table.stored
        sample = widen(table[:: max(1, len(table) // 1024)]) * np.float32(embed.scale)
        noise = self._random.standard_normal((count, self.width), np.float32)
        masks: Floats = sample.mean(0) + noise * sample.std(0) / 2
        return masks

    def head(self, shortlist: npt.NDArray[np.int32]) -> op.Projection:
        """The target's rows for these tokens, frozen, under a norm and a bias that are trained."""
        whole = self.architecture.head
        bias = np.zeros(len(shortlist), np.float32) if whole.bias is None else whole.bias[shortlist]
        rows = _read_only(widen(whole.weights[0].stored[shortlist]))
        # A soft cap is left out: scale * tanh(x) is near scale * x, and ranks tokens alike.
        norm = whole.norm and replace(
            whole.norm, weight=whole.norm.weight * np.float32(whole.scale)
        )
        return op.Projection((matrix(rows),), trainable(norm), bias)

    def random(self, outputs: int, inputs: int, size: float = 1.0) -> Tensor:
        """It turns inputs of size 1 into outputs of this size."""
        values = self._random.standard_normal((outputs, inputs), np.float32)
        return matrix(values * np.float32(size * inputs**-0.5))

    def norm(self, width: int | None = None) -> op.Norm:
        return op.Norm(np.ones(width or self.width, np.float32), 1e-6)

    def fusion(self, out: op.Buffer, states: int = 1) -> list[op.Operation]:
        """The last hidden state that a row brings, changed by any others and by its token."""
        loaded, embedded = op.Buffer(states * self.width), op.Buffer(self.width)
        last = np.eye(self.width, loaded.width, loaded.width - self.width, np.float32)
        of_token = self.random(self.width, self.width, self.state_size / 2)
        return [
            op.Load(loaded),
            op.Linear(op.Projection((matrix(last),)), loaded, out),
            op.Embed(self.shared_tensor(self._names[0]), 1.0, embedded),
            op.Linear(op.Projection((of_token,), self.norm()), embedded, out, add_to_out=True),
        ]

    def feed_forward(self, source: op.Buffer, inner: int, out: op.Buffer) -> list[op.Operation]:
        """Adds to `out`."""
        middle, bias = op.Buffer(inner), np.zeros(inner, np.float32)
        up = op.Projection((self.random(inner, self.width),), self.norm(), bias, "silu")
        down = op.Projection((self.random(out.width, inner, self.state_size / 2),))
        return [op.Linear(up, source, middle), op.Linear(down, middle, out, add_to_out=True)]

    def _require_storable(self, operations: Iterable[op.Operation]) -> None:
        for one in operations:
            odd = isinstance(one, op.Attend) and one.kv_layer in self.architecture.other_kv_shapes
            if odd or not can_store(one):
                raise HeadlongError(
                    "This kind of drafter is made of the target's layers, and cannot hold those of "
                    f"{self._teacher.name.name}. Train the kind eagle3, dflash, mlp or heads."
                )

    def _shared(self, number: int) -> op.Operation:
        operation = self._operations[number]
        if isinstance(operation, op.Embed | op.AddPositions):
            return replace(operation, table=self.shared_tensor(self._names[number]))
        if isinstance(operation, op.Linear):
            weights = (self.shared_tensor(self._names[number]),)
            operation = replace(
                operation, projection=replace(operation.projection, weights=weights)
            )
        return frozen(operation)


def _with_scale_in_weights(operation: op.Operation) -> op.Operation:
    if not isinstance(operation, op.Linear) or (layer := operation.projection).scale == 1:
        return operation
    if layer.activation != "none" or layer.gated:
        return operation
    scale = np.float32(layer.scale)
    weights = tuple(matrix(widen(part.stored) * scale) for part in layer.weights)
    bias = None if layer.bias is None else layer.bias * scale
    return replace(operation, projection=replace(layer, weights=weights, bias=bias, scale=1.0))


def _on_all_rows(operations: Iterable[op.Operation]) -> list[op.Operation]:
    return [one for one in operations if not isinstance(one, op.KeepOutputs)]
