"""The loss on draft tokens: what each is compared with, and how much each place counts."""

import torch
from torch.nn import functional

from headlong.training.batches import BEYOND, Batch
from headlong.training.student import Student

WEIGHTINGS = ("even", "reach", "decay", "near", "streak")
# EAGLE-3 has 0.8 for each step, and DFlash exp(-1/4) for each place.
_DECAY, _NEAR_DECAY = 0.8, 0.5
# `near` and `streak` only tune a drafter, so until then they are `even`.
_SECOND_STAGE = 2 / 3


def reach(probabilities: torch.Tensor) -> torch.Tensor:
    """PARD-2's weights: the product of the target's probabilities for the tokens before each."""
    return functional.pad(probabilities[..., :-1], (1, 0), value=1.0).cumprod(-1)


class TokenLosses:
    """Of [B, N, K] draft tokens. Those that the shortlist lacks do not count."""

    def __init__(
        self, student: Student, batch: Batch, logits: torch.Tensor, wanted: torch.Tensor
    ) -> None:
        self._batch = batch
        places = student.places(torch.cat([wanted[..., None], batch.likely], -1))
        self.counted = places[..., 0] != BEYOND
        logprobs = _ListedLogprobs.apply(logits, places.clamp(min=0))  # type: ignore[no-untyped-call]
        self._own: torch.Tensor = logprobs[..., 0]
        self._likely: torch.Tensor = logprobs[..., 1:]
        self._targets = batch.likelihoods * (places[..., 1:] != BEYOND)

    def overlap(self) -> torch.Tensor:
        """The chance that a sampled token is accepted: 1 less half the L1 distance."""
        return torch.minimum(self._likely.detach().exp(), self._targets).sum(-1)

    def weights(self, weighting: str, progress: float) -> torch.Tensor:
        """They add up to 1."""
        probabilities = self._batch.probabilities
        places = torch.arange(probabilities.shape[-1], device=probabilities.device)
        weights = self.counted.float()
        if weighting == "reach":
            weights = weights * reach(probabilities)
        elif weighting == "decay":
            weights = weights * _DECAY**places
        elif weighting == "near" and progress >= _SECOND_STAGE:
            weights = weights * _NEAR_DECAY**places
        return weights / weights.sum().clamp(min=1e-6)

    def total(self, weighting: str, temperature: float, progress: float) -> torch.Tensor:
        """At a temperature of 0, the target's distribution is just its token."""
        if weighting == "streak" and progress >= _SECOND_STAGE:
            streaks = self._own.cumsum(-1).exp() * self.counted.cumprod(-1)
            return 1 - streaks.sum() / self.counted.sum().clamp(min=1)
        logprobs = self._own
        if temperature:
            relative = self._targets / self._targets.amax(-1, keepdim=True).clamp(min=1e-30)
            targets = functional.normalize(relative ** (1 / temperature), p=1, dim=-1)
            logprobs = (targets * self._likely).sum(-1)
        return -(logprobs * self.weights(weighting, progress)).sum()


class _ListedLogprobs(torch.autograd.Function):
    """log_softmax and gather, with a third of their passes over the logits."""

    @staticmethod
    def forward(ctx: "_Saved", logits: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        ctx.probabilities, ctx.places = logits.softmax(-1), places
        # The highest probability is precise enough to give the total, even in bfloat16.
        total = logits.amax(-1, True).float() - ctx.probabilities.amax(-1, True).float().log()
        return logits.gather(-1, places).float() - total

    @staticmethod
    def backward(ctx: "_Saved", gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        gradient = gradient.to(ctx.probabilities.dtype)
        spread = ctx.probabilities.mul_(-gradient.sum(-1, keepdim=True))
        # scatter_add_ would first widen all of it to float32.
        rows = torch.arange(0, spread.numel(), spread.shape[-1], device=spread.device)
        places = ctx.places + rows.view(*spread.shape[:-1], 1)
        spread.view(-1).index_put_((places.flatten(),), gradient.flatten(), accumulate=True)
        return spread, None


class _Saved(torch.autograd.function.FunctionCtx):
    probabilities: torch.Tensor
    places: torch.Tensor
