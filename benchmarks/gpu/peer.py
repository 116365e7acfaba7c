"""transformers' `generate`, with no hook and nothing else that would slow it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu.checkpoints import model_class


def load_peer(
    folder: Path, device: str, dtype: str, **options: Any
) -> Callable[[Sequence[int], int], list[int]]:
    """Returns a function from a prompt and a number of tokens to the answer."""
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    config = transformers.AutoConfig.from_pretrained(folder)
    model = model_class(config).from_pretrained(folder, dtype=dtype).to(device)

    def generate(prompt: Sequence[int], tokens: int) -> list[int]:
        given = torch.tensor([prompt], device=device)
        with torch.inference_mode():
            ids = model.generate(
                given,
                attention_mask=torch.ones_like(given),
                max_new_tokens=tokens,
                do_sample=False,
                **options,
            )
        return list(ids[0, 1 if config.is_encoder_decoder else len(prompt) :].tolist())

    return generate
