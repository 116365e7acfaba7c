"""Tools and gaps on a model that was trained for them, beside transformers."""

import json
from dataclasses import replace

import pydantic
import pytest
import torch
import transformers
from support import GRANITE, answer_of, greedy_ids, replay, request_for

import headlong

CODE = '''def mean(values):
    """The "arithmetic" mean."""
    total = 0
    for value in values:
        total += value
    return total / len(values)
'''


def weather(city: str) -> str:
    """Get the weather in a city.

    Args:
        city: The city's name.
    """
    return f"It is 21 degrees in {city}."


class WriteFile(pydantic.BaseModel):
    """Write a file."""

    path: str
    content: str


@pytest.fixture(scope="module")
def granite():
    return headlong.load(GRANITE)


@pytest.fixture(scope="module")
def theirs():
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    return transformers.AutoTokenizer.from_pretrained(GRANITE), model


def test_a_round_of_tool_use_is_that_of_transformers(granite, theirs):
    tokenizer, reference = theirs
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    ids = tokenizer.apply_chat_template(messages, tools=[weather], add_generation_prompt=True)
    first = granite.generate(messages, tools=[weather])
    assert first.token_ids == greedy_ids(reference, ids["input_ids"], 40)
    (call,) = first.tool_calls
    assert (call.name, call.arguments) == ("weather", {"city": "Oslo"})
    result = {"role": "tool", "tool_call_id": call.id, "content": weather(**call.arguments)}
    messages += [first.message, result]
    second = granite.generate(messages, tools=[weather])
    assert "21" in second.text
    ids = tokenizer.apply_chat_template(messages, tools=[weather], add_generation_prompt=True)
    assert second.stats.prompt_tokens == len(ids["input_ids"])
    assert second.stats.reused_tokens == first.stats.prompt_tokens + len(first.token_ids) - 1


def test_a_file_is_drafted_as_a_call_escapes_it(granite):
    request = request_for(granite, f"Write this to mean.py:\n\n{CODE}", tools=[WriteFile])
    call = json.dumps({"name": "WriteFile", "arguments": {"path": "mean.py", "content": CODE}})
    answer = request.vocabulary.encode_answer(f"<tool_call>\n{call}\n</tool_call>")
    with_excerpts, without = (
        len(replay("copy", one, answer)) for one in (request, replace(request, excerpts=()))
    )
    assert with_excerpts < without / 2


def test_a_forced_call_is_the_same_with_drafts(granite):
    options = {"tools": [weather, WriteFile], "tool_choice": "WriteFile", "max_new_tokens": 80}
    plain, drafted = (
        granite.generate("Put a greeting in hello.txt.", draft=draft, **options)
        for draft in ("none", "auto")
    )
    assert answer_of(plain) == answer_of(drafted)
    assert WriteFile(**drafted.tool_calls[0].arguments).path == "hello.txt"
    assert drafted.stats.passes < plain.stats.passes / 2


def test_a_gap_is_filled_as_by_transformers(granite, theirs):
    tokenizer, reference = theirs
    before, _, after = CODE.partition("        total += value\n")
    result = granite.generate(before, suffix=after, max_new_tokens=8)
    ids = tokenizer.encode(f"<|fim_prefix|>{before}<|fim_suffix|>{after}<|fim_middle|>")
    assert result.token_ids == greedy_ids(reference, ids, 8)
    assert "total += value" in result.text
