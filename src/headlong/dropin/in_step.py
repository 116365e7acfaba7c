"""Decoding in which the batch moves one token at a time, as in transformers' own loop.

The caller's processors, criteria and streamer, and PyTorch's random numbers, see the very calls
that they would see there. Only the logits come from elsewhere: from a draft, while it holds.
"""

from typing import NamedTuple

import torch

from headlong.core.batch import Steps
from headlong.core.request import Request
from headlong.dropin.call import Call
from headlong.dropin.passes import logits_of, run_jobs
from headlong.engine.scheduler import Job, Scheduler
from headlong.engine.stepwise import StepwiseDecoder
from headlong.speculative.drafter import DraftMethod


class Generated(NamedTuple):
    sequences: torch.Tensor
    scores: tuple[torch.Tensor, ...] | None = None
    logits: tuple[torch.Tensor, ...] | None = None


def run_in_step(
    call: Call, scheduler: Scheduler, requests: list[Request], drafter: DraftMethod
) -> Generated:
    feeds = [_Feed(StepwiseDecoder(scheduler, request, drafter)) for request in requests]
    try:
        return _decode(call, scheduler, feeds)
    finally:
        # The slots belong to the thread that runs the passes, and another may be doing so.
        run_jobs(scheduler, [Job(feed.close(), slots=0) for feed in feeds])


class _Feed:
    """One sequence's next logits."""

    def __init__(self, stepwise: StepwiseDecoder) -> None:
        self._stepwise = stepwise
        self._rows: list[torch.Tensor] = []
        self.logits = torch.empty(0)
        self.starved = True

    def fill(self) -> Steps[None]:
        scores, count = yield from self._stepwise.fill()
        # The native engine keeps only its last block of logits, and the sequences take turns.
        self._rows = [logits_of(scores, row) for row in range(count)]
        self.logits, self.starved = self._rows[0], False

    def advance(self, token: int) -> None:
        if (row := self._stepwise.advance(token)) is None:
            self.starved = True
        else:
            self.logits = self._rows[row]

    def close(self) -> Steps[None]:
        self._stepwise.close()
        yield from ()


def _decode(call: Call, scheduler: Scheduler, feeds: list[_Feed]) -> Generated:
    sequences, streamer = call.input_ids, call.withheld.streamer
    all_scores: tuple[torch.Tensor, ...] | None = () if call.wants("scores") else None
    all_logits: tuple[torch.Tensor, ...] | None = () if call.wants("logits") else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in call.criteria)
    # The logits of a sequence that has ended matter only if they are returned or chosen from.
    drops_ended = pads and all_scores is None and all_logits is None
    ended = torch.zeros(len(feeds), dtype=torch.bool, device=sequences.device)
    live = feeds
    while True:
        run_jobs(scheduler, [Job(feed.fill(), slots=0) for feed in live if feed.starved])
        logits = torch.stack([feed.logits for feed in feeds]).to(sequences.device, torch.float32)
        scores = call.processors(sequences, logits)
        if all_scores is not None:
            all_scores += (scores,)
        if all_logits is not None:
            all_logits += (logits,)

        if call.config.do_sample:
            tokens = torch.multinomial(scores.softmax(dim=-1), num_samples=1)[:, 0]
        else:
            tokens = scores.argmax(dim=-1)
        if pads:
            tokens = torch.where(ended, call.config._pad_token_tensor.to(tokens.device), tokens)
        sequences = torch.cat([sequences, tokens[:, None]], dim=1)
        ended = ended | call.criteria(sequences, all_scores)

        chosen, over = torch.stack([tokens, ended]).tolist()
        if streamer is not None:
            streamer.put(torch.tensor(chosen))
        if all(over):
            break
        live = []
        for feed, token, is_over in zip(feeds, chosen, over, strict=True):
            if not (is_over and drops_ended):
                feed.advance(token)
                live.append(feed)
    if streamer is not None:
        streamer.end()
    return Generated(sequences, all_scores, all_logits)
