"""The terms in which an architecture is described: buffers of rows, and operations on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from headlong.checkpoint.tensors import Tensor
from headlong.core.batch import Floats, Masking

# "clamped_swiglu" is for gated projections only. With the gate at most 7 and the value within 7 of
# zero, it gives gate * sigmoid(1.702 * gate) * (value + 1).
Activation: TypeAlias = Literal[
    "none", "relu", "silu", "gelu", "gelu_tanh", "sigmoid", "tanh", "clamped_swiglu"
]


@dataclass(frozen=True, eq=False)
class Buffer:
    """`width` floats for each row of a pass."""

    width: int

    def columns(self, offset: int = 0, width: int | None = None) -> "Columns":
        return Columns(self, offset, self.width - offset if width is None else width)


@dataclass(frozen=True)
class Columns:
    buffer: Buffer
    offset: int
    width: int


@dataclass(frozen=True)
class Norm:
    """Root-mean-square normalisation; with a bias, layer normalisation."""

    weight: Floats
    epsilon: float
    bias: Floats | None = None


@dataclass(frozen=True)
class Projection:
    """scale * activation(norm(x) @ weights.T + bias), with the weights' outputs side by side.

    A gated projection has two weights, and gives the first's activation times the second's output.
    """

    weights: tuple[Tensor, ...]
    norm: Norm | None = None
    bias: Floats | None = None
    activation: Activation = "none"
    gated: bool = False
    scale: float = 1.0
    # False for a small matrix whose errors cost much, such as a router.
    quantizable: bool = True


@dataclass(frozen=True)
class Embed:
    table: Tensor
    scale: float
    out: Buffer
    # Whether a GIVEN row takes its vector here. In a model's further tables it gets zeros.
    takes_vectors: bool = True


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
class Multiply:
    """out = source * activation(gate) * scale. A gate that is one column wide serves all columns.

    `out` may be the very columns of `source` or of `gate`, and must not overlap them otherwise.
    """

    source: Columns
    out: Columns
    gate: Columns | None = None
    activation: Activation = "none"
    scale: float = 1.0
    add_to_out: bool = False


@dataclass(frozen=True)
class ScaleByPosition:
    """Multiplies by 1 + slope * ln(1 + position // period)."""

    columns: Columns
    slope: float
    period: int


@dataclass(frozen=True)
class Route:
    """Chooses the experts with the highest logits, best first and the lowest number among equals.

    `out` gets their numbers, and then their weights: the softmax of their logits, which is taken
    over the chosen experts if `renormalise` and else over all, times their `scales`.
    """

    logits: Buffer
    out: Buffer
    renormalise: bool = True
    scales: Floats | None = None


@dataclass(frozen=True)
class Routing:
    """Each of a projection's weights, and its bias, stacks those of all experts along the outputs.

    The first projection of a mixture gives the outputs of a row's experts side by side. One that
    `sums` takes such inputs, and adds up its experts' weighted outputs in the order of `routes`.
    """

    routes: Buffer
    experts: int
    sums: bool = False

    @property
    def active(self) -> int:
        return self.routes.width // 2


@dataclass(frozen=True)
class Linear:
    projection: Projection
    source: Buffer
    out: Buffer
    add_to_out: bool = False
    routing: Routing | None = None


@dataclass(frozen=True)
class RopeTable:
    """The cosines, then the sines, of each row's position times the frequencies, times `scale`."""

    frequencies: Floats
    out: Buffer
    scale: float = 1.0
    # LongRoPE. A row from this position on sees a sequence in which every row had these instead.
    long_frequencies: Floats | None = None
    long_from: int = 0


@dataclass(frozen=True)
class Rope:
    """Applies RoPE to the first `heads` heads of each row."""

    buffer: Buffer
    heads: int
    angles: Buffer
    # Given where heads are wider than the angles. Only the start of each is then rotated.
    head_size: int | None = None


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
    # A score becomes softcap * tanh(score / softcap).
    softcap: float | None = None
    # For each head, a logit that joins the softmax and has no value.
    sinks: Floats | None = None


class KVShape(NamedTuple):
    """Of one layer of the KV cache."""

    heads: int
    size: int


class StateShape(NamedTuple):
    """Of one recurrent operation: the floats of its state, and of a record of one row's inputs."""

    state: int
    record: int


@dataclass(frozen=True)
class Convolve:
    """A causal convolution of each column by itself, along a row's ancestors."""

    source: Columns
    out: Buffer
    # [taps, columns]; the last tap is the row's own.
    weights: Floats
    state_layer: int
    bias: Floats | None = None
    activation: Activation = "none"

    @property
    def shape(self) -> StateShape:
        return StateShape((len(self.weights) - 1) * self.source.width, self.source.width)


@dataclass(frozen=True)
class ConvolveBlock:
    """A causal convolution of each column, within blocks of neighbouring rows of the pass.

    Tap t takes the row t before. Its weight is `weights[t]` plus one of the row's `corrections`,
    which are [taps, groups]: a group is a run of columns.
    """

    source: Buffer
    out: Buffer
    weights: Floats
    corrections: Columns
    block: int
    add_to_out: bool = False


@dataclass(frozen=True)
class Scan:
    """Mamba-2's recurrence along a row's ancestors or, with `betas`, the gated delta rule.

    Each head has a state S of [key size, value size], which starts as zeros. One row does:

        dt = softplus(time_step + time_step_bias)
        S *= exp(dt * rate)
        S += outer(key, sigmoid(beta) * (value - key @ S) if betas else dt * value)
        out = query @ S + skip * value
    """

    queries: Columns
    keys: Columns
    values: Columns
    # This, `betas` and the three arrays have one number for each head.
    time_steps: Columns
    out: Buffer
    # So many queries and keys serve the heads: each a run of neighbours, or if `tiled` in turn.
    key_heads: int
    rates: Floats
    time_step_bias: Floats
    state_layer: int
    betas: Columns | None = None
    skip: Floats | None = None
    tiled: bool = False

    @property
    def shape(self) -> StateShape:
        keys, values = self.keys.width, self.values.width
        return StateShape(keys // self.key_heads * values, keys + values + 2 * len(self.rates))


@dataclass(frozen=True)
class KeepOutputs:
    """Goes on with only the rows that get scores. Other buffers than these lose their meaning.

    No Convolve or Scan may follow.
    """

    buffers: tuple[Buffer, ...]


Operation: TypeAlias = (
    Embed
    | Load
    | AddPositions
    | Normalise
    | Multiply
    | ScaleByPosition
    | Route
    | Linear
    | RopeTable
    | Rope
    | StoreKV
    | Attend
    | Convolve
    | ConvolveBlock
    | Scan
    | KeepOutputs
)


@dataclass(frozen=True)
class AttentionHeads:
    queries: int
    keys: int
    size: int


@dataclass(frozen=True)
class Block:
    """An attention, recurrent or feed-forward block. Its operations add to the hidden state."""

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


@dataclass(frozen=True)
class AudioInput:
    """Of an encoder that loads a vector of features for each position, and takes no tokens."""

    mel_bins: int
    positions: int
    # Equal for two models whose encoders have the same weights.
    fingerprint: str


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
    audio: AudioInput | None = None
    # By layer of the KV cache, where that has other heads than `heads`.
    other_kv_shapes: Mapping[int, KVShape] = field(default_factory=dict)

    @property
    def kv_layers(self) -> int:
        programs = filter(None, [self.encoder, self.decoder])
        operations = (one for program in programs for one in program.operations)
        return 1 + max(one.kv_layer for one in operations if isinstance(one, StoreKV))

    @property
    def kv_shapes(self) -> list[KVShape]:
        usual = KVShape(self.heads.keys, self.heads.size)
        return [self.other_kv_shapes.get(layer, usual) for layer in range(self.kv_layers)]

    @property
    def state_shapes(self) -> list[StateShape]:
        """Recurrent operations number their layers in the order in which they run."""
        return [one.shape for one in self.decoder.operations if isinstance(one, Convolve | Scan)]
