"""Tokenizers that are built from a GGUF file's metadata."""

import base64
import re

import gguf
import pytest
import tiny
import tokenizers
from gguf_files import EXPECTED, changed, contents, stored
from support import FLAN, request_for
from transformers import AutoTokenizer

import headlong
from headlong import HeadlongError
from headlong.checkpoint.files import locate
from headlong.tokenizer.loading import load_tokenizer
from headlong.tokenizer.pre_tokenizers import PRE_TOKENIZERS

KEY = "tokenizer.ggml."


def tokenizer_of(path):
    return load_tokenizer(locate(path, None))


def with_tokens(name, folder, texts, kind=gguf.TokenType.CONTROL, **more):
    """The last rows of the table get these tokens."""
    metadata, _ = contents(stored(name, folder))
    kept = tiny.VOCABULARY - len(texts)
    tokens = metadata[f"{KEY}tokens"][:kept] + texts
    types = metadata[f"{KEY}token_type"][:kept] + [int(kind)] * len(texts)
    keys = {"tokens": tokens, "token_type": types, **more}
    return changed(name, folder, {KEY + key: value for key, value in keys.items()})


@pytest.mark.parametrize("name", [name for name in EXPECTED if EXPECTED[name]["tokens"]])
def test_the_tokens_are_llama_cpp_s(name, tmp_path):
    tokenizer = tokenizer_of(stored(name, tmp_path))
    for text, tokens in EXPECTED[name]["tokens"].items():
        if name == "t5" and "\n" in text:  # A real T5's table of characters makes it a space.
            continue
        # llama-tokenize adds no end token.
        assert tokenizer.encode(text, special=True) == tokens + [1] * (name == "t5"), text
        if "<s>" not in text and name != "t5":
            assert tokenizer.decode(tokens) == text


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("gpt-2", ["He", "'", "LL", " ", " 1234", " e", "\u0301", "camelCase", "./", "\n"]),
        ("smollm", ["He", "'", "LL", "  ", *"1234", " e", "\u0301", "camelCase", "./", "\n"]),
        ("llama-bpe", ["He", "'LL", " ", " ", "123", "4", " e", "\u0301camelCase", "./\n"]),
        ("qwen2", ["He", "'LL", " ", " ", *"1234", " e", "\u0301camelCase", "./\n"]),
        ("qwen35", ["He", "'LL", " ", " ", *"1234", " e\u0301camelCase", "./\n"]),
        ("tekken", ["He", "'LL", " ", " ", *"1234", " e\u0301camel", "Case", "./\n"]),
        ("gpt-4o", ["He'LL", " ", " ", "123", "4", " e\u0301camel", "Case", "./\n"]),
    ],
)
def test_how_text_is_split(name, pieces):
    splits = tokenizers.pre_tokenizers
    steps = [
        splits.Split(tokenizers.Regex(one), "isolated") for one in PRE_TOKENIZERS[name].patterns
    ]
    found = splits.Sequence(steps).pre_tokenize_str("".join(pieces))
    assert [piece for piece, _ in found] == pieces


def test_a_piece_that_is_a_token_is_taken_whole_where_the_original_does(tmp_path):
    for pre, count in ("llama-bpe", 1), ("dbrx", 3):
        path = with_tokens("qwen2", tmp_path, ["zzz"], gguf.TokenType.NORMAL, pre=pre)
        assert len(tokenizer_of(path).encode("zzz", special=False)) == count


def test_qwen_composes_accents(tmp_path):
    tokenizer = tokenizer_of(changed("qwen2", tmp_path, {f"{KEY}pre": "qwen2"}))
    assert tokenizer.decode(tokenizer.encode("e\u0301", special=False)) == "\u00e9"


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"pre": "brand-new"}, "unknown 'brand-new' as its pre-tokenizer"),
        ({"pre": None}, "does not name its pre-tokenizer"),
        ({"pre": "default"}, "does not name its pre-tokenizer"),
        ({"model": "rwkv"}, "tokenizer of the kind 'rwkv'"),
        ({"merges": ["q zz"]}, "Cannot build the tokenizer.*zz"),
        ({"merges": ["Ġthe Ġthe" * 9]}, "merges .* are not of its tokens"),
        ({"merges": None}, "merges.* must be an array of strings"),
        ({"token_type": [1]}, "one for each token"),
    ],
)
def test_an_unknown_tokenizer_is_refused_unless_one_is_given(
    metadata, message, tmp_path, tokenizer
):
    path = changed("qwen2", tmp_path, {KEY + key: value for key, value in metadata.items()})
    with pytest.raises(HeadlongError, match=message):
        headlong.load(path)
    if "token_type" not in metadata:
        assert (
            request_for(headlong.load(path, tokenizer), "the").input == tokenizer("the").input_ids
        )


@pytest.mark.parametrize(
    ("markers", "ends"),
    [
        (["<|im_start|>", "<|im_end|>", "<|endoftext|>"], (1, 329, 330)),
        (["<|user|>", "<|end|>"], (1, 330)),
        (["<|end|>", "<|return|>", "<|call|>"], (1, 329, 330)),
    ],
)
def test_the_end_tokens(markers, ends, tmp_path):
    model = headlong.load(with_tokens("olmo2", tmp_path, markers))
    assert request_for(model, "the").options.eos_token_id == ends


def test_control_tokens_and_padding_are_not_printed_and_others_are(tmp_path):
    for kind, text in ("CONTROL", ""), ("USER_DEFINED", "<think>"):
        tokenizer = tokenizer_of(with_tokens("qwen2", tmp_path, ["<think>"], gguf.TokenType[kind]))
        assert tokenizer.encode("<think>", special=False) == [330]
        assert tokenizer.decode([329, 330]) == text


@pytest.mark.parametrize("start", ["{{ bos_token }}", ""])
def test_a_chat_has_one_start_token(start, tmp_path):
    template = {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
    model = headlong.load(changed("gemma3", tmp_path, template))
    assert request_for(model, "the").input == request_for(model, "the", raw=True).input
    assert request_for(model, "the").input.count(1) == 1


def test_t5_s_table_of_characters_is_applied_and_checked(tmp_path):
    original = AutoTokenizer.from_pretrained(FLAN).backend_tokenizer.normalizer
    table = original.__getstate__()
    table = base64.b64decode(re.search(rb'charsmap":"(.*?)"', table)[1])
    tokenizer = tokenizer_of(changed("t5", tmp_path, {f"{KEY}precompiled_charsmap": table}))
    assert tokenizer.encode("\N{LATIN SMALL LIGATURE FI}ve", special=True) == tokenizer.encode(
        "five", special=True
    )
    for damaged in table[:3], table[:2000], b"\x04\0\0\0\xff\xff\xff\x7f":
        with pytest.raises(HeadlongError, match="precompiled_charsmap"):
            tokenizer_of(changed("t5", tmp_path, {f"{KEY}precompiled_charsmap": damaged}))


def test_phi_3_s_markers_swallow_the_white_space_after_them(tmp_path):
    tokenizer = tokenizer_of(with_tokens("phi3", tmp_path, ["<|user|>"]))
    the = tokenizer.encode("the", special=False)
    assert tokenizer.encode("<|user|>\nthe", special=False) == [330, *the]
