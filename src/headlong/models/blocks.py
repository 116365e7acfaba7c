"""The blocks that transformers are made of."""

from collections.abc import Sequence

import numpy as np

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Tensor
from headlong.checkpoint.weights import Weights
from headlong.core.batch import Floats
from headlong.core.errors import HeadlongError, NotNativeError, brief
from headlong.models import operations as op

# The native engine's limit on layers, on heads and on the size of a head.
MAX_EXTENT = 4096

_ACTIVATIONS: dict[str, op.Activation] = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation_named(name: str, config: Config) -> op.Activation:
    if name not in _ACTIVATIONS:
        raise NotNativeError(
            f"The native engine lacks the activation {brief(name)} of {config.where}."
        )
    return _ACTIVATIONS[name]


def equal_heads(config: Config, key: str, width: int) -> op.AttentionHeads:
    """As many heads as `key` says, which divide the width among them."""
    count = config.size(key, high=MAX_EXTENT)
    if width % count or width // count > MAX_EXTENT:
        raise HeadlongError(f"{key!r} in {config.where} does not divide {width} into heads.")
    return op.AttentionHeads(count, count, width // count)


def tied_pair(
    config: Config, weights: Weights, names: Sequence[str], width: int, usually_tied: bool = True
) -> list[Tensor]:
    """The embedding and the LM head."""
    tied = names if config.flag("tie_word_embeddings", usually_tied) else []
    return [weights.tied(name, tied, config.size("vocab_size"), width) for name in names]


def layer_norm(weights: Weights, name: str, width: int, epsilon: float) -> op.Norm:
    weight, bias = (weights.floats(f"{name}.{part}", width) for part in ("weight", "bias"))
    return op.Norm(weight, epsilon, bias)


def projection(
    weights: Weights,
    inputs: int,
    outputs: dict[str, int],
    *,
    norm: op.Norm | None = None,
    bias: bool = False,
    activation: op.Activation = "none",
    gated: bool = False,
) -> op.Projection:
    """The linear layers that `outputs` names, fused into one."""
    matrices = tuple(weights.tensor(f"{name}.weight", n, inputs) for name, n in outputs.items())
    biases = [weights.floats(f"{name}.bias", n) for name, n in outputs.items() if bias]
    return op.Projection(
        matrices, norm, np.concatenate(biases) if bias else None, activation, gated
    )


class Layers:
    """Collects the operations of an encoder or a decoder. Each block adds to the hidden state."""

    def __init__(self, embedding: Tensor, heads: op.AttentionHeads, scale: float = 1.0) -> None:
        if heads.queries % heads.keys:
            raise HeadlongError(
                f"config.json gives {heads.queries} attention heads, which is not a multiple of "
                f"its {heads.keys} key heads."
            )
        self._heads = heads
        self._hidden = op.Buffer(embedding.shape[1])
        self._mixed = op.Buffer(heads.queries * heads.size)
        self._branch = op.Buffer(embedding.shape[1])
        self._projected: dict[int, op.Buffer] = {}
        self._operations: list[op.Operation] = [op.Embed(embedding, scale, self._hidden)]
        self._blocks: list[op.Block] = []
        self._layer = 0

    def program(self) -> op.Program:
        return op.Program(self._operations, self._hidden, self._blocks)

    def add_positions(self, table: Tensor, offset: int = 0) -> None:
        self._operations.append(op.AddPositions(table, offset, self._hidden))

    def normalise(self, norm: op.Norm | None) -> None:
        if norm is not None:
            self._operations.append(op.Normalise(norm, self._hidden, self._hidden))

    def rope_table(self, frequencies: Floats) -> op.Buffer:
        angles = op.Buffer(2 * len(frequencies))
        self._operations.append(op.RopeTable(frequencies, angles))
        return angles

    def self_attention(
        self,
        kv_layer: int,
        queries_keys_values: op.Projection,
        output: op.Projection,
        *,
        scale: float,
        angles: op.Buffer | None = None,
        distance_bias: Floats | None = None,
        window: int | None = None,
        radius: int | None = None,
        head_norms: tuple[op.Norm, op.Norm] | None = None,
        output_norm: op.Norm | None = None,
        last: bool = False,
    ) -> None:
        heads, mixed, first = self._heads, self._mixed, len(self._operations)
        projected = self._project(queries_keys_values)
        if head_norms is not None:
            of_queries, of_keys = head_norms
            self._operations += [
                op.Normalise(of_queries, projected, projected, groups=heads.queries),
                op.Normalise(of_keys, projected, projected, False, mixed.width, heads.keys),
            ]
        if angles is not None:
            self._operations.append(op.Rope(projected, heads.queries + heads.keys, angles))
        self._operations.append(op.StoreKV(projected, mixed.width, kv_layer))
        if last:
            # The other rows of a prompt were needed only for their keys and values.
            self._operations.append(op.KeepOutputs((self._hidden, projected)))
        attend = op.Attend(
            projected, mixed, kv_layer, heads.queries, scale, False, distance_bias, window, radius
        )
        self._operations += [attend, *self._residual(output, mixed, output_norm)]
        self._end_block(first)

    def cross_attention(
        self, kv_layer: int, queries: op.Projection, output: op.Projection, *, scale: float
    ) -> None:
        first = len(self._operations)
        projected = self._project(queries)
        attend = op.Attend(projected, self._mixed, kv_layer, self._heads.queries, scale, cross=True)
        self._operations += [attend, *self._residual(output, self._mixed, None)]
        self._end_block(first)

    def feed_forward(
        self, up: op.Projection, down: op.Projection, output_norm: op.Norm | None = None
    ) -> None:
        """Ends a layer."""
        first = len(self._operations)
        projected = self._project(up)
        self._operations += self._residual(down, projected, output_norm)
        self._end_block(first)
        self._layer += 1

    def transform(self, layer: op.Projection) -> None:
        """Ends with a linear layer, whose result takes the place of the hidden state."""
        self._operations.append(op.Linear(layer, self._hidden, self._branch))
        self._hidden = self._branch

    def store_cross_kv(self, keys_values: Sequence[op.Projection]) -> None:
        """Ends an encoder, by caching what each decoder layer's cross-attention will read."""
        for kv_layer, layer in enumerate(keys_values):
            projected = self._project(layer)
            self._operations.append(op.StoreKV(projected, 0, kv_layer))

    def _end_block(self, first: int) -> None:
        self._blocks.append(op.Block(self._layer, range(first, len(self._operations))))

    def _project(self, layer: op.Projection) -> op.Buffer:
        width = sum(weight.shape[0] for weight in layer.weights) // (2 if layer.gated else 1)
        out = self._projected.setdefault(width, op.Buffer(width))
        self._operations.append(op.Linear(layer, self._hidden, out))
        return out

    def _residual(
        self, layer: op.Projection, source: op.Buffer, norm: op.Norm | None
    ) -> list[op.Operation]:
        if norm is None:
            return [op.Linear(layer, source, self._hidden, add_to_out=True)]
        branch = self._branch
        return [op.Linear(layer, source, branch), op.Normalise(norm, branch, self._hidden, True)]
