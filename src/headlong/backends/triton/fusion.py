"""Joins neighbouring operations that one kernel does, and puts their constants on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import torch

from headlong.backends.executor import Output, Prune, Step
from headlong.backends.triton.cache import DeviceCache
from headlong.backends.triton.linear import DeviceLinear, DeviceNorm
from headlong.backends.triton.matrix import DeviceMatrix
from headlong.core.batch import Floats
from headlong.models import operations as op


@dataclass(frozen=True)
class PrepareHeads:
    """The norms of the queries and keys, RoPE and StoreKV, or those of them that a layer has."""

    buffer: op.Buffer
    offset: int
    query_heads: int
    key_heads: int
    size: int
    angles: op.Buffer | None = None
    kv_layer: int | None = None
    # Of heads that are wider than the `size` that is rotated.
    head_size: int | None = None


@dataclass(frozen=True)
class FusedStep:
    operation: op.Operation | Output | Prune | PrepareHeads
    # The operation's arrays of floats, by the name of their field.
    arrays: Mapping[str, torch.Tensor] = field(default_factory=dict)
    table: DeviceMatrix | None = None
    linear: DeviceLinear | None = None
    norm: DeviceNorm | None = None
    attention_output: str | None = None


FusedSteps: TypeAlias = list[FusedStep]


def fuse(steps: Sequence[Step], cache: DeviceCache) -> FusedSteps:
    """KeepOutputs is left out: it saves only a part of the last layer, and only in a prefill."""
    device, fused = cache.workspace.device, FusedSteps()
    # Layers share their distance bias.
    uploaded: dict[int, torch.Tensor] = {}

    def upload(array: Floats) -> torch.Tensor:
        if id(array) not in uploaded:
            uploaded[id(array)] = device.tensor(np.asarray(array, np.float32))
        return uploaded[id(array)]

    rest = [step for step in steps if not isinstance(step.operation, op.KeepOutputs)]
    while rest:
        operation, matrix, attention_output = rest.pop()
        match operation:
            case op.StoreKV():
                fused.append(_ending_in(operation, rest, cache))
            case op.Rope(buffer, heads, angles, size):
                rotating = PrepareHeads(buffer, 0, heads, 0, angles.width, angles, head_size=size)
                fused.append(FusedStep(rotating))
            case op.Embed() | op.AddPositions():
                fused.append(FusedStep(operation, table=matrix))
            case op.Normalise(norm):
                fused.append(FusedStep(operation, norm=DeviceNorm.of(device, norm)))
            case op.Linear(projection, routing=routing):
                layer = DeviceLinear.of(matrix, projection, routing)
                fused.append(FusedStep(operation, linear=layer))
            case _:
                fields = vars(operation).items()
                arrays = {name: upload(one) for name, one in fields if isinstance(one, np.ndarray)}
                fused.append(FusedStep(operation, arrays, attention_output=attention_output))
    return fused[::-1]


def _ending_in(store: op.StoreKV, before: list[Step], cache: DeviceCache) -> FusedStep:
    """It takes the steps that it joins from the end of `before`."""
    buffer, (keys, size) = store.buffer, cache.shapes[store.kv_layer]
    queries = store.offset // size
    rope = before[-1].operation if before else None
    if not (
        isinstance(rope, op.Rope)
        and rope.buffer is buffer
        and rope.head_size in (None, size)
        and (rope.heads, rope.angles.width, queries * size) == (queries + keys, size, store.offset)
    ):
        return FusedStep(PrepareHeads(buffer, store.offset, 0, keys, size, None, store.kv_layer))
    before.pop()
    heads = PrepareHeads(buffer, 0, queries, keys, size, rope.angles, store.kv_layer)
    norms = [
        one.norm
        for (one, _, _), place in zip(
            before[-2:], [(0, queries), (store.offset, keys)], strict=False
        )
        if isinstance(one, op.Normalise)
        and one.source is one.out is buffer
        and (one.offset, one.groups, len(one.norm.weight)) == (*place, size)
        and not one.add_to_out
        and one.norm.bias is None
    ]
    if len(norms) < 2 or norms[0].epsilon != norms[1].epsilon:
        return FusedStep(heads)
    del before[-2:]
    both = op.Norm(np.concatenate([norm.weight for norm in norms]), norms[0].epsilon)
    return FusedStep(heads, norm=DeviceNorm.of(cache.workspace.device, both))
