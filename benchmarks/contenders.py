"""The programs that are timed. Each has its own model, so that none warms another's cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import headlong


@dataclass(frozen=True)
class Output:
    text: str
    token_ids: list[int]
    passes: int


Contender: TypeAlias = Callable[[str, int], Output]


def make_contender(name: str, model: str, threads: int) -> Contender:
    """`name` is transformers, transformers-lookup, or any value of Headlong's `draft`."""
    if name == "transformers":
        return _transformers(model, threads)
    if name == "transformers-lookup":
        return _transformers(model, threads, prompt_lookup_num_tokens=10)
    loaded = headlong.load(model, threads=threads)

    def generate(prompt: str, limit: int) -> Output:
        result = loaded.generate(prompt, max_new_tokens=limit, draft=name, num_beams=1)
        return Output(result.text, result.token_ids, result.stats.passes)

    return generate


def _transformers(name: str, threads: int, **options: int) -> Contender:
    import torch
    import transformers

    torch.set_num_threads(threads)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    has_encoder = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model: Any = kind.from_pretrained(name, dtype=torch.float32)
    passes: list[None] = []
    model.get_output_embeddings().register_forward_hook(lambda *_: passes.append(None))

    def generate(prompt: str, limit: int) -> Output:
        passes.clear()
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
        with torch.inference_mode():
            ids = model.generate(
                **inputs, max_new_tokens=limit, do_sample=False, num_beams=1, **options
            )
        new = ids[0, 1 if has_encoder else inputs["input_ids"].shape[1] :].tolist()
        return Output(tokenizer.decode(new, skip_special_tokens=True), new, len(passes))

    return generate
