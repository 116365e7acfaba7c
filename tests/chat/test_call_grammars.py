"""A required or strict call keeps to its schema, even from a model that writes at random."""

import re

import jsonschema
import pydantic
import pytest
from families import FAMILIES, Dictation, function, tokenizer_of
from support import answer_of
from test_calls import PARIS, ROME, TOOLS, WRITTEN, said

from headlong import HeadlongError

WORD = {"type": "string", "maxLength": 4}
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}
PLACE = {"type": "object", "properties": {"z": SMALL, "at": WORD}, "required": ["z"]}
BOUNDED = [
    function(
        "plan",
        required=["mode", "stops"],
        mode={"enum": ["fast", "7", 7, None]},
        code={"type": "string", "pattern": "^[a-c]{2}/[0-9]$"},
        stops={"type": "array", "items": {"$ref": "#/$defs/place"}, "minItems": 1, "maxItems": 2},
        note={"anyOf": [WORD | {"minLength": 1}, {"type": "null"}]},
        sure={"type": "boolean"},
    ),
    function("ping"),
]
BOUNDED[0]["function"]["parameters"]["$defs"] = {"place": PLACE | {"additionalProperties": False}}
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in BOUNDED}
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
FINAL = {"gpt-oss": "<|channel|>final<|message|>"}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_required_call_fits_its_schema(family, name):
    model, called = family(name), []
    for seed in range(12):
        choice = "plan" if seed % 2 else "required"
        options = {"tools": BOUNDED, "tool_choice": choice, "temperature": 2, "seed": seed}
        options |= {"max_new_tokens": 999, "reasoning_budget": None if "plain" in name else 3}
        options |= {"chat_template_kwargs": {"enable_thinking": False}}
        result = model.generate("hi", **options)
        assert (result.finish_reason, result.text) == ("tool_calls", "")
        assert choice == "required" or [call.name for call in result.tool_calls] == ["plan"]
        for call in result.tool_calls:
            jsonschema.validate(
                call.arguments, SCHEMAS[call.name] | {"additionalProperties": False}
            )
        called += result.tool_calls
    assert answer_of(model.generate("hi", draft="none", **options)) == answer_of(result)
    assert len({frozenset(call.arguments) for call in called if call.name == "plan"}) > 1


@pytest.mark.parametrize("name", FAMILIES)
def test_a_grammar_lets_the_model_write_as_it_would(family, name):
    model, text = family(name), "".join(WRITTEN[name])
    free = said(model, text)
    for options in ({"tools": STRICT}, {"tool_choice": "required"}):
        assert said(model, text, **options).token_ids == free.token_ids
    assert said(model, FINAL.get(name, "") + "No need.", tools=STRICT).text == "No need."


@pytest.mark.parametrize("name", FAMILIES)
def test_a_schema_holds_the_text_and_leaves_calls_open(family, name):
    class Place(pydantic.BaseModel):
        name: str

    model = family(name)
    answer = said(model, FINAL.get(name, "") + '{"name": "Rome"}', json_schema=Place)
    assert (answer.parsed, answer.tool_calls) == (Place(name="Rome"), [])
    called = said(model, "".join(WRITTEN[name]), json_schema=Place)
    assert (called.parsed, called.tool_calls) == (None, [PARIS, ROME][: len(WRITTEN[name])])


def test_only_a_strict_tool_is_held_to_its_schema(family):
    model, wrong = family("hermes"), WRITTEN["hermes"][0].replace("2", "[]").rstrip()
    assert said(model, wrong, tools=[TOOLS[0], STRICT[1]]).tool_calls[0].arguments["days"] == []
    held = said(model, wrong, tools=STRICT, max_new_tokens=len(Dictation(model, wrong).tokens))
    assert "[]" not in tokenizer_of(model).decode(held.token_ids)


def test_allowed_tools_limit_the_choice(family):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "ping"}}]}
    for choice in ({"allowed_tools": allowed}, allowed):
        options = {"tools": BOUNDED, "tool_choice": choice | {"type": "allowed_tools"}}
        results = [
            family("mistral-nemo").generate("hi", temperature=2, seed=s, **options)
            for s in range(6)
        ]
        assert {call.name for result in results for call in result.tool_calls} == {"ping"}


@pytest.mark.parametrize("name", ["hermes", "qwen3.5", "gemma4"])
def test_what_cannot_be_enforced_is_refused_only_if_strict(family, name):
    odd = {"type": "array", "items": SMALL, "maxItems": 2, "uniqueItems": True}
    options = {"tool_choice": "a", "reasoning_budget": 0}
    assert family(name).generate("hi", tools=[function("a", list=odd)], **options).tool_calls
    with pytest.raises(HeadlongError, match="uniqueItems"):
        family(name).generate("hi", tools=[function("a", strict=True, list=odd)], **options)


def test_a_schema_may_refer_to_itself(family):
    tool = function("tree", required=[], leaf=SMALL, left={"$ref": "#"})
    call = "<|tool_call>call:tree{left:{left:{leaf:3}}}<tool_call|>"
    result = said(family("gemma4"), call, tools=[tool], tool_choice="tree")
    assert result.tool_calls[0].arguments == {"left": {"left": {"leaf": 3}}}
    endless = function("loop", a={"$ref": "#/properties/a"})
    with pytest.raises(HeadlongError, match="alternatives"):
        family("gemma4").generate("hi", tools=[endless], tool_choice="loop")


def test_a_strict_tool_lets_text_follow_its_call(family):
    result = said(family("hermes"), WRITTEN["hermes"][0] + "Done.", tools=STRICT)
    assert (result.text, result.tool_calls) == ("Done.", [PARIS])


@pytest.mark.parametrize("name", ["hermes", "qwen3.5", "gemma4"])
def test_what_zod_and_pydantic_write_is_understood(family, name):
    tool = function(
        "book",
        a={"anyOf": [{"type": "string", "maxLength": 3}]},
        b={"$ref": "#/properties/a/anyOf/0"},
        c={"type": "array", "items": {"$ref": "#/properties/a"}, "minItems": 1, "maxItems": 1},
        day={"type": "string", "format": "date"},
        kind={"enum": list(range(1100))},
        mail={"type": "string", "pattern": "^(?!x).*$", "maxLength": 2},
    )
    options = {"tools": [tool], "tool_choice": "book", "reasoning_budget": 0, "max_new_tokens": 999}
    (call,) = family(name).generate("hi", **options).tool_calls
    jsonschema.validate(call.arguments, tool["function"]["parameters"])
    assert re.fullmatch("[0-9]{4}-[01][0-9]-[0-3][0-9]", call.arguments["day"])


def test_a_call_is_required_in_a_continued_message_too(family):
    begun = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "So"}]
    options = {"tools": BOUNDED, "tool_choice": "ping", "continue_final_message": True}
    assert family("llama3").generate(begun, **options).finish_reason == "tool_calls"
    with pytest.raises(HeadlongError, match="cannot call a tool"):
        family("gpt-oss").generate(begun, **options)


@pytest.mark.parametrize("name", ["granite3", "hermes-in-plain-text"])
def test_an_opening_in_plain_text_starts_the_grammar_too(family, name):
    text = f"So. <tool_call>{'x' * 9}"
    result = said(
        family(name), text, tools=STRICT, max_new_tokens=len(Dictation(family(name), text).tokens)
    )
    assert "x" not in result.text
    assert "{" in result.text
