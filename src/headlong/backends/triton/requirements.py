"""What the kernels need of a GPU, and of a model."""

import math
from collections.abc import Iterator

import torch
from triton import knobs

from headlong.backends.packing import Packer
from headlong.backends.recurrent.programs import sequence_bytes
from headlong.backends.triton import fit
from headlong.backends.triton.cache import cache_dtype
from headlong.core.errors import HeadlongError
from headlong.core.precision import CachePrecision, Precision
from headlong.models import operations as op

# Ampere, the first with tensor cores for bfloat16.
_MIN_CAPABILITY = 8, 0
# A model fits if this much context does too, or all that it has.
_MIN_CONTEXT = 8192
# For activations, logits and kernels.
_WORKING_BYTES = 2**29


def find_gpu(name: str) -> torch.device:
    if name == "cpu":
        if not knobs.runtime.interpret:
            raise HeadlongError("On the CPU it runs only in Triton's interpreter, for tests.")
        return torch.device("cpu")
    if knobs.runtime.interpret:
        raise HeadlongError("TRITON_INTERPRET is set.")
    if torch.version.cuda is None:
        raise HeadlongError(f"This PyTorch, {torch.__version__}, lacks CUDA.")
    if not torch.cuda.is_available():
        raise HeadlongError("PyTorch finds no CUDA device.")
    number = name.partition(":")[2]
    if number and int(number) >= (count := torch.cuda.device_count()):
        raise HeadlongError(f"There is no device {name}: the last one is cuda:{count - 1}.")
    device = torch.device("cuda", int(number) if number else torch.cuda.current_device())
    if torch.cuda.get_device_capability(device) < _MIN_CAPABILITY:
        raise HeadlongError(f"The {torch.cuda.get_device_name(device)} is older than Ampere.")
    return device


def require_fit(
    architecture: op.Architecture,
    precision: Precision,
    free_bytes: int,
    cache_precision: CachePrecision = "full",
) -> None:
    for what, count, most in _extents(architecture):
        if count > most:
            raise HeadlongError(f"The model has {count} {what}, and the kernels take {most}.")
    if (needed := needed_bytes(architecture, precision, cache_precision)) > free_bytes:
        raise HeadlongError(
            f"The model needs {needed / 2**30:.1f} GiB in the precision {precision}, and the GPU "
            f"has {free_bytes / 2**30:.1f} free."
        )


def needed_bytes(
    architecture: op.Architecture, precision: Precision, cache_precision: CachePrecision = "full"
) -> int:
    operations, (head,) = _operations(architecture), architecture.head.weights
    weights = Packer.planned_bytes(architecture, precision)
    is_tied = any(isinstance(one, op.Embed) and one.table is head for one in operations)
    if is_tied and (precision, head.dtype) == ("bfloat16", "BF16"):
        weights -= 2 * math.prod(head.shape)  # The head is then held as stored, and is the table.
    context = min(_MIN_CONTEXT, architecture.context_length)
    floats = context * sum(2 * heads * size for heads, size in architecture.kv_shapes)
    tables = (one for one in operations if isinstance(one, op.RopeTable))
    if any(one.long_frequencies is not None and one.long_from < context for one in tables):
        floats *= 2
    cache = floats * cache_dtype(precision, cache_precision).itemsize
    return weights + cache + sequence_bytes(architecture.state_shapes) + _WORKING_BYTES


def _extents(architecture: op.Architecture) -> Iterator[tuple[str, int, int]]:
    """What the kernels limit: its name, how many the model has, and the limit."""
    shapes = architecture.kv_shapes
    for one in _operations(architecture):
        match one:
            case op.Attend(kv_layer=layer, heads=heads):
                yield "floats in a head", shapes[layer].size, fit.MAX_HEAD_SIZE
                yield "query heads for each key head", heads // shapes[layer].heads, fit.MAX_GROUP
            case op.Route(logits):
                yield "experts", logits.width, fit.MAX_EXPERTS
            case op.Convolve(weights=weights):
                yield "taps in a convolution", len(weights), fit.MAX_TAPS
            case op.Scan(keys=keys, key_heads=heads):
                yield "floats in a recurrent layer's key", keys.width // heads, fit.MAX_STATE_KEY


def _operations(architecture: op.Architecture) -> list[op.Operation]:
    programs = filter(None, [architecture.encoder, architecture.decoder])
    return [one for program in programs for one in program.operations]
