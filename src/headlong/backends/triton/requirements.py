"""What the kernels need of a GPU, and of a model."""

import torch
from triton import knobs

from headlong.backends.triton.fit import MAX_GROUP, MAX_HEAD_SIZE
from headlong.checkpoint.tensors import Tensor
from headlong.core.errors import HeadlongError
from headlong.core.precision import Precision
from headlong.models import operations as op

# Ampere, the first with tensor cores for bfloat16.
_MIN_CAPABILITY = 8, 0
_BYTES = {"bfloat16": 2, "int8": 8.5 / 8, "int4": 4.5 / 8}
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


def require_fit(architecture: op.Architecture, precision: Precision, free_bytes: int) -> None:
    heads = architecture.heads
    if heads.size > MAX_HEAD_SIZE or heads.queries > MAX_GROUP * heads.keys:
        raise HeadlongError(
            f"Its heads are at most {MAX_HEAD_SIZE} wide, and {MAX_GROUP} for each key head."
        )
    if (needed := needed_bytes(architecture, precision)) > free_bytes:
        raise HeadlongError(
            f"The model needs {needed / 2**30:.1f} GiB in the precision {precision}, and the GPU "
            f"has {free_bytes / 2**30:.1f} free."
        )


def needed_bytes(architecture: op.Architecture, precision: Precision) -> int:
    programs = filter(None, [architecture.encoder, architecture.decoder])
    operations = [one for program in programs for one in program.operations]
    layers = {w for one in operations if isinstance(one, op.Linear) for w in one.projection.weights}
    tables = {one.table for one in operations if isinstance(one, op.Embed | op.AddPositions)}
    (head,) = architecture.head.weights

    def size(tensor: Tensor, precision: Precision) -> float:
        return tensor.stored.size * _BYTES.get(precision, tensor.stored.itemsize)

    weights = sum(size(one, precision) for one in layers) + sum(size(one, "full") for one in tables)
    as_stored = precision == "full" or (precision, head.dtype) == ("bfloat16", "BF16")
    if not (head in tables and as_stored):
        weights += size(head, "int8" if precision == "int4" else precision)
    heads, context = architecture.heads, min(_MIN_CONTEXT, architecture.context_length)
    floats = context * architecture.kv_layers * heads.keys * 2 * heads.size
    return int(weights) + floats * (4 if precision == "full" else 2) + _WORKING_BYTES
