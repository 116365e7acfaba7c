"""The drop-in for transformers: `model.generate(..., custom_generate=headlong.custom_generate)`."""

import os
import warnings
from contextlib import suppress
from typing import Any

from headlong.api.load_options import LoadOptions
from headlong.api.model import Model, with_named_draft
from headlong.api.placement import require_torch
from headlong.core.errors import HeadlongError, HeadlongWarning
from headlong.core.option_checks import draft_text
from headlong.engine.registry import parse_drafter


def custom_generate(
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    inputs_tensor: Any = None,
    prediction: Any = None,
    draft: str | os.PathLike[str] | Model = "auto",
    backend: str = "auto",
    remember: bool = True,
    **model_kwargs: Any,
) -> Any:
    """Give this to `generate`, which calls it in place of its own loop.

    `generate` then takes four more keywords:
        prediction: What the answer will probably resemble: a text or token ids, or a list with
            one of those, or None, for each prompt.
        draft: "auto", "none", another method, or a second model.
        backend: "auto", "native", "triton" or "torch".
        remember: Whether anything of a call's text may stay in memory, to speed up later ones.

    On our own kernels, a model in 16 bits gives the float32 answer of the same weights.
    What Headlong cannot do goes to transformers' own loop, with a warning.
    """
    require_torch("headlong.custom_generate")
    from headlong.dropin.arguments import take_withheld
    from headlong.dropin.call import Call, UnfitError
    from headlong.dropin.speeding import speed_up

    drafter = parse_drafter(draft_text("draft", with_named_draft({"draft": draft})["draft"]))
    load_options = LoadOptions(backend=backend, remember=remember).checked()
    withheld = take_withheld(model_kwargs)
    call = Call(
        model,
        input_ids,
        inputs_tensor,
        logits_processor,
        stopping_criteria,
        generation_config,
        model_kwargs,
        withheld,
    )
    try:
        return speed_up(call, prediction, drafter, load_options)
    except UnfitError as error:
        message = f"Headlong leaves this call to transformers' own loop. {error}"
    if call.has_16_bits:
        message += f" That loop computes in {model.dtype}."
    warnings.warn(message, HeadlongWarning, stacklevel=2)
    return call.hand_over()


# `generate` needs the patch before it calls the loop. But `from headlong import *` needs no
# PyTorch: a call will say what is missing.
with suppress(HeadlongError):
    require_torch("headlong.custom_generate")
    from headlong.dropin.arguments import keep_arguments_for

    keep_arguments_for(custom_generate)
