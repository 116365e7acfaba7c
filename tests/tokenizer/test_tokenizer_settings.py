"""Each setting of a tokenizer, and each form of its files, gives transformers' ids and text."""

import base64
import json
import shutil
import string

import pytest
import tiny
import transformers
from support import request_for

import headlong
from headlong import HeadlongError
from headlong.tokenizer.detokenizer import TextStream

reference = transformers.AutoTokenizer.from_pretrained

TURNS = "{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>{% endfor %}<s>assistant"
CODE = "from . import x ; a != b , it 's"


def configure(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def without_tokenizer(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model", ignore=shutil.ignore_patterns("token*"))


def round_trip(model, text):
    tokenizer = model._runner.builder.prompts.tokenizer
    transcript = TextStream(tokenizer, (), ())
    pieces = [transcript.push(token) for token in tokenizer.encode(text, special=False)]
    return "".join([*pieces, transcript.finish()])


def chat_ids(folder, messages):
    return reference(folder).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_a_bpe_tokenizer_keeps_its_spaces(folder):
    configure(folder, clean_up_tokenization_spaces=True)
    assert round_trip(headlong.load(folder), CODE) == CODE
    insists = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    theirs = reference(configure(folder, **{insists: True}))
    assert round_trip(headlong.load(folder), CODE) == theirs.decode(theirs.encode(CODE)) != CODE


@pytest.mark.parametrize("tidies", [False, True])
def test_a_folder_with_only_vocab_txt(checkpoint, tmp_path, tidies):
    folder = without_tokenizer(checkpoint(), tmp_path)
    letters = string.ascii_lowercase
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation]
    (folder / "vocab.txt").write_text("\n".join([*pieces, *(f"##{c}" for c in letters)]))
    settings = {"tokenizer_class": "BertTokenizer", "clean_up_tokenization_spaces": tidies}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    model, theirs = headlong.load(folder), reference(folder)
    ids = theirs(f"The {CODE}").input_ids
    assert request_for(model, f"The {CODE}").input == ids
    assert round_trip(model, f"The {CODE}") == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("adopted", [False, True])
@pytest.mark.parametrize("setting", ["split_special_tokens", "sanitize_control_tokens"])
def test_special_tokens_in_a_user_s_text(folder, setting, adopted):
    messages = [{"role": "system", "content": "<s>"}, {"role": "user", "content": "a</s> the cat"}]
    trusting = chat_ids(configure(folder, chat_template=TURNS), messages)
    configure(folder, **{setting: True})
    model = headlong.load(folder, reference(folder) if adopted else None)
    assert request_for(model, messages).input == chat_ids(folder, messages) != trusting
    assert request_for(model, "a</s>", raw=True).input == reference(folder)("a</s>").input_ids


@pytest.fixture
def code_llama(checkpoint, tmp_path):
    folder = without_tokenizer(checkpoint(), tmp_path)
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁a", *(f"<0x{byte:02X}>" for byte in range(256)), "a"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    transformers.CodeLlamaTokenizer(vocabulary, [("▁", "a")]).save_pretrained(folder)
    return folder


def test_code_llama_s_gap(code_llama):
    model = headlong.load(code_llama)
    for text in ("def a(<FILL_ME>):\n a", "a = 1", "<FILL_ME> a", "a <FILL_ME>"):
        assert request_for(model, text).input == reference(code_llama)(text).input_ids
    assert reference(code_llama).middle_id in request_for(model, "a<FILL_ME>a").input
    assert request_for(model, "a", prediction="<FILL_ME> <FILL_ME>").predictions
    with pytest.raises(HeadlongError, match="<FILL_ME> only once"):
        model.generate("a<FILL_ME>b<FILL_ME>c")


def test_a_tokenizer_file_for_this_version_of_transformers(folder):
    whole = json.loads((folder / "tokenizer.json").read_text())
    configure(folder, fast_tokenizer_files=["tokenizer.4.0.json"])
    for merges in (0, 9):
        model = whole["model"] | {"merges": whole["model"]["merges"][:merges]}
        (folder / "tokenizer.4.0.json").write_text(json.dumps(whole | {"model": model}))
        expected = reference(folder)("the cat").input_ids
        assert request_for(headlong.load(folder), "the cat").input == expected


@pytest.mark.parametrize(
    "message",
    [
        {"content": "a", "tool_calls": None, "name": None},
        {"content": None},
        {"content": None, "tool_calls": [{"function": {"name": "f", "arguments": {"x": None}}}]},
        {"tool_calls": []},
        {"content": "a", "reasoning": "why", "reasoning_content": None},
        {"content": "a", "thinking": "why"},
    ],
    ids=str,
)
def test_a_template_sees_the_message_that_transformers_shows_it(folder, message):
    configure(folder, chat_template="{{ messages | tojson(sort_keys=true) }}")
    model, question = headlong.load(folder), {"role": "user", "content": "b"}
    for messages in ([question, {"role": "assistant", **message}, question], [question | message]):
        assert request_for(model, messages).input == chat_ids(folder, messages)


def test_a_template_that_needs_a_content_gets_an_empty_one(folder):
    configure(folder, chat_template="{% for m in messages %}{{ m.content + '.' }}{% endfor %}")
    null, empty = ([{"role": "user", "content": text} for text in (c, "b")] for c in (None, ""))
    assert request_for(headlong.load(folder), null).input == chat_ids(folder, empty)


def test_named_templates(folder):
    templates = [{"name": "rag", "template": "R"}, {"name": "default", "template": TURNS}]
    messages = [{"role": "user", "content": "a"}]
    model = headlong.load(configure(folder, chat_template=templates))
    assert request_for(model, "a").input == chat_ids(folder, messages)
    model = headlong.load(configure(folder, chat_template=templates[:1]))
    with pytest.raises(HeadlongError, match="none is named default"):
        model.generate("a")


@pytest.fixture
def tekken(checkpoint, tmp_path):
    folder = without_tokenizer(checkpoint("mistral"), tmp_path)
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b"at", b" c", b" cat"]
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    config = {"pattern": r" ?\p{L}+|[^\p{L}]", "version": "v3", "num_vocab_tokens": len(pieces)}
    config |= {"default_vocab_size": len(pieces) + 30, "default_num_special_tokens": 30}
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))
    return folder


@pytest.mark.parametrize("adopted", [False, True])
def test_tekken_json_with_mistral_common(tekken, adopted):
    pytest.importorskip("mistral_common", reason="make test-lowest installs it")
    theirs, messages = reference(tekken), [{"role": "user", "content": "the cat"}]
    assert type(theirs).__name__ == "MistralCommonBackend"
    model = headlong.load(tekken, theirs if adopted else None)
    assert request_for(model, messages).input == theirs.apply_chat_template(messages)["input_ids"]
    assert request_for(model, "the cat é").input == theirs.encode("the cat é")
    assert round_trip(model, "the cat é") == "the cat é"

    tiny.build_tokenizer().save_pretrained(tekken)
    model = headlong.load(configure(tekken, chat_template="[INST]{{ messages[0].content }}"))
    assert request_for(model, "the cat", raw=True).input == reference(tekken).encode("the cat")
    assert request_for(model, "the cat").input == request_for(model, messages).input
