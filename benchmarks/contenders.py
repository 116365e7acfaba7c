"""Headlong and transformers as contenders. Each has its own model: none warms another's cache."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import headlong

# A model that would think first must answer at once, as the workloads expect.
NO_THINKING = {"enable_thinking": False}


@dataclass(frozen=True)
class Output:
    text: str
    token_ids: list[int]
    passes: int


# Answers a batch of prompts, with at most this many tokens each.
Contender: TypeAlias = Callable[[Sequence[str], int], list[Output]]


def ours(name: str, threads: int, options: dict[str, Any], **loading: Any) -> Contender:
    loading.setdefault("device", "cpu")
    model = headlong.load(name, threads=threads, **loading)
    settings: dict[str, Any] = {"num_beams": 1} | options

    def generate(prompts: Sequence[str], limit: int) -> list[Output]:
        results = model.generate_batch(prompts, max_new_tokens=limit, **settings)
        return [Output(result.text, result.token_ids, result.stats.passes) for result in results]

    return generate


def from_clients(answer: Callable[[str, int], Output], clients: int) -> Contender:
    """Each client sends its next request as soon as it has its answer."""

    def generate(prompts: Sequence[str], limit: int) -> list[Output]:
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(lambda prompt: answer(prompt, limit), prompts))

    return generate


def prompt_ids(tokenizer: Any, prompt: str) -> list[int]:
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **NO_THINKING)
    else:
        encoded = tokenizer(prompt)
    return list(encoded["input_ids"])


def hugging_face(
    name: str, threads: int, device: str = "cpu", dtype: str = "float32", **options: Any
) -> Contender:
    import torch
    import transformers

    torch.set_num_threads(threads)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    has_encoder = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model: Any = kind.from_pretrained(name, dtype=dtype).to(device)
    passes: list[None] = []
    model.get_output_embeddings().register_forward_hook(lambda *_: passes.append(None))

    def generate(prompts: Sequence[str], limit: int) -> list[Output]:
        (prompt,) = prompts
        passes.clear()
        given = torch.tensor([prompt_ids(tokenizer, prompt)], device=device)
        with torch.inference_mode():
            ids = model.generate(
                given,
                attention_mask=torch.ones_like(given),
                max_new_tokens=limit,
                do_sample=False,
                num_beams=1,
                **options,
            )
        new = ids[0, 1 if has_encoder else given.shape[1] :].tolist()
        return [Output(tokenizer.decode(new, skip_special_tokens=True), new, len(passes))]

    return generate
