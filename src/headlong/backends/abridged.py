"""A decoder cut down to one block of each kind, on which two back ends can be compared."""

from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from itertools import count, pairwise

import numpy as np

from headlong.checkpoint.tensors import Tensor
from headlong.models import operations as op

_SAMPLED_ROWS = 256
# The fields in which blocks differ that run on the same kernels.
_PLACES = "kv_layer", "state_layer", "offset"
_NEVER_CHOSEN = -1e4


def abridged(architecture: op.Architecture) -> op.Architecture:
    """It has a sample of the vocabulary, and no encoder."""
    decoder, head = architecture.decoder, architecture.head
    (weights,) = head.weights
    sample = slice(None, None, max(1, weights.shape[0] // _SAMPLED_ROWS))

    def sampled(tensor: Tensor) -> Tensor:
        return tensor.rows(slice(weights.shape[0])).rows(sample)

    operations, state_layers = _one_of_each_kind(decoder), count()
    routes = {one.logits: one for one in operations if isinstance(one, op.Route)}
    for at, one in enumerate(operations):
        match one:
            case op.Embed(table):
                operations[at] = replace(one, table=sampled(table))
            case op.Convolve() | op.Scan():
                operations[at] = replace(one, state_layer=next(state_layers))
            case op.Linear(router, _, out) if out in routes:
                operations[at] = replace(one, projection=_with_fixed_choice(router, routes[out]))
    bias = None if head.bias is None else head.bias[sample].copy()
    head = replace(head, weights=(sampled(weights),), bias=bias)
    decoder = op.Program(operations, decoder.hidden)
    return replace(architecture, encoder=None, audio=None, decoder=decoder, head=head)


def _one_of_each_kind(program: op.Program) -> list[op.Operation]:
    """A block comes with what stands before it, and with the block whose keys it attends to."""
    bounds = [0, *(block.operations.stop for block in program.blocks), len(program.operations)]
    runs = [
        [one for one in program.operations[start:stop] if not isinstance(one, op.KeepOutputs)]
        for start, stop in pairwise(bounds)
    ]
    kept = {_kind(run): at for at, run in reversed([*enumerate(runs)])}.values()
    read = {one.kv_layer for at in kept for one in runs[at] if isinstance(one, op.Attend)}
    return [
        operation
        for at, run in enumerate(runs)
        if at in kept or any(isinstance(one, op.StoreKV) and one.kv_layer in read for one in run)
        for operation in run
    ]


def _kind(value: object) -> object:
    """Its types, shapes and settings, without any float."""
    if isinstance(value, Tensor | np.ndarray):
        return value.dtype, value.shape
    if is_dataclass(value):
        return type(value), *(_kind(v) for name, v in vars(value).items() if name not in _PLACES)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(map(_kind, value))
    return value if isinstance(value, int | str) else type(value)


def _with_fixed_choice(router: op.Projection, route: op.Route) -> op.Projection:
    """At a near tie, rounding alone would have two back ends choose different experts."""
    experts = route.logits.width
    bias = np.full(experts, _NEVER_CHOSEN, np.float32)
    bias[np.linspace(experts - 1, 0, route.out.width // 2).astype(int)] = 0
    return replace(router, bias=bias if router.bias is None else bias + router.bias)
