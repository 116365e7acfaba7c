"""Answers a call of `generate` with Headlong's loops, in the form that `generate` returns."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from headlong.api.load_options import LoadOptions
from headlong.backends.torch.encoder import Encoder
from headlong.core.draft import DraftShape
from headlong.core.request import Request
from headlong.dropin.apart import can_run_apart, run_apart
from headlong.dropin.call import Call, UnfitError
from headlong.dropin.engines import DropinEngine, engine_for
from headlong.dropin.in_step import run_in_step
from headlong.dropin.requests import requests_for
from headlong.speculative.drafter import DraftMethod


def speed_up(
    call: Call, prediction: object, drafter: DraftMethod, load_options: LoadOptions
) -> Any:
    """Raises UnfitError only before anything has been generated."""
    call.require_fit()
    engine = engine_for(call.model, load_options)
    if engine.placed.placement.backend != "torch":
        call.require_float32()
    requests = requests_for(call, engine, prediction)
    if len(requests) > 1 and engine.placed.backend.drafts is not DraftShape.TREE:
        raise UnfitError("Headlong could run this model only one sequence at a time.")
    # The last token is chosen, and never read.
    read = max(len(request.prompt) for request in requests) + call.max_new_tokens - 1
    if engine.longest and read > engine.longest:
        raise UnfitError(f"It allows more tokens than the model's {engine.longest} positions.")

    for request in requests:
        drafter.prepare(request, engine.scheduler.target)
    with _reusing_encoder_output(call, engine, requests):
        if can_run_apart(call):
            generated = {"sequences": run_apart(call, engine.scheduler, requests, drafter)}
        else:
            generated = run_in_step(call, engine.scheduler, requests, drafter)
    if not call.config.return_dict_in_generate:
        return generated["sequences"]
    output: Any = GenerateEncoderDecoderOutput if call.has_encoder else GenerateDecoderOnlyOutput
    return output(**generated)


def _reusing_encoder_output(
    call: Call, engine: DropinEngine, requests: list[Request]
) -> AbstractContextManager[None]:
    """`generate` has run the encoder already. The native engine cannot take its output."""
    if not isinstance(encoder := engine.placed.backend.encoder, Encoder):
        return nullcontext()
    states = call.model_kwargs["encoder_outputs"][0]
    return encoder.reusing(
        {
            tuple(request.input): padded[: len(request.input)]
            for request, padded in zip(requests, states, strict=True)
        }
    )
