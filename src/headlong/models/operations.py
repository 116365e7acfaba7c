"""The terms in which an architecture is described: buffers of rows, and operations on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from headlong.checkpoint.tensors import Tensor
from headlong.core.batch import Floats, Masking

Activation: TypeAlias = Literal["none", "relu", "silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True, eq=False)
class Buffer:
    """`width` floats for each row of a pass."""

    width: int


@dataclass(frozen=True)
class Norm:
    """Root-mean-square normalisation; with a bias, layer normalisation."""

    weight: Floats
    epsilon: float
    bias: Floats | None = None


@dataclass(frozen=True)
class Projection:
    """activation(norm(x) @ weights.T + bias), with the outputs of the weights side by side.

    A gated projection has two weights, and gives the first's activation times the second's output.
    """

    weights: tuple[Tensor, ...]
    norm: Norm | None = None
    bias: Floats | None = None
    activation: Activation = "none"
    gated: bool = False


@dataclass(frozen=True)
class Embed:
    table: Tensor
    scale: float
    out: Buffer


@dataclass(frozen=True)
class Load:
    """Takes the vector that each row brings."""

    out: Buffer


@dataclass(frozen=True)
class AddPositions:
    """Adds row `offset + position` of the table."""

    table: Tensor
    offset: int
    out: Buffer


@dataclass(frozen=True)
class Normalise:
    """Normalises `groups` neighbouring runs of each row, from column `offset` on."""

    norm: Norm
    source: Buffer
    out: Buffer
    add_to_out: bool = False
    offset: int = 0
    groups: int = 1


@dataclass(frozen=True)
class Linear:
    projection: Projection
    source: Buffer
    out: Buffer
    add_to_out: bool = False


@dataclass(frozen=True)
class RopeTable:
    """The cosines, then the sines, of each row's position times the frequencies."""

    frequencies: Floats
    out: Buffer


@dataclass(frozen=True)
class Rope:
    """Applies RoPE to the first `heads` heads of each row."""

    buffer: Buffer
    heads: int
    angles: Buffer


@dataclass(frozen=True)
class StoreKV:
    """Caches each row's keys, which start at column `offset`, and the values after them."""

    buffer: Buffer
    offset: int
    kv_layer: int


@dataclass(frozen=True)
class Attend:
    """Attends to what each row sees in one layer of the KV cache; if `cross`, to its source."""

    queries: Buffer
    out: Buffer
    kv_layer: int
    heads: int
    scale: float
    cross: bool = False
    # [heads, 2 * reach + 1], for keys from `reach` before the query to `reach` after it.
    distance_bias: Floats | None = None
    # A row attends only to this many of the latest keys, its own included.
    window: int | None = None
    # Or only to the keys within this distance of its own, on either side.
    radius: int | None = None


@dataclass(frozen=True)
class KeepOutputs:
    """Goes on with only the rows that get scores. Other buffers than these lose their meaning."""

    buffers: tuple[Buffer, ...]


Operation: TypeAlias = (
    Embed
    | Load
    | AddPositions
    | Normalise
    | Linear
    | RopeTable
    | Rope
    | StoreKV
    | Attend
    | KeepOutputs
)


@dataclass(frozen=True)
class AttentionHeads:
    queries: int
    keys: int
    size: int


@dataclass(frozen=True)
class Block:
    """The operations of an attention or feed-forward block. They only add to the hidden state."""

    layer: int
    operations: range


@dataclass(frozen=True)
class Program:
    operations: Sequence[Operation]
    hidden: Buffer
    blocks: Sequence[Block] = ()


def layer_bounds(blocks: Sequence[Block], operations: int) -> list[int]:
    """The operation at which each layer starts, and then the end."""
    starts = {block.layer: block.operations.start for block in reversed(blocks)}
    return [*sorted(starts.values()), operations]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """An encoder leaves its result in the KV cache: the keys and values for cross-attention."""

    encoder: Program | None = None
    decoder: Program
    head: Projection
    heads: AttentionHeads
    # The most tokens of the encoder's input; without an encoder, of prompt and answer together.
    context_length: int
    # The positions that a table of embeddings holds, if the model has one.
    positions: int | None = None
    masking: Masking | None = None

    @property
    def kv_layers(self) -> int:
        return 1 + max(one.kv_layer for one in self.decoder.operations if isinstance(one, StoreKV))
