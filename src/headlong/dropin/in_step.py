"""Decoding in which the batch moves one token at a time, as in transformers' own loop.

The caller's processors, criteria and streamer, and PyTorch's random numbers, see the very calls
that they would see there. Only the logits come from elsewhere: from a draft, while it holds.
"""

from typing import Any

import torch

from headlong.backends.torch.scores import logits_of
from headlong.core.request import Request
from headlong.dropin.call import Call
from headlong.engine.scheduler import Job, Scheduler
from headlong.engine.stepwise import StepwiseDecoder
from headlong.speculative.drafter import DraftMethod


def run_in_step(
    call: Call, scheduler: Scheduler, requests: list[Request], drafter: DraftMethod
) -> dict[str, Any]:
    """The fields of transformers' output."""
    decoders = [StepwiseDecoder(scheduler, request, drafter, logits_of) for request in requests]
    try:
        return _decode(call, scheduler, decoders)
    finally:
        scheduler.run_all([Job(decoder.close(), slots=0) for decoder in decoders])


def _decode(
    call: Call, scheduler: Scheduler, decoders: list[StepwiseDecoder[torch.Tensor]]
) -> dict[str, Any]:
    sequences, streamer = call.input_ids, call.withheld.arguments.get("streamer")
    history: dict[str, tuple[torch.Tensor, ...]]
    history = {name: () for name in ("scores", "logits") if call.wants(name)}
    pads = any(hasattr(criterion, "eos_token_id") for criterion in call.criteria)
    # The logits of a sequence that has ended matter only if they are returned or chosen from.
    drops_ended = pads and not history
    ended = torch.zeros(len(decoders), dtype=torch.bool, device=sequences.device)
    live = decoders
    while True:
        scheduler.run_all([Job(one.step(), slots=0) for one in live if one.needs_pass])
        logits = torch.stack([one.logits for one in decoders]).to(sequences.device, torch.float32)
        scores = call.processors(sequences, logits)
        for name in history:
            history[name] += (scores if name == "scores" else logits,)

        if call.config.do_sample:
            tokens = torch.multinomial(scores.softmax(dim=-1), num_samples=1)[:, 0]
        else:
            tokens = scores.argmax(dim=-1)
        if pads:
            tokens = torch.where(ended, call.config._pad_token_tensor.to(tokens.device), tokens)
        sequences = torch.cat([sequences, tokens[:, None]], dim=1)
        ended = ended | call.criteria(sequences, history.get("scores"))

        chosen, over = torch.stack([tokens, ended]).tolist()
        if streamer is not None:
            streamer.put(torch.tensor(chosen))
        if all(over):
            break
        live = []
        for decoder, token, is_over in zip(decoders, chosen, over, strict=True):
            if not (is_over and drops_ended):
                decoder.advance(token)
                live.append(decoder)
    if streamer is not None:
        streamer.end()
    return {"sequences": sequences, **history}
