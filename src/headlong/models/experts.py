"""The weights of a mixture's experts, however a checkpoint stacks them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Deferred, Stored, Tensor, widen
from headlong.checkpoint.weights import Weights
from headlong.models import operations as op
from headlong.models.layers import Mixture
from headlong.models.llama import Llama
from headlong.models.settings import MAX_EXTENT


class ExpertSizes(NamedTuple):
    experts: int
    active: int
    inner: int

    @staticmethod
    def read(
        config: Config, experts: str, inner: str, active: str = "num_experts_per_tok"
    ) -> "ExpertSizes":
        count = config.size(experts, high=MAX_EXTENT)
        return ExpertSizes(count, config.size(active, high=count), config.size(inner))


def mixture(
    model: Llama, sizes: ExpertSizes, router: str, experts: str, norm: op.Norm | None
) -> Mixture:
    """Of the modules with these names. The router and the experts read the same norm."""
    routing = model.weights.tensor(f"{router}.weight", sizes.experts, model.width)
    gates, ups, downs = expert_weights(model.weights, experts, sizes, model.width)
    return Mixture(
        op.Projection((routing,), norm),
        op.Projection((gates, ups), norm, None, model.activation(), gated=True),
        op.Projection((downs,)),
        sizes.active,
    )


def expert_weights(weights: Weights, module: str, sizes: ExpertSizes, width: int) -> list[Tensor]:
    """The gate, up and down matrices, each with the rows of all experts."""
    count, inner = sizes.experts, sizes.inner
    shapes = {"gate_proj": (inner, width), "up_proj": (inner, width), "down_proj": (width, inner)}
    if weights.has(f"{module}.gate_proj.stacked"):
        stacks = (weights.tensor(f"{module}.{p}.stacked", count, *shapes[p]) for p in shapes)
        return [*map(flattened, stacks)]
    if weights.has(f"{module}.0.gate_proj.weight"):
        return [
            _joined([weights.tensor(f"{module}.{n}.{part}.weight", *shape) for n in range(count)])
            for part, shape in shapes.items()
        ]
    fused = weights.tensor(f"{module}.gate_up_proj", count, 2 * inner, width)
    down = weights.tensor(f"{module}.down_proj", count, width, inner)
    return [flattened(fused, slice(inner)), flattened(fused, slice(inner, None)), flattened(down)]


def flattened(stack: Tensor, rows: slice = slice(None)) -> Tensor:
    """These rows of each matrix in a stack, as one matrix."""
    experts, outputs, inputs = stack.shape
    count = experts * len(range(outputs)[rows])
    return stack.derived((count, inputs), lambda stored: stored[:, rows].reshape(count, -1))


def releasing(tensors: Sequence[Tensor]) -> Callable[[], None]:
    def release() -> None:
        for tensor in tensors:
            tensor.release()

    return release


def _joined(parts: Sequence[Tensor]) -> Tensor:
    first, alike = parts[0], len({part.dtype for part in parts}) == 1

    def join() -> Stored:
        return np.concatenate([part.stored if alike else widen(part.stored) for part in parts])

    deferred = Deferred((len(parts) * first.shape[0], first.shape[1]), join)
    return Tensor(first.name, first.dtype if alike else "F32", deferred, releasing(parts))
