"""How well a drafter does on answers that it was not trained on."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from headlong.training.batches import Anchors
from headlong.training.kind import Kind
from headlong.training.student import Student


class EvalMetrics(NamedTuple):
    # If every draft were its likeliest chain, at full length.
    tokens_a_pass: float
    # Only for a kind that is selected by its loss.
    error: float | None = None

    def beat(self, other: "EvalMetrics") -> bool:
        if self.error is None or other.error is None:
            return self.tokens_a_pass > other.tokens_a_pass
        return self.error < other.error

    def __str__(self) -> str:
        if self.error is None:
            return f"{self.tokens_a_pass:.2f} tokens a pass"
        return f"an error of {self.error:.3f}"


@torch.no_grad()
def evaluate(kind: Kind, student: Student, anchors: Anchors, device: torch.device) -> EvalMetrics:
    accepted: defaultdict[int, dict[int, int]] = defaultdict(dict)
    losses = []
    for groups in anchors.in_order():
        batch = anchors.batch(groups, device)
        for group, counts in zip(groups, kind.accepted(student, batch).tolist(), strict=True):
            accepted[id(group.example)].update(zip(group.anchors, counts, strict=True))
        if kind.selected_by_loss:
            losses.append(float(kind.compute_loss(student, batch, 1.0)))
    lengths = {id(example): len(example.states) for example in anchors.examples}
    passes = sum(_passes(length, accepted[key]) for key, length in lengths.items())
    return EvalMetrics(
        sum(lengths.values()) / passes, sum(losses) / len(losses) if losses else None
    )


def _passes(length: int, accepted: Mapping[int, int]) -> int:
    written = passes = 0
    while written < length:
        written += accepted.get(written, 0) + 1
        passes += 1
    return passes
