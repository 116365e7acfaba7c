"""A trained drafter's networks. One description serves training and drafting."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from headlong.core.batch import Floats
from headlong.models import operations as op

# A tensor whose name starts so stands for one of the target's, and is not stored with a drafter.
SHARED = "target."
MAX_SPAN = 32


@dataclass(frozen=True)
class DraftNetwork:
    operations: Sequence[op.Operation]
    result: op.Buffer
    # How many hidden states lie side by side in one row's result.
    spread: int = 1
    # Without one of its own, it scores tokens with the design's.
    head: op.Projection | None = None
    # The vector that the rows of the next step bring.
    feedback: op.Buffer | None = None


@dataclass(frozen=True, kw_only=True)
class DraftNetworks:
    kind: str
    # How many tokens ahead it learned to draft.
    span: int
    networks: Mapping[str, DraftNetwork]
    head: op.Projection
    # The target's token for each of the head's rows. Empty if it has them all.
    shortlist: npt.NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))


@dataclass(frozen=True, kw_only=True)
class DrafterDesign(DraftNetworks):
    """Its networks attend to the target's KV cache, so they need no prefill."""

    # The embeddings that stand for the tokens ahead, if the kind has any.
    masks: Floats | None
    # See speculative/trained/rescoring.py.
    ngrams: npt.NDArray[np.int32]


def shared_names(decoder: Iterable[object]) -> dict[int, str]:
    """What a drafter calls the weights of the target's decoder, by their operation's number."""
    names, linear = {}, 0
    for number, operation in enumerate(decoder):
        if isinstance(operation, op.Embed) and operation.takes_vectors:
            names[number] = f"{SHARED}tokens"
        elif isinstance(operation, op.AddPositions):
            names[number] = f"{SHARED}positions"
        elif isinstance(operation, op.Linear):
            names[number] = f"{SHARED}linear.{linear}"
            linear += 1
    return names
