"""Trains the filter of learn2pd: from a block's confidences to which proposals are final."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from headlong.api.runner import RequestRunner
from headlong.core.batch import Floats, Steps
from headlong.core.errors import HeadlongError
from headlong.diffusion.filtering import confidences
from headlong.diffusion.rules import CommitRule, Filling
from headlong.diffusion.state import DenoisingState
from headlong.files.filters import filter_files
from headlong.search.context import RequestContext
from headlong.training.budget import Budget
from headlong.training.diffusion.kinds import Filter
from headlong.training.folder import RunFolder

_USUAL_STEPS, _ROWS, _RATE = 4000, 256, 0.01
_ANSWERING_SHARE = 0.8
# The label of a position that has no proposal, or that lies past the answer's end.
_IDLE = -1


@dataclass(frozen=True)
class _Oracle(CommitRule):
    """Fills every proposal that stepwise decoding ends up with, and notes which those were."""

    answer: Sequence[int]
    examples: list[tuple[Floats, Floats]] = field(default_factory=list)

    def start(self, context: RequestContext) -> Filling:
        return self._fill

    def _fill(self, denoising: DenoisingState) -> Steps[None]:
        # Past its end, an answer is padded with its last token.
        final = [*self.answer, *[self.answer[-1]] * (denoising.end - denoising.start)]
        while not denoising.done:
            (predictions,) = yield from denoising.look()
            proposals, width = denoising.ranked(predictions), denoising.block_length
            labels = np.full(width, _IDLE, np.float32)
            right = [one for one in proposals if one.token == final[one.position - denoising.start]]
            for one in proposals:
                labels[one.position - denoising.block.start] = one in right
            self.examples.append((confidences(denoising, proposals, width), labels))
            due = proposals[0]._replace(token=final[proposals[0].position - denoising.start])
            denoising.fill(right or [due], predictions)


def fit_filter(
    kind: Filter,
    runner: RequestRunner,
    prompts: Sequence[object],
    options: Mapping[str, object],
    folder: RunFolder,
    budget: Budget,
    report: Callable[[str], None],
) -> float:
    """Returns the share of proposals that it classifies rightly, on its training examples."""
    masking = runner.scheduler.backend.masking
    if masking is None or (masking.fills_gaps and not options.get("block_length")):
        raise HeadlongError(
            "A filter needs a diffusion model; one that fills gaps, a block_length too."
        )
    examples: list[tuple[Floats, Floats]] = []
    for prompt in prompts:
        if examples and budget.spent > _ANSWERING_SHARE * budget.seconds:
            break
        (plain,) = runner.in_order([runner.prepare(prompt, options)], 1)
        if isinstance(plain, HeadlongError):
            raise plain
        oracle = _Oracle(plain.token_ids, examples)
        list(runner.in_order([runner.prepare(prompt, options, commit=oracle)], 1))
    report(f"{budget}: {len(examples)} passes to learn from")
    inputs, labels = (torch.tensor(np.array(column)) for column in zip(*examples, strict=True))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        block, linear = inputs.shape[1], torch.nn.Linear
        network = torch.nn.Sequential(
            linear(block, kind.width), torch.nn.ReLU(), linear(kind.width, block)
        )
        optimizer = torch.optim.AdamW(network.parameters(), _RATE)
        steps = budget.steps or _USUAL_STEPS
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = _RATE * (1 - step / steps)
            rows = torch.randint(len(inputs), (_ROWS,))
            asked = labels[rows] != _IDLE
            loss = torch.nn.functional.binary_cross_entropy_with_logits(
                network(inputs[rows])[asked], labels[rows][asked]
            )
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.save_drafter(*filter_files([tensor.detach().numpy() for tensor in network.parameters()]))
    return float(((network(inputs) > 0) == labels)[labels != _IDLE].float().mean())
