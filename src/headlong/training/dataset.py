"""What is taken from the target's answers before the first step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from headlong.core.batch import Floats
from headlong.core.errors import HeadlongError
from headlong.speculative.trained.kinds import READING_STATE
from headlong.speculative.trained.rescoring import count_ngrams
from headlong.training.batches import Anchors
from headlong.training.examples import Example
from headlong.training.kind import Ids, Kind

# One example in so many is held out, up to this many tokens.
_HELD_OUT_ONE_IN, _HELD_OUT_TOKENS = 10, 3000
_MEASURED_EXAMPLES = 200


@dataclass(frozen=True)
class Dataset:
    train: Anchors
    held_out: Anchors
    shortlist: Ids
    ngrams: Ids
    # The root mean square of the target's last hidden states.
    state_size: float
    # And by layer, that of each dimension of its input.
    aux_sizes: dict[int, Floats]


def _first_anchor(kind: Kind, has_encoder: bool, aux_layers: Sequence[int]) -> int:
    """Before the answer's first token the target has no hidden state, and has done no prefill."""
    return 0 if has_encoder and kind.name not in READING_STATE and not aux_layers else 1


def build_dataset(
    examples: Sequence[Example], kind: Kind, has_encoder: bool, aux_layers: Sequence[int] = ()
) -> Dataset:
    first = _first_anchor(kind, has_encoder, aux_layers)
    usable = [example for example in examples if len(example.states) > first]
    if len(usable) < 2:
        raise HeadlongError(
            f"Training needs two different prompts with answers of at least {first + 1} tokens, "
            f"and there are {len(usable)}. Thousands make a useful drafter."
        )
    tokens = np.cumsum([len(example.states) for example in usable])
    held = max(1, min(len(usable) // _HELD_OUT_ONE_IN, int((tokens <= _HELD_OUT_TOKENS).sum())))
    train = usable[held:]
    counts = torch.cat([example.answer for example in train]).bincount()
    commonest = counts.argsort(descending=True, stable=True)[: kind.shortlist]
    states = torch.cat([example.states for example in train[:_MEASURED_EXAMPLES]]).float()
    return Dataset(
        Anchors(train, kind.span, first, kind.rows, kind.max_anchors, aux_layers),
        Anchors(usable[:held], kind.span, first, kind.rows, kind.max_anchors, aux_layers),
        commonest[counts[commonest] > 0].sort().values.numpy().astype(np.int32),
        count_ngrams(example.tokens[-len(example.states) - 1 :].tolist() for example in train),
        float(states.square().mean().sqrt()),
        {layer: aux_sizes(train[:_MEASURED_EXAMPLES], layer) for layer in aux_layers},
    )


def aux_sizes(examples: Sequence[Example], layer: int) -> Floats:
    """In answers only: the first tokens of a prompt have states a thousand times as large."""
    states = torch.cat([example.aux[layer][-len(example.states) :] for example in examples])
    return states.float().square().mean(0).sqrt().clamp(min=1e-6).numpy()
