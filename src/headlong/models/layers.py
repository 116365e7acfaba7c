"""Puts blocks together into the program of an encoder or a decoder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

from headlong.checkpoint.tensors import Tensor
from headlong.core.batch import Floats
from headlong.core.errors import HeadlongError
from headlong.models import operations as op


@dataclass(frozen=True)
class Attention:
    # Gives the queries, then any keys and values, and last any gates.
    inputs: op.Projection
    output: op.Projection
    _: KW_ONLY
    scale: float
    # Where they are not the model's usual ones.
    heads: op.AttentionHeads | None = None
    # Of the queries, the keys and the values, as far as listed. Each spans one head, or all.
    norms: Sequence[op.Norm] = ()
    # The slope and the period of a `ScaleByPosition` on the queries.
    query_scaling: tuple[float, int] | None = None
    angles: op.Buffer | None = None
    distance_bias: Floats | None = None
    window: int | None = None
    radius: int | None = None
    softcap: float | None = None
    sinks: Floats | None = None
    # Whether the sigmoid of a gate scales each of the heads' results.
    gated: bool = False
    output_norm: op.Norm | None = None
    # A layer may "store" its keys and values for later layers, which "reuse" them.
    kv_sharing: Literal["none", "store", "reuse"] = "none"
    # Where given, it reads the first and overwrites the second, in place of the hidden state.
    source: op.Buffer | None = None
    out: op.Buffer | None = None


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts. `up` and `down` stack the weights of all."""

    router: op.Projection
    up: op.Projection
    down: op.Projection
    active: int
    renormalise: bool = True
    scales: Floats | None = None


class Layers:
    """Collects the operations. Each block adds to the hidden state."""

    def __init__(
        self,
        embedding: Tensor | op.Buffer,
        heads: op.AttentionHeads,
        scale: float = 1.0,
        residual_scale: float = 1.0,
    ) -> None:
        """With a buffer in the place of a table, the caller's first operations must fill that."""
        self._heads, self._residual_scale = _grouped(heads), residual_scale
        self._operations: list[op.Operation] = []
        if isinstance(embedding, op.Buffer):
            self.hidden = embedding
        else:
            self.hidden = op.Buffer(embedding.shape[1])
            self.add(op.Embed(embedding, scale, self.hidden))
        self.other_kv_shapes: dict[int, op.KVShape] = {}
        # What the layers after the last one with keys of its own read, besides the hidden state.
        self.lasting: list[op.Buffer] = []
        self._buffers: dict[tuple[str, int], op.Buffer] = {}
        self._blocks: list[op.Block] = []
        self._layer = 0

    def program(self) -> op.Program:
        return op.Program(self._operations, self.hidden, self._blocks)

    def add(self, *operations: op.Operation) -> None:
        self._operations += operations

    def buffer(self, role: str, width: int) -> op.Buffer:
        """All layers use the same one for a role."""
        return self._buffers.setdefault((role, width), op.Buffer(width))

    @contextmanager
    def block(self, *, ends_layer: bool = False) -> Iterator[None]:
        first = len(self._operations)
        yield
        self._blocks.append(op.Block(self._layer, range(first, len(self._operations))))
        self._layer += ends_layer

    def project(
        self, layer: op.Projection, source: op.Buffer | None = None, role: str = "projected"
    ) -> op.Buffer:
        out = self.buffer(role, _outputs(layer))
        self.add(op.Linear(layer, source or self.hidden, out))
        return out

    def residual(
        self,
        layer: op.Projection,
        source: op.Buffer,
        norm: op.Norm | None = None,
        *,
        routing: op.Routing | None = None,
        out: op.Buffer | None = None,
    ) -> None:
        """Adds the layer's result to `out`, which is usually the hidden state."""
        layer, out = replace(layer, scale=self._residual_scale), out or self.hidden
        if norm is None:
            self.add(op.Linear(layer, source, out, True, routing))
        else:
            branch = self.buffer("branch", out.width)
            self.add(op.Linear(layer, source, branch, False, routing))
            self.add(op.Normalise(norm, branch, out, add_to_out=True))

    def add_positions(self, table: Tensor, offset: int = 0) -> None:
        self.add(op.AddPositions(table, offset, self.hidden))

    def normalise(self, norm: op.Norm | None) -> None:
        if norm is not None:
            self.add(op.Normalise(norm, self.hidden, self.hidden))

    def self_attention(self, kv_layer: int, attention: Attention, *, last: bool = False) -> None:
        """After the `last` layer that stores keys, only the rows that get scores go on."""
        heads = _grouped(attention.heads or self._heads)
        if (heads.keys, heads.size) != (self._heads.keys, self._heads.size):
            self.other_kv_shapes[kv_layer] = op.KVShape(heads.keys, heads.size)
        # A draft may skip the block, and later layers would still read these keys.
        early = attention.kv_sharing == "store"
        projected = self._queries_keys_values(kv_layer, attention, heads, last) if early else None
        with self.block():
            projected = projected or self._queries_keys_values(kv_layer, attention, heads, last)
            self._attend(kv_layer, attention, heads, projected, cross=False)

    def cross_attention(self, kv_layer: int, attention: Attention) -> None:
        with self.block():
            queries = self.project(attention.inputs)
            self._attend(kv_layer, attention, self._heads, queries, cross=True)

    def feed_forward(self, up: op.Projection, down: op.Projection) -> None:
        with self.block(ends_layer=True):
            self.residual(down, self.project(up))

    def experts(
        self, mixture: Mixture, norm: op.Norm | None = None, *, out: op.Buffer | None = None
    ) -> None:
        """Adds their weighted sum, as `residual` does."""
        logits = self.project(replace(mixture.router, quantizable=False), role="router")
        routes = self.buffer("routes", 2 * mixture.active)
        routing = op.Routing(routes, logits.width)
        inner = self.buffer("experts", _outputs(mixture.up) // routing.experts * mixture.active)
        self.add(op.Route(logits, routes, mixture.renormalise, mixture.scales))
        self.add(op.Linear(mixture.up, self.hidden, inner, routing=routing))
        self.residual(mixture.down, inner, norm, routing=replace(routing, sums=True), out=out)

    def transform(self, layer: op.Projection) -> None:
        """Ends with a linear layer, whose result takes the place of the hidden state."""
        self.hidden = self.project(layer, role="branch")

    def store_cross_kv(self, keys_values: Sequence[op.Projection]) -> None:
        """Ends an encoder, by caching what each decoder layer's cross-attention will read."""
        for kv_layer, layer in enumerate(keys_values):
            self.add(op.StoreKV(self.project(layer), 0, kv_layer))

    def _queries_keys_values(
        self, kv_layer: int, attention: Attention, heads: op.AttentionHeads, last: bool
    ) -> op.Buffer:
        projected = self.project(attention.inputs, attention.source)
        stores = attention.kv_sharing != "reuse"
        queries, keys, offset = heads.queries * heads.size, heads.keys * heads.size, 0
        for norm, width in zip(attention.norms, (queries, keys, keys), strict=False):
            groups = width // len(norm.weight)
            self.add(op.Normalise(norm, projected, projected, offset=offset, groups=groups))
            offset += width
        if attention.query_scaling:
            self.add(op.ScaleByPosition(projected.columns(0, queries), *attention.query_scaling))
        if angles := attention.angles:
            size = None if angles.width == heads.size else heads.size
            self.add(op.Rope(projected, heads.queries + stores * heads.keys, angles, size))
        if stores:
            self.add(op.StoreKV(projected, queries, kv_layer))
        if last:
            self.add(op.KeepOutputs((self.hidden, projected, *self.lasting)))
        return projected

    def _attend(
        self,
        kv_layer: int,
        attention: Attention,
        heads: op.AttentionHeads,
        projected: op.Buffer,
        *,
        cross: bool,
    ) -> None:
        mixed = self.buffer("mixed", heads.queries * heads.size)
        attend = op.Attend(
            projected,
            mixed,
            kv_layer,
            heads.queries,
            attention.scale,
            cross,
            attention.distance_bias,
            attention.window,
            attention.radius,
            attention.softcap,
            attention.sinks,
        )
        self.add(attend)
        if attention.gated:
            gates = projected.columns(projected.width - mixed.width)
            self.add(op.Multiply(mixed.columns(), mixed.columns(), gates, "sigmoid"))
        if attention.out:
            self.add(op.Linear(attention.output, mixed, attention.out))
        else:
            self.residual(attention.output, mixed, attention.output_norm)


def _outputs(layer: op.Projection) -> int:
    return sum(weight.shape[0] for weight in layer.weights) // (2 if layer.gated else 1)


def _grouped(heads: op.AttentionHeads) -> op.AttentionHeads:
    if heads.queries % heads.keys:
        raise HeadlongError(
            f"config.json gives {heads.queries} attention heads, which is not a multiple of "
            f"its {heads.keys} key heads."
        )
    return heads
