"""Prompts that the model writes for itself, as in Magpie: it goes on from the user's opening."""

import json
from collections.abc import Iterator, Mapping
from itertools import count

from headlong.api.runner import RequestRunner
from headlong.core.errors import HeadlongError
from headlong.training.recording import BATCH_SIZE, PromptRow

_CHAT_TOKENS, _TEXT_TOKENS = 96, 32
_SAMPLING = {"temperature": 1.0, "top_k": 100, "top_p": 1.0, "num_beams": 1, "draft": "none"}


def written_prompts(
    runner: RequestRunner, first: int, chat_options: Mapping[str, object]
) -> Iterator[tuple[int, PromptRow]]:
    """Each is seeded by its number. They end only if the model has nothing new to say."""
    builder, seen = runner.builder, set[str]()
    options = builder.options(chat_options)
    is_chat = builder.prompts.tokenizer.is_chat_model and not options.raw
    encoded = builder.prompts.encode("The", options)
    opening = encoded.tokens[: encoded.focus] if is_chat and encoded.focus else encoded.tokens
    given = {**_SAMPLING, "max_new_tokens": _CHAT_TOKENS if is_chat else _TEXT_TOKENS}
    for start in count(first, BATCH_SIZE):
        numbers, known = range(start, start + BATCH_SIZE), len(seen)
        tasks = [runner.prepare(opening, {**given, "seed": number}) for number in numbers]
        for number, result in zip(numbers, list(runner.in_order(tasks, BATCH_SIZE)), strict=True):
            if isinstance(result, HeadlongError):
                raise result
            prompt = result.text.strip() if is_chat else [*opening, *result.token_ids]
            if prompt and (key := json.dumps(prompt)) not in seen:
                seen.add(key)
                yield number, PromptRow(number + 1, prompt)
        if len(seen) == known:
            return
