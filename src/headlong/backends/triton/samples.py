"""Describes the rows to sample, as `kernels/sampling.py` reads them."""

import math
import struct
from collections.abc import Mapping

import numpy as np

from headlong.backends.triton.cache import Integers
from headlong.backends.triton.kernels.ranking import HEAD_HEADER
from headlong.backends.triton.kernels.sampling import SAMPLING_RECORD, TOP_K
from headlong.core.batch import RowSampling

# The kernel finds the top k one at a time. More are left to the host.
_MAX_TOP_K = 1024
# Once a block's rows have this many edits, later ones wait until the verifier reaches them.
_MAX_EDITS = 2**14
_MAX_FLOAT = float(np.finfo(np.float32).max)
_RECORD = struct.Struct("=5iQ3f")


def describe_samples(
    rows: int, vocabulary: int, wanted: Mapping[int, RowSampling]
) -> tuple[Integers, dict[int, RowSampling]]:
    """The records and their edits, and those of the wanted rows that they ask for.

    The kernel lacks Whisper's rules for timestamps, so such rows are left to the host.
    """
    records = np.zeros((rows, SAMPLING_RECORD.value), np.int32)
    records[:, TOP_K.value] = -1
    lists, count, asked = [records.ravel()], 0, {}
    for row, sampling in wanted.items():
        temperature, top_k, top_p, min_p, seed = sampling.sampler.settings
        top_k = 1 if temperature == 0 else top_k if top_k < vocabulary else 0
        if top_k > _MAX_TOP_K or count > _MAX_EDITS or sampling.processors.timestamps:
            continue
        position, start = len(sampling.answer) + len(sampling.path), 3 * count
        bans_all, edits = False, records.ravel()[:0]
        if sampling.processors.act(position):
            bans_all, edits = sampling.processors.edits(sampling.tokens)
        record = _RECORD.pack(
            top_k,
            bans_all,
            len(edits) // 3,
            HEAD_HEADER.value + records.size + start,
            position,
            seed,
            min(1 / temperature, _MAX_FLOAT) if temperature else 0.0,
            min(top_p, 1.0),
            math.log(min_p) if min_p else -math.inf,
        )
        records[row], asked[row] = np.frombuffer(record, np.int32), sampling
        lists.append(edits)
        count += len(edits) // 3
    return np.concatenate(lists), asked
