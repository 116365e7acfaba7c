"""A loaded model as the engine sees it, and the cheaper forms of its decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from headlong.core.batch import Floats, ModelRunner, Scores
from headlong.core.draft import DraftShape


class DecoderVariant(ModelRunner, Protocol):
    @property
    def pass_bytes(self) -> int:
        """The bytes of weights that a pass reads."""

    @property
    def row_products(self) -> int:
        """The multiply-adds of one row."""


class ShortlistedRunner(DecoderVariant, Protocol):
    """Scores only some tokens. The others' logits are minus infinity."""

    def restrict(self, tokens: Sequence[int]) -> None:
        """This is quick if the tokens start with those that it had."""


class QuantizedCopy(Protocol):
    """The decoder with its weights quantized. It is built a matrix at a time."""

    @property
    def bytes(self) -> int:
        """Once it is built."""

    @property
    def runner(self) -> DecoderVariant | None:
        """None until it is built."""

    def has_room(self) -> bool:
        """Whether the machine can spare the memory."""

    def build_some(self) -> None: ...

    def shortlisted(self, tokens: Sequence[int]) -> ShortlistedRunner:
        """Once it is built."""


class Variants(Protocol):
    @property
    def block_layers(self) -> Sequence[int]:
        """For each attention or feed-forward block in turn, its layer. Both count from 0."""

    @property
    def layerwise(self) -> ModelRunner:
        """The LM head on every layer. Of n output rows, score l * n + i is row i's at layer l."""

    @property
    def attending(self) -> ModelRunner:
        """The decoder, with scores that also tell `attention`."""

    def attention(self, scores: Scores) -> Floats:
        """The last layer's, from each output row to each entry of its table; zeros pad it."""

    def skipping(self, blocks: frozenset[int]) -> DecoderVariant:
        """The decoder without these blocks."""

    def first_layers(self, count: int) -> DecoderVariant:
        """The decoder that exits after so many layers."""

    def hidden_state(self, scores: Scores, row: int) -> Floats:
        """The LM head's input for a row of the decoder, a variant or a draft head."""

    def embeddings(self, tokens: Sequence[int]) -> Floats:
        """The vectors with which a GIVEN row stands for one of these tokens."""

    def twin(self) -> "Backend":
        """The same weights with a KV cache of their own, which another thread may use."""

    def quantized(self, bits: int) -> QuantizedCopy | None:
        """The one copy with 4 or 8 bits, or None if the model's own weights have no more."""

    def read_kv(self, layer: int, slots: Sequence[int], /) -> Floats:
        """The KV cache, as [slots, keys and values, heads, head size]."""

    def fingerprint(self) -> str:
        """Names the weights, alike at every precision and on every back end."""


@dataclass(frozen=True)
class Masking:
    """How a bidirectional model predicts a masked position."""

    # The mask token. None until the tokenizer has named it.
    token: int | None
    # The row that predicts a position stands this many before it.
    shift: int = 0
    # If given, a row sees only the prompt, the earlier blocks of this size, and its own block.
    block: int | None = None
    # Whether it fills the gaps of a text, and does not answer it.
    fills_gaps: bool = False


@dataclass(frozen=True)
class Backend:
    """A loaded model, as the decoding loops see it."""

    decoder: ModelRunner
    encoder: ModelRunner | None
    vocabulary_size: int
    slot_bytes: int
    # How many slots the machine's memory can comfortably hold.
    slot_budget: int
    # The bytes of weights that a decoder pass reads, and the multiply-adds of one of its rows.
    pass_bytes: int
    row_products: int
    # The share of those multiply-adds that only rows with scores need.
    head_share: float
    # The widest draft that the decoder can verify and roll back.
    drafts: DraftShape = DraftShape.TREE
    # Whether one sequence's KV cache slots can serve another.
    shares_slots: bool = True
    # How many rows a pass carries for free, where the bytes of the weights do not tell.
    free_rows: float | None = None
    # Every back end that implements backends.executor.Executor has these.
    variants: Variants | None = None
    masking: Masking | None = None
