"""The scores of a pass. Logits stay on the device until somebody needs more than the best token."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch

from headlong.core.batch import Floats, Scores
from headlong.core.errors import NotFiniteError

# Full logits come to the host this many rows at a time: few drafts are longer.
_BLOCK_ROWS = 32


class TorchScores(Scores):
    def __init__(self, logits: torch.Tensor, best: list[int]) -> None:
        self.on_device = logits
        self._best = best
        self._block: Floats = np.empty((0, 0), np.float32)
        self._first = 0

    def best(self, row: int) -> int:
        if self._best[row] < 0:
            cause = (
                "It overflows in float16: use bfloat16 or float32"
                if self.on_device.dtype is torch.float16
                else "Its weights are probably damaged: download the checkpoint again"
            )
            raise NotFiniteError(f"The model's logits are not finite numbers. {cause}.")
        return self._best[row]

    def top(self, row: int, count: int) -> list[tuple[int, float]]:
        if not count:
            return []
        logits = self._on_host(row)
        place = max(0, len(logits) - count)
        tokens = np.flatnonzero(logits >= np.partition(logits, place)[place])
        tokens = tokens[np.argsort(-logits[tokens], kind="stable")[:count]]
        return [(int(token), float(logits[token])) for token in tokens]

    def logits(self, row: int) -> Floats:
        return self._on_host(row).copy()

    def log_sum_exp(self, row: int) -> float:
        logits = self._on_host(row)
        peak = logits[self.best(row)]
        return float(peak + np.log(np.exp(logits - peak).sum(dtype=np.float64)))

    def _on_host(self, row: int) -> Floats:
        self.best(row)
        if not 0 <= row - self._first < len(self._block):
            self._block = self.on_device[row : row + _BLOCK_ROWS].float().cpu().numpy()
            self._first = row
        logits: Floats = self._block[row - self._first]
        return logits


def logits_of(scores: Scores, row: int) -> torch.Tensor:
    """From any back end's scores, and without a transfer if they are on a device."""
    if isinstance(scores, TorchScores):
        scores.best(row)  # Raises if they are not finite.
        return scores.on_device[row]
    return torch.from_numpy(scores.logits(row))


def fetch_scores(calls: Sequence[torch.Tensor], outputs: Sequence[Sequence[int]]) -> list[Scores]:
    """The scores of each sequence of each call, with all best tokens fetched in one transfer.

    `calls[i]` has the logits of several sequences, and `outputs[i]` says how many rows each has.
    """
    marked = []
    for logits in calls:
        # The maximum is NaN if any logit is. A model may ban tokens with -inf.
        peaks, tokens = logits.max(dim=-1)
        marked.append(tokens.where(peaks.isfinite(), -1))
    best = iter(torch.cat(marked).tolist())
    return [
        TorchScores(part, list(islice(best, len(part))))
        for logits, counts in zip(calls, outputs, strict=True)
        for part in logits.split_with_sizes(counts)
    ]
