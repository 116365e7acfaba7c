"""Tool calls are read from each family's tokens, however those are grouped."""

import json

import pytest
import transformers
from families import FAMILIES, Dictation, function, save_family, tokenizer_of
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS as DESCRIPTIONS

import headlong
from headlong import HeadlongError, ToolCall
from headlong.chat.parser import MessageParser

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    function("weather", city=STRING, days=INTEGER),
    function("write", text=STRING, value={"type": ["object", "array", "boolean", "null"]}),
]
PARIS = ToolCall(id="", name="weather", arguments={"city": "Paris", "days": 2})
ROME = ToolCall(id="", name="weather", arguments={"city": "7", "days": 7})
JSON = ['{"city": "Paris", "days": 2}', '{"city": "7", "days": 7}']
NAMED = [f'{{"name": "weather", "arguments": {one}}}' for one in JSON]
# As each family's documentation shows its calls.
WRITTEN = {
    "hermes": [f"<tool_call>\n{one}\n</tool_call>\n" for one in NAMED],
    "qwen3.5": [
        f"<tool_call>\n<function=weather>\n<parameter=city>\n{city}\n</parameter>\n"
        f"<parameter=days>\n{days}\n</parameter>\n</function>\n</tool_call>\n"
        for city, days in [("Paris", 2), (7, 7)]
    ],
    "granite3": [f"<|tool_call|>[{NAMED[0]}", f", {NAMED[1]}]"],
    "llama3": [f'{{"name": "weather", "parameters": {JSON[0]}}}'],
    "mistral-nemo": [f"[TOOL_CALLS][{NAMED[0]}", f", {NAMED[1]}]"],
    "mistral": [f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{one}" for one in JSON],
    "gemma4": [
        f'<|tool_call>call:weather{{city:<|"|>{city}<|"|>,days:{days}}}<tool_call|>'
        for city, days in [("Paris", 2), (7, 7)]
    ],
    "gpt-oss": [
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON[0]}"
    ],
}
WRITTEN["hermes-in-plain-text"] = WRITTEN["hermes"]


def said(model, text, prompt="hi", **options):
    """The result, after a check that its stream adds up to it."""
    options = {"tools": TOOLS, "guides": Dictation(model, text), "max_new_tokens": 999} | options
    chunks = list(model.stream(prompt, draft="none", **options))
    result, deltas = chunks[-1].result, [one for chunk in chunks for one in chunk.tool_calls]
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert "".join(chunk.reasoning for chunk in chunks) == (result.reasoning or "")
    assert [one.id for one in deltas if one.status == "finished"] == [
        c.id for c in result.tool_calls
    ]
    for index in {one.index for one in deltas}:
        arguments = "".join(one.arguments for one in deltas if one.index == index)
        if index < len(result.tool_calls):
            assert json.loads(arguments) == result.tool_calls[index].arguments
        else:
            assert deltas[-1].status == (
                "cut_off" if result.finish_reason == "length" else "malformed"
            )
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)
    return result


@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_calls_are_read(family, name):
    model, text = family(name), "".join(WRITTEN[name])
    result = said(model, text)
    assert result.tool_calls == [PARIS, ROME][: len(WRITTEN[name])]
    assert (result.text, result.reasoning, result.finish_reason) == ("", None, "tool_calls")
    drafted = model.generate("hi", tools=TOOLS, guides=Dictation(model, text), prediction=text)
    assert (drafted.token_ids, drafted.tool_calls) == (result.token_ids, result.tool_calls)
    assert said(model, text, parallel_tool_calls=False).tool_calls == [PARIS]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_anywhere_is_not_reported(family, name):
    model, text = family(name), WRITTEN[name][0].rstrip()
    count = len(Dictation(model, text).tokens) - 1
    for limit in range(1, count, 2):
        result = said(model, text, max_new_tokens=limit)
        assert (result.tool_calls, result.finish_reason) == ([], "length")
    stopped = said(model, text, stop="is")
    assert (stopped.tool_calls, stopped.finish_reason) == ([], "stop")
    assert stopped.text.endswith("Par")


def test_arguments_are_streamed_as_they_are_written(family):
    for name in FAMILIES:
        model, long = family(name), "x" * 30
        guide = Dictation(model, WRITTEN[name][0].replace("Paris", long))
        chunks = model.stream("hi", tools=TOOLS, guides=guide, draft="none")
        assert sum(one.arguments == "x" for c in chunks for one in c.tool_calls) >= 29, name


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "weather", "arguments": {"city": "Paris",}}',
        '{"name": "weather", "arguments": {"city": "Paris"}',
        '{"name": "weather", "arguments": {"days": NaN}}',
        '{"name": "weather", "arguments": {"days": 1e999}}',
        '{"name": "weather", "arguments": ["Paris"]}',
        '{"name": "weather", "arguments": {"city": "Paris"}}}',
        '{"name": "weather", "arguments": {}, "arguments": {"days": 1}}',
        '{"name": "weather", "city": "Paris"}',
        '{"name": "forecast", "arguments": {}}',
        '{"arguments": {}}',
        '{"name": "weather", "arguments": {"city": "\\ud83d"}}',
        "weather(city='Paris')",
        "",
    ],
)
def test_a_malformed_call_stays_text(family, body):
    text = f"Now.\n<tool_call>{body}</tool_call> Done."
    result = said(family("hermes"), text)
    assert (result.text, result.tool_calls, result.finish_reason) == (text, [], "stop")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", f'<tool_call>{{"arguments": {JSON[0]}, "name": "weather"}}</tool_call>'),
        ("hermes", f'<tool_call>{{"name": "weather", "arguments": {json.dumps(JSON[0])}}}'),
        ("granite3", f"<|tool_call|>{json.dumps([json.loads(NAMED[0])], indent=4)}"),
        (
            "llama3",
            f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {JSON[0]}}}',
        ),
        ("mistral-nemo", f'[TOOL_CALLS] [{NAMED[0][:-1]}, "id": "a1b2c3d4e"}}]'),
        ("granite3", f"<tool_call>[{NAMED[0]}]"),
        ("mistral", f"[TOOL_CALLS]weather[ARGS]{JSON[0]}"),
        ("gpt-oss", f" to=functions.weather<|channel|>commentary json<|message|>{JSON[0]}"),
    ],
)
def test_the_other_ways_in_which_models_write_a_call(family, name, text):
    result = said(family(name), text)
    assert (result.text, result.tool_calls) == ("", [PARIS])


def test_text_around_calls_is_kept(family):
    result = said(family("hermes"), f" One moment.\n\n{WRITTEN['hermes'][0]}")
    assert (result.text, result.tool_calls) == (" One moment.", [PARIS])
    assert said(family("hermes"), " No call. \n").text == " No call. \n"
    assert said(family("llama3"), '{"name": "Ann", "age": 7}').text == '{"name": "Ann", "age": 7}'
    assert said(family("llama3"), '{"name": "weather"}').text == '{"name": "weather"}'
    assert "Hello" in said(family("gpt-oss"), "<|channel|>final Hello").text
    broken = said(family("hermes"), WRITTEN["hermes"][0] + '<tool_call>{"name"')
    assert (broken.text, broken.tool_calls) == ('<tool_call>{"name"', [PARIS])


def test_a_marker_in_a_string_or_in_other_tokens_is_text(family):
    model, inside = family("hermes"), "</tool_call>\t}\n"
    text = f'<tool_call>{{"name": "write", "arguments": {{"text": "{inside}"}}}}</tool_call>'
    assert said(model, text).tool_calls[0].arguments == {"text": inside}
    guide, encode = Dictation(model, WRITTEN["hermes"][0]), tokenizer_of(model).encode_answer
    guide.tokens[:1] = encode("<tool") + encode("_call>")
    result = model.generate("hi", tools=TOOLS, guides=guide)
    assert (result.text, result.tool_calls) == (WRITTEN["hermes"][0], [])


def test_without_tools_nothing_is_a_call(family):
    model, text = family("hermes"), WRITTEN["hermes"][0]
    none, plain = said(model, text, tool_choice="none"), said(model, text, tools=None)
    assert none.text == plain.text == text
    assert none.stats.prompt_tokens == plain.stats.prompt_tokens


TEXTS = st.text('ab é😀"\\\n{}[],:<>/', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=60)
@given(text=TEXTS, value=st.lists(VALUES, max_size=2) | st.booleans() | st.none())
def test_a_call_that_the_template_shows_is_read_back(family, name, text, value):
    builder, arguments = family(name)._runner.builder, {"text": text, "value": value}
    options, asked = builder.options({"tools": TOOLS}), [{"role": "user", "content": "hi"}]
    call = {"id": "call_1", "function": {"name": "write", "arguments": json.dumps(arguments)}}
    before = builder.prompts.encode(asked, options)
    after = builder.prompts.encode([*asked, {"role": "assistant", "tool_calls": [call]}], options)
    parser, written = MessageParser(before.turn, (), ()), after.tokens[len(before.tokens) :]
    rest = [parser.push(token) for token in written[: written.index(1)]]
    assert "".join([*rest, parser.finish()]) == ""
    assert parser.message.calls == [ToolCall(id="", name="write", arguments=arguments)]


def description(model_type):
    return next(one for types, one in DESCRIPTIONS.items() if model_type in types)


@pytest.mark.parametrize(
    ("name", "model_type", "thought"),
    [
        ("hermes", "qwen3", "<think>\nTwo cities.\n</think>\n\n"),
        ("qwen3.5", "qwen3_5", "<think>\nTwo cities.\n</think>\n\n"),
        ("gemma4", "gemma4", "<|channel>thought\nTwo cities.\n<channel|>"),
    ],
)
def test_transformers_reads_the_same(family, name, model_type, thought):
    text = thought + "Let me see." + "".join(WRITTEN[name]).rstrip()
    parse = transformers.utils.chat_parsing.parse_response
    theirs, ours = (
        parse(text, description(model_type), prefix="", tools=TOOLS),
        said(family(name), text),
    )
    message = ours.message
    assert [call["function"] for call in message.pop("tool_calls")] == [
        call["function"] for call in theirs.pop("tool_calls")
    ]
    assert message == theirs


def test_a_format_that_we_lack_is_read_by_the_checkpoints_description(tmp_path):
    calls = {"open": "<|calls|>", "close": "<|/calls|>", "content": "python-call-list"}
    shape = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
    fields = {
        "content": {"content": "text"},
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "tool_calls": calls | {"transform": shape, "transform_each": True},
    }
    kind = type(FAMILIES["hermes"])("", special=("<|calls|>", "<|/calls|>"))
    described = {"start_anchor": "assistant:", "fields": fields}
    model = headlong.load(save_family(tmp_path / "a", kind, response_template=described))
    text = '<muse>Hm.</muse>Wait.<|calls|>[weather(city="Paris", days=2)]<|/calls|>'
    result = said(model, text)
    assert (result.reasoning, result.text, result.tool_calls) == ("Hm.", "Wait.", [PARIS])
    assert said(model, text, max_new_tokens=len(result.token_ids) - 2).tool_calls == []
    assert "[weather(city=)]" in said(model, "<|calls|>[weather(city=)]<|/calls|>").text
    with pytest.raises(HeadlongError, match="no grammar"):
        said(model, text, tool_choice="required")
    with pytest.raises(HeadlongError, match="does not know how"):
        headlong.load(save_family(tmp_path / "b", kind)).generate("hi", tools=TOOLS)


def shown(model, messages, **options):
    builder = model._runner.builder
    tokens = builder.build(messages, builder.options({"tools": TOOLS} | options)).input
    return tokenizer_of(model).decode(tokens, special=True)


def history(model):
    result = said(model, "".join(WRITTEN["hermes"]))
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"in {call.arguments['city']}"}
        for call in result.tool_calls
    ]
    return [{"role": "user", "content": "hi"}, result.message, *reversed(results)]


def test_a_history_is_fitted_to_the_template(family):
    messages = history(family("hermes"))
    assert f"<|tool_call|>[{NAMED[0]}]" in shown(family("granite3"), messages)
    mistral = shown(family("mistral"), messages)
    own_id = mistral.partition("[CALL_ID]")[2].partition("[ARGS]")[0]
    assert len(own_id) == 9
    assert f"tool weather {own_id}:in Paris" in mistral
    llama = shown(family("llama3"), messages)
    places = [llama.index(one) for one in (JSON[1], "in 7", JSON[0], "in Paris")]
    assert places == sorted(places)


def test_a_checkpoints_template_for_tools_is_used(tmp_path):
    templates = {
        "default": "plain {{ messages[0].content }}",
        "tool_use": FAMILIES["hermes"].template,
    }
    save_family(tmp_path, FAMILIES["hermes"])
    (tmp_path / "chat_template.jinja").unlink()
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    config = json.loads((tmp_path / "tokenizer_config.json").read_text()) | {
        "chat_template": listed
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    model = headlong.load(tmp_path)
    assert shown(model, "hi", tools=None) == "plain hi"
    assert said(model, WRITTEN["hermes"][0]).tool_calls == [PARIS]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [lambda city: city]}, "docstring"),
        ({"tools": {"name": "a"}}, "a list of functions"),
        ({"tools": [{"name": "a", "parameters": []}]}, "JSON schema of an object"),
        ({"tools": [{"name": f"a{n}"} for n in range(257)]}, "at most 256"),
        ({"tool_choice": "wether"}, "Did you mean 'weather'"),
        ({"tools": [], "tool_choice": "required"}, "there are no tools"),
        ({"raw": True}, "tools needs chat messages"),
        ({"tool_choice": "required", "search": "superposed"}, "cannot keep to"),
    ],
)
def test_bad_options_are_refused(family, options, cause):
    with pytest.raises(HeadlongError, match=cause):
        family("hermes").generate("hi", **{"tools": TOOLS} | options)


def test_a_template_that_ignores_tools_is_refused(chat):
    with pytest.raises(HeadlongError, match="no place for tools"):
        chat.generate("hi", tools=TOOLS)


@pytest.mark.parametrize("choice", ["auto", "write"])
def test_a_value_may_hold_the_tag_that_ends_one(family, choice):
    arguments = {"text": "<job>\n  <parameter>x</parameter>\n</job>", "value": None}
    model = family("qwen3.5")
    text = model._runner.builder.prompts.chat_format.syntax.write("write", arguments)
    assert said(model, text, tool_choice=choice).tool_calls[0].arguments == arguments


def test_a_search_ends_once_with_the_only_call(family):
    model = family("hermes")
    options = {"guides": Dictation(model, "".join(WRITTEN["hermes"])), "parallel_tool_calls": False}
    chunks = model.stream("hi", tools=TOOLS, num_beams=2, **options)
    assert [chunk.result.tool_calls for chunk in chunks if chunk.result] == [[PARIS]]


def test_what_a_template_would_drop_or_refuse_is_made_plainer(family, tmp_path):
    asked, _, *results = messages = history(family("hermes"))
    late = {"role": "system", "content": "Be brief."}
    assert "user  :hi\n\nBe brief." in shown(family("gpt-oss"), [asked, late])
    assert "system  :Be brief." in shown(family("hermes"), [asked, late])

    class Fussy(type(FAMILIES["hermes"])):
        template = (
            "{% for m in messages[1:] if m.role in ('system', 'user') %}{{ raise_exception('') }}"
            "{% endfor %}{% for one in tools[1].function.parameters.properties.values() %}"
            "{{ one.type + one.default | default('') }}{% endfor %}" + FAMILIES["qwen3.5"].template
        )

    fussy = headlong.load(save_family(tmp_path, Fussy("")))
    tools = [TOOLS[0], function("pick", n={"type": ["integer", "null"], "default": 1})]
    text = shown(fussy, [*messages, late, asked], tools=tools)
    assert text.startswith("integer")
    assert f"{results[-1]['content']}\n\nBe brief.\n\nhi" in text


def test_a_call_that_was_cut_off_may_be_sent_back(family):
    def chat(arguments):
        call = {"id": "a", "function": {"name": "write", "arguments": arguments}}
        return [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "x" * 20_000},
        ]

    assert '{"text": "ab' in shown(family("qwen3.5"), chat('{"text": "ab'))
    with pytest.raises(HeadlongError, match="lone surrogate"):
        shown(family("hermes"), chat('{"text": "\\ud83d"}'))


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=150)
@given(data=st.data())
def test_any_damaged_answer_parses_without_an_error(family, name, data):
    builder = family(name)._runner.builder
    turn = builder.prompts.encode("hi", builder.options({"tools": TOOLS})).turn
    whole = tokenizer_of(family(name)).encode_answer("".join(WRITTEN[name]))
    places = st.integers(0, len(whole))
    spans = data.draw(st.lists(st.tuples(places, places), max_size=3))
    parser, deltas = MessageParser(turn, (), ()), []
    for token in whole[: data.draw(places)] + [t for a, b in spans for t in whole[a:b]]:
        if not parser.stopped:
            parser.push(token)
            deltas += parser.take()[1]
    parser.finish(cut_off=data.draw(st.booleans()))
    deltas += parser.take()[1]
    statuses = list({one.index: one.status for one in deltas}.values())
    assert statuses[: len(parser.message.calls)] == ["finished"] * len(parser.message.calls)
    assert statuses[len(parser.message.calls) :] in ([], ["cut_off"], ["malformed"])
