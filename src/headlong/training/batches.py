"""Places in the target's answers where a draft could start, gathered into batches.

At such an anchor the target has chosen a token that is not yet in its KV cache. Shapes name B
examples, N anchors in each, and K tokens ahead.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from headlong.training.examples import Example

# Stands after the end of an answer. PyTorch's losses skip it.
BEYOND = -100
# PyTorch compiles a product in bfloat16 anew for each shape, so contexts grow in such steps.
_CONTEXT_STEP = 16
# Closer anchors teach much the same, and sparser ones each need their keys fetched.
_ANCHOR_STRIDE = 4


@dataclass(frozen=True)
class Batch:
    # By KV layer, [B, slots, keys and values, heads, size].
    kv: dict[int, torch.Tensor]
    source: dict[int, torch.Tensor]
    source_lengths: torch.Tensor  # [B]
    cached: torch.Tensor  # [B, N]: how many tokens the target's KV cache holds.
    states: torch.Tensor  # [B, N, width]: the hidden states that gave the uncached tokens, or 0.
    uncached: torch.Tensor  # [B, N]
    ahead: torch.Tensor  # [B, N, K]
    probabilities: torch.Tensor  # [B, N, K]: the target's probability for each token ahead.
    # [B, N, K, ...]: the hidden state that gave each token ahead, and the likeliest tokens there.
    ahead_states: torch.Tensor
    likely: torch.Tensor
    likelihoods: torch.Tensor
    # [B, T, ...]: from position `start` on, the inputs of some layers, and the token after each.
    aux: torch.Tensor
    following: torch.Tensor
    start: int
    first: torch.Tensor  # [B]: the first position that has such inputs.

    @property
    def inputs(self) -> torch.Tensor:
        """[B, N, K]: the token before each one ahead."""
        return torch.cat([self.uncached[..., None], self.ahead[..., :-1].clamp(min=0)], -1)


class Group(NamedTuple):
    example: Example
    # Anchor a is before the answer's token a.
    anchors: Sequence[int]


class Anchors:
    """Every anchor of some examples, in groups of one size that are spread over their answer."""

    def __init__(
        self,
        examples: Sequence[Example],
        span: int,
        first: int,
        rows: int,
        max_anchors: int = 8,
        aux_layers: Sequence[int] = (),
    ) -> None:
        self._aux_layers = aux_layers
        self.examples = [example for example in examples if len(example.states) > first]
        self._span, self._first = span, first
        counts = np.array([len(example.states) - first for example in self.examples], np.int64)
        self.count = int(counts.sum())
        usual = self.count / max(1, len(counts))
        # A context of its own is work for every group, so such groups are denser.
        self._size = int(
            np.clip(usual // (2 if aux_layers else min(span, _ANCHOR_STRIDE)), 1, max_anchors)
        )
        self._strides = -(-counts // self._size)
        self._owners = np.repeat(np.arange(len(counts)), self._strides)
        self._starts = np.cumsum(self._strides) - self._strides
        self._per_batch = max(1, min(rows // (self._size * span), len(self._owners)))

    @property
    def batches_an_epoch(self) -> int:
        return len(self._owners) // self._per_batch

    def in_order(self) -> Iterator[list[Group]]:
        numbers = range(len(self._owners))
        for first in numbers[:: self._per_batch]:
            yield [self._group(number) for number in numbers[first : first + self._per_batch]]

    def shuffled(self, first: int, stride: int) -> Iterator[list[Group]]:
        """Batch `first` and every `stride`-th after it, of an endless order that never changes."""
        epoch, order = -1, np.empty(0, np.int64)
        while True:
            wanted, place = divmod(first, self.batches_an_epoch)
            if wanted != epoch:
                epoch, order = wanted, np.random.default_rng(wanted).permutation(len(self._owners))
            numbers = order[place * self._per_batch : (place + 1) * self._per_batch]
            yield [self._group(number) for number in numbers]
            first += stride

    def batch(self, groups: Sequence[Group], device: torch.device) -> Batch:
        examples = [group.example for group in groups]

        def padded(tensors: Sequence[torch.Tensor], padding: float = 0) -> torch.Tensor:
            return pad_sequence(list(tensors), batch_first=True, padding_value=padding).to(device)

        def gathered(values: torch.Tensor, first: torch.Tensor, padding: float) -> torch.Tensor:
            places = first[..., None] + torch.arange(self._span + 1, device=device)
            extended = torch.nn.functional.pad(values, (0, self._span + 1), value=padding)
            return extended.gather(1, places.flatten(1)).view_as(places)

        anchors = torch.tensor([group.anchors for group in groups], device=device)
        prompts = torch.tensor([len(e.tokens) - len(e.states) for e in examples], device=device)
        cached = prompts[:, None] - 1 + anchors
        reach = max(1, int(cached.max()))
        tokens = gathered(padded([e.tokens for e in examples], BEYOND), cached, BEYOND)
        states = padded([e.states[[a - 1 for a in anchors]] for e, anchors in groups]).float()
        source_lengths = [max(map(len, e.source.values()), default=0) for e in examples]
        places = anchors[..., None] + torch.arange(self._span, device=device)
        owners = torch.arange(len(examples), device=device)[:, None, None]

        def ahead(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
            values = padded(tensors)
            return values[owners, places.clamp(max=values.shape[1] - 1)]

        return Batch(
            {p: padded([e.kv[p][:reach] for e in examples]) for p in examples[0].kv},
            {p: padded([e.source[p] for e in examples]) for p in examples[0].source},
            torch.tensor(source_lengths, device=device),
            cached,
            states * (anchors > 0)[..., None],
            tokens[..., 0],
            tokens[..., 1:],
            gathered(padded([e.probabilities for e in examples]), anchors, 0)[..., :-1],
            ahead([e.states for e in examples]),
            ahead([e.likely for e in examples]).long(),
            ahead([e.likelihoods for e in examples]),
            *self._context(examples, reach, device),
        )

    def _context(
        self, examples: Sequence[Example], reach: int, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor, int, torch.Tensor]:
        if not (layers := self._aux_layers):
            return torch.empty(0), torch.empty(0), 0, torch.empty(0)
        firsts = [len(e.tokens) - 1 - len(e.aux[layers[0]]) for e in examples]
        start, width = min(firsts), examples[0].states.shape[1]
        shape = len(examples), reach - start + (start - reach) % _CONTEXT_STEP
        aux = torch.zeros(*shape, len(layers), width, dtype=torch.bfloat16)
        following = torch.zeros(shape, dtype=torch.long)
        for row, (example, first) in enumerate(zip(examples, firsts, strict=True)):
            end = min(reach, len(example.tokens) - 1)
            for part, layer in enumerate(layers):
                aux[row, first - start : end - start, part] = example.aux[layer][: end - first]
            following[row, : end - start] = example.tokens[start + 1 : end + 1]
        return (
            aux.flatten(2).to(device),
            following.to(device),
            start,
            torch.tensor(firsts).to(device),
        )

    def _group(self, number: int) -> Group:
        owner = self._owners[number]
        example, stride = self.examples[owner], int(self._strides[owner])
        count, start = len(example.states) - self._first, int(number - self._starts[owner])
        return Group(
            example, [self._first + (start + n * stride) % count for n in range(self._size)]
        )
