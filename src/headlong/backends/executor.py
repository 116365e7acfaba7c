"""What a back end implements to run the programs of `models/`.

The other modules of this folder build the rest on it: the `Backend`, quantized self-drafts, layer
skipping, hidden states and draft heads. Activations stay on the device until `to_host` is called.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from headlong.core import _native
from headlong.core.batch import Floats, RowSampling, SequenceRows
from headlong.core.precision import CachePrecision, Precision
from headlong.models import operations as op

# A float32 matrix of the executor's own type. Others only index its rows and call `reshape`.
DeviceArray: TypeAlias = Any
# Does what the `growth` of each of these rows asks for.
TreeGrower: TypeAlias = Callable[[Sequence[SequenceRows]], None]


# In a `Walks` step: no row, record or snapshot; as `load`, the state that the last step left.
NONE = -1
# As `load`: the state before a sequence's first token.
ZEROS = -2
# As `load` or `save`: the state at fork 0 of this walk. FORK - 1 is that at fork 1, and so on.
FORK = -3


class Walks(NamedTuple):
    """The order in which every Convolve and Scan of a pass steps its state through the rows.

    A step is (row, record, load, save). It first loads a state: a snapshot, ZEROS or a fork. With
    a row of the pass, it then steps through that row, writes the row's output, and writes the row's
    inputs to the record if there is one. Without a row it replays the record, to the same bits.
    Last it saves the state as a snapshot or a fork. Snapshots and records are numbered places in
    the cache. None is both written and read in one pass, and each row has exactly one step.
    """

    # [steps, 4] of int32.
    steps: npt.NDArray[np.int32]
    # The first step of each walk, and then the end. A walk starts from a snapshot or ZEROS, and
    # shares no fork with another.
    starts: Sequence[int]
    # No walk has more forks.
    forks: int


class CompiledProgram(Protocol):
    def __call__(
        self, batch: Sequence[SequenceRows], vectors: Floats | None, walks: Walks | None = None, /
    ) -> Mapping[str, DeviceArray]:
        """Runs one pass, with the vectors that the rows bring, and returns outputs by name."""


class PackedMatrix(Protocol):
    """Weights in the executor's own layout."""

    @property
    def rows(self) -> int: ...
    @property
    def inputs(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    @property
    def free_rows(self) -> int:
        """How many rows take about as long as one, or 0 if the bytes of a weight tell that."""

    @property
    def exact(self) -> bool:
        """Whether it holds the weights as stored, and so can also serve as an embedding table."""

    def read(self, rows: Sequence[int], /) -> Floats:
        """Dequantized. A gated matrix may number its rows in any order."""

    def select(self, rows: Sequence[int], earlier: Self | None, /) -> Self:
        """These rows of a 4-bit matrix, after those of `earlier`, its previous selection."""


@dataclass(frozen=True)
class Output:
    """Appends the buffer's output rows, as they are at this step, to the output of that name."""

    name: str
    buffer: op.Buffer
    # Or all of its rows. No KeepOutputs may come before.
    every_row: bool = False


@dataclass(frozen=True)
class Prune:
    """Subtracts the centre, and zeroes what is then within the threshold, if a device `prunes`."""

    source: op.Buffer
    out: op.Buffer
    centre: float = 0.0
    threshold: float = 0.0


class Step(NamedTuple):
    operation: op.Operation | Output | Prune
    # The weights of a Linear, Embed or AddPositions, whose own tensors are left empty.
    matrix: Any = None
    # Of an Attend, names an output: for each output row, the heads' mean attention weight on each
    # entry of its table, or of its source. Zeros pad the rows to the longest of those.
    attention_output: str | None = None


class KVStorage(Protocol):
    """The KV cache's memory. It grows to hold any slot, snapshot or record that a pass writes.

    If memory can run out, it also has a method for `Backend.reserve`.
    """

    @property
    def slot_bytes(self) -> int: ...

    @property
    def bytes(self) -> int:
        """What it has allocated for keys and values."""

    def read(self, layer: int, slots: Sequence[int], /) -> Floats:
        """[slots, keys and values, heads, head size]"""

    def forget(self, slots: Sequence[int], /) -> None:
        """Its sliding layers may free these slots, and read zeros until they are written."""


@dataclass(frozen=True)
class CacheOptions:
    precision: CachePrecision = "full"
    # The layers in which no row attends beyond a window.
    sliding: Sequence[int] = ()
    # Whether attention may round its operands to 16 bits.
    rounded: bool = False


USUAL_CACHE = CacheOptions()


class DistantKeyMaker(Protocol):
    """Makes what a slot table of one cache can have as its `distant` keys."""

    def selection(self, blocks: int, sinks: int, upper_bound: bool, /) -> _native.BlockSelection:
        """See csrc/block_selection.h."""

    def compressed(
        self, key_bits: int, value_bits: int, channels: Sequence[Sequence[Sequence[int]]], /
    ) -> _native.CompressedKV:
        """See csrc/compressed_kv.h."""


class LogitsKernel(Protocol):
    """An LM head. It answers as `Scores` does, about the rows that it last prepared."""

    def prepare(self, hidden: DeviceArray, /) -> list[bool]:
        """Returns whether each row's logits are all finite."""

    def best(self, row: int, /) -> int: ...
    def top(self, row: int, count: int, /) -> list[tuple[int, float]]: ...
    def logits(self, row: int, /) -> Floats: ...
    def log_sum_exp(self, row: int, /) -> float: ...
    def sample(
        self,
        row: int,
        sampler: _native.NativeSampler,
        processors: _native.LogitsProcessors,
        answer: Sequence[int],
        /,
    ) -> int: ...
    def rough_top(self, row: int, count: int, /) -> list[tuple[int, float]]: ...
    def rough_logits(self, row: int, /) -> Floats: ...
    def logits_of(self, hidden: DeviceArray, row: int, tokens: Sequence[int], /) -> list[float]:
        """A few logits for one row of `hidden`. The prepared rows stay as they are."""


class SamplingKernel(LogitsKernel, Protocol):
    """The LM head of a device that `samples`."""

    def prepare_sampled(
        self, hidden: DeviceArray, wanted: Mapping[int, RowSampling], /
    ) -> list[bool]:
        """As `prepare`, and brings back what `sample` will be asked about these rows."""


@dataclass(frozen=True)
class DeviceTraits:
    """What the engine must know of where passes run. The defaults are a CPU's."""

    # Logits are computed when first asked for, this many rows at a time. That bounds their memory,
    # and the rows far behind a draft's first rejected token never get any.
    logit_rows: int = 84
    # Whether each question to the LM head is a transfer, so that rows are best sampled together.
    samples: bool = False
    # Counts the first runs of kernels and graphs. A pass that includes one is not worth timing.
    warm_ups: Callable[[], int] = int
    # Whether an encoder's pass over a long input takes long enough to be cut into pieces.
    cuts_passes: bool = True
    prunes: bool = True


class Executor(Protocol):
    """It is given back only matrices and caches of its own. A misfit raises ValueError."""

    @property
    def traits(self) -> DeviceTraits: ...

    def pack(
        self,
        parts: Sequence[npt.NDArray[Any]],
        gated: bool,
        precision: Precision,
        smoothing: Floats | None,
    ) -> PackedMatrix:
        """Stacks contiguous [outputs, inputs] arrays of float32, float16, or bfloat16 as uint16.

        A part may instead be [outputs, blocks] of one of the BLOCK_FORMATS. The parts can then
        differ in format, also those of a gated matrix, though all floats are of one type. Such a
        matrix is `exact` and holds every part at its stored size. It gets no `smoothing`, and
        `precision` says only how far its inputs may be rounded. Tables, LM heads and the stacked
        weights of experts have a single format.
        """

    def quantize(self, matrix: Any, precision: Precision, smoothing: Floats) -> PackedMatrix:
        """Each input's weights are multiplied by its smoothing factor, and the input divided."""

    def kv_cache(
        self,
        layers: Sequence[op.KVShape],
        precision: Precision,
        states: Sequence[op.StateShape] = (),
        options: CacheOptions = USUAL_CACHE,
    ) -> KVStorage:
        """`precision` is the model's."""

    def distant_keys(self, cache: Any) -> DistantKeyMaker | None:
        """None if its attention reads only the slots of a table."""

    def extend_cache(self, cache: Any, layers: Sequence[op.KVShape]) -> KVStorage:
        """One that shares the attention layers and the slots of `cache`, and has these after."""

    def compile(self, steps: Sequence[Step], cache: Any) -> CompiledProgram:
        """Many programs are kept for long, so none should hold activations between passes."""

    def lm_head(
        self, matrix: Any, projection: op.Projection, screened: bool = False
    ) -> LogitsKernel:
        """A `screened` one may keep a copy in few bits, to find the logits that it can skip."""

    def draft_loop(
        self, program: Any, head: Any, shortlist: Sequence[int], original_head: Any
    ) -> TreeGrower | None:
        """`head` scores the shortlist, or all tokens if it is empty, and the original its best.

        Without such a loop, the drafter sends the rows of each step itself.
        """

    def trained_loop(
        self, first: Any, step: Any, head: Any, shortlist: Sequence[int]
    ) -> TreeGrower | None:
        """The same for a trained drafter, whose root rows run on the program `first`.

        A row's output "feedback", if there is one, is the vector of its children's rows.
        """

    def to_host(self, array: DeviceArray) -> Floats:
        """A copy."""

    def concatenate(self, arrays: Sequence[DeviceArray]) -> DeviceArray:
        """Their rows, in a copy that later passes leave alone."""

    def usable_memory(self) -> int:
        """The bytes that weights and caches may take in all."""

    def available_memory(self) -> int:
        """The bytes that are free now."""
