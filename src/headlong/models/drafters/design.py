"""A drafter that reads the target's hidden states, and what it may know of that target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from headlong.checkpoint.tensors import Stored, Tensor
from headlong.core.batch import Floats
from headlong.core.errors import HeadlongError
from headlong.models import operations as op
from headlong.models.blocks import scaled
from headlong.models.designs import SHARED, DraftNetworks

TOKENS, HEAD = f"{SHARED}tokens", f"{SHARED}head"
# The names of the networks. The first takes the target's hidden states, and fills the KV cache.
CONTEXT, STEP, BLOCK = "context", "step", "block"


@dataclass(frozen=True)
class DraftTarget:
    name: str
    decoder: Sequence[object]
    depth: int
    width: int
    vocabulary: int
    kv_shapes: Sequence[op.KVShape]
    head: op.Projection
    # Gives the tensor that stands for TOKENS or HEAD.
    shared: Callable[[str], Tensor]
    # Some rows of its embeddings.
    embeddings: Callable[[Sequence[int]], Floats]

    @property
    def attentions(self) -> list[op.Attend]:
        return [one for one in self.decoder if isinstance(one, op.Attend)]

    @property
    def has_encoder(self) -> bool:
        return any(one.cross for one in self.attentions)

    def final_norm(self, state: op.Buffer) -> list[op.Operation]:
        """What turns its last layer's output into the state that its LM head multiplies."""
        if (norm := self.head.norm) is None:
            return []
        # A soft cap divides in the norm.
        factor = self.head.scale if self.head.activation == "tanh" else 1.0
        return [op.Normalise(scaled(norm, factor), state, state)]

    def misfit(self, reason: str) -> HeadlongError:
        return HeadlongError(f"{self.name} is a drafter for another model: {reason}.")

    def require(self, what: str, expected: int, actual: int) -> None:
        if expected != actual:
            raise self.misfit(f"it expects {expected:,} {what}, and this model has {actual:,}")


@dataclass(frozen=True)
class MarkovHead:
    """DSpark's: a bias on the logits, from the token before."""

    kind: str
    # By the target's token before, and by row of the LM head.
    previous: Stored
    following: Stored
    # The weights and bias of the gate, or of the recurrent cell.
    mixing: tuple[Floats, Floats] | None = None


@dataclass(frozen=True)
class ConfidenceHead:
    """DSpark's: the logit that a position's token is accepted."""

    weights: Floats
    bias: Floats


@dataclass(frozen=True)
class CandidateSelector:
    """DFlash 2's: rescores a position's best tokens, given the token before."""

    predecessors: Stored
    successors: Stored
    projection: Floats
    candidates: int
    softcap: float | None


@dataclass(frozen=True)
class TokenClusters:
    """Gemma 4's. The LM head scores the clusters, and only the tokens of the best get logits."""

    # [clusters, tokens], and with a last axis for the tokens' rows of the whole head.
    tokens: Stored
    rows: Stored
    active: int


Rescoring: TypeAlias = MarkovHead | CandidateSelector | TokenClusters


@dataclass(frozen=True, kw_only=True)
class FeatureDesign(DraftNetworks):
    # It reads the inputs of these layers, side by side; the target's depth is its last output.
    # Without any, it reads only that output, and only for the newest token.
    aux_layers: tuple[int, ...]
    # Its own layers of the KV cache, which are numbered on from the target's.
    kv_shapes: Sequence[op.KVShape] = ()
    # No row sees further back.
    window: int | None = None
    # Of a block: its rows, the token of all but the first, and the first row that predicts.
    block_size: int = 0
    mask_token: int = 0
    first_prediction: int = 0
    rescoring: Rescoring | None = None
    confidence: ConfidenceHead | None = None
