"""The tokenizer and the chat template that a GGUF file holds, built without transformers."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from headlong.checkpoint.gguf.model import GgufModel
from headlong.checkpoint.gguf.ollama import Modelfile
from headlong.checkpoint.gguf.vocabulary import GgufVocabulary, TokenType
from headlong.core import checks
from headlong.core.errors import HeadlongError, brief, first_line
from headlong.tokenizer.base import CompiledTokenizer
from headlong.tokenizer.chat import ChatTemplate
from headlong.tokenizer.pre_tokenizers import PRE_TOKENIZERS, SplitRules

# Finding a token's merges takes time for the square of its length.
MAX_TOKEN_CHARACTERS = 256
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_OWN_TOKENIZER = "Give load the original model's tokenizer, as tokenizer=."

_ONLY_OLLAMA = (
    "{{ raise_exception('only Ollama can run it, and the GGUF file has none. For chats, get the "
    "model from the Hugging Face hub') }}"
)
# Ollama's Gemma 3 has no other than that.
_GEMMA3 = """{{ bos_token }}
{%- set system = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}
{%- for message in (messages[1:] if system else messages) %}
{{- '<start_of_turn>' ~ ('model' if message.role == 'assistant' else 'user') ~ '\n' }}
{{- (system if loop.first else '') ~ message.content | trim ~ '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt else '' }}"""


class GgufTokenizer(CompiledTokenizer):
    def __init__(self, model: GgufModel) -> None:
        vocabulary, metadata = model.vocabulary, model.metadata
        kind = metadata.text("tokenizer.ggml.model")
        if kind not in _BUILDERS:
            raise HeadlongError(
                f"{model.name} has a tokenizer of the kind {brief(kind)}, and Headlong builds "
                f"{', '.join(_BUILDERS)}. {_OWN_TOKENIZER}"
            )
        rules = _split_rules(vocabulary) if kind == "gpt2" else None
        # llama.cpp overrules the first files of Gemma 4, which said no.
        adds_start = kind == "gemma4" or metadata.flag(
            "tokenizer.ggml.add_bos_token", rules.adds_start if rules else kind == "llama"
        )
        adds_end = metadata.flag("tokenizer.ggml.add_eos_token", kind == "t5")
        ids = {name: vocabulary.special(role) for name, role in _ROLES.items()}
        self._start = [ids["bos"]] if adds_start and ids["bos"] is not None else []
        self._end = [ids["eos"]] if adds_end and ids["eos"] is not None else []

        tokens = vocabulary.tokens
        special_tokens = {f"{name}_token": tokens[t] for name, t in ids.items() if t is not None}
        try:
            compiled = _BUILDERS[kind](vocabulary)
            added = _add_tokens(
                compiled, model, strips=(model.architecture, kind) == ("phi3", "llama")
            )
        except HeadlongError:
            raise
        except Exception as error:  # The tokenizers library raises the base class itself.
            raise HeadlongError(
                f"Cannot build the tokenizer of {model.name}: {first_line(error).rstrip('.')}."
            ) from None
        template = _template_of(model)
        super().__init__(
            {
                "tokenizer": compiled,
                "splits_special_tokens": False,
                "infilling": None,
                "chat_template": None,
                "tool_template": metadata.text("tokenizer.chat_template.tool_use", ""),
                "response_template": None,
                "is_chat_model": bool(template),
                "special_ids": added,
                "special_tokens": special_tokens,
                "unknown_token": None if ids["unk"] in (ids["bos"], ids["eos"]) else ids["unk"],
                "mask_token": None,
                "languages": {},
                "tidies_spaces": kind == "t5"
                and metadata.flag("tokenizer.ggml.clean_spaces", False),
            }
        )
        if template:
            self.chat_template = _PrimedTemplate(template, special_tokens, model.modelfile)

    def encode(self, text: str, *, special: bool) -> list[int]:
        tokens = super().encode(text, special=False)
        return [*self._start, *tokens, *self._end] if special else tokens

    def encode_chat(
        self, rendered: str, messages: list[dict[str, Any]], variables: Mapping[str, Any]
    ) -> list[int]:
        """llama.cpp adds the start token itself, so some publishers take it out of the template."""
        tokens = self.encode(rendered, special=False)
        return tokens if tokens[:1] == self._start else self._start + tokens


class _PrimedTemplate(ChatTemplate):
    """Puts a Modelfile's system prompt and messages before a chat."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], primer: Modelfile) -> None:
        super().__init__(source, special_tokens)
        self._system = [{"role": "system", "content": primer.system}] if primer.system else []
        self._messages = primer.messages

    def render(
        self, messages: list[dict[str, Any]], variables: Mapping[str, object]
    ) -> Iterator[str]:
        own = messages[:1] if messages and messages[0]["role"] == "system" else []
        chat = [*(own or self._system), *self._messages, *messages[len(own) :]]
        return super().render(chat, variables)


def _template_of(model: GgufModel) -> str:
    if own := model.metadata.text("tokenizer.chat_template", ""):
        return own
    ollamas = model.modelfile.template
    if model.architecture == "gemma3" and "<start_of_turn>" in ollamas:
        return _GEMMA3
    return "" if "".join(ollamas.split()) in ("", "{{.Prompt}}") else _ONLY_OLLAMA


def _add_tokens(compiled: tokenizers.Tokenizer, model: GgufModel, strips: bool) -> list[int]:
    """Returns those that are not printed. Phi-3's markers swallow the white space after them."""
    vocabulary = model.vocabulary
    kept = ("<unk>", "<s>", "<|endoftext|>")
    special = {
        t for t in vocabulary.added.values() if vocabulary.types[t] != TokenType.USER_DEFINED
    }
    special |= set(vocabulary.end_tokens()) & set(vocabulary.added.values())
    compiled.add_tokens(
        [
            AddedToken(
                text, rstrip=strips and text not in kept, normalized=False, special=token in special
            )
            for text, token in vocabulary.added.items()
        ]
    )
    return sorted(special)


def _split_rules(vocabulary: GgufVocabulary) -> SplitRules:
    name, where = (
        vocabulary.metadata.text("tokenizer.ggml.pre", "default"),
        vocabulary.metadata.where,
    )
    if name not in PRE_TOKENIZERS:
        problem = (
            "does not name its" if name == "default" else f"has the unknown {brief(name)} as its"
        )
        raise HeadlongError(
            f"{where} {problem} pre-tokenizer, and another would give the model other tokens than "
            f"it was trained on. {_OWN_TOKENIZER}"
        )
    return PRE_TOKENIZERS[name]


def _ids(vocabulary: GgufVocabulary) -> dict[str, int]:
    """Without the rows that only pad the table."""
    used = np.flatnonzero(vocabulary.types != TokenType.UNUSED).tolist()
    return {vocabulary.tokens[token]: token for token in used} | vocabulary.added


def _listed_merges(vocabulary: GgufVocabulary) -> list[tuple[str, str]]:
    merges = vocabulary.strings("merges")
    # The library checks that each makes a token, but panics at one that is longer than any.
    longest = vocabulary.strings("tokens").lengths[: vocabulary.size][
        vocabulary.types != TokenType.UNUSED
    ]
    words = merges.words()
    if (
        len(words) != 2 * len(merges.lengths)
        or merges.lengths.max(initial=0) > longest.max(initial=0) + 1
    ):
        raise HeadlongError(f"The merges of {vocabulary.metadata.where} are not of its tokens.")
    return list(zip(words[::2], words[1::2], strict=True))


def _scored_merges(vocabulary: GgufVocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the token with the highest score."""
    tokens = vocabulary.tokens
    normal = np.flatnonzero(vocabulary.types == TokenType.NORMAL)
    scores = vocabulary.numbers("scores", 0)[normal].astype(np.float64)
    if len(set(scores.tolist())) == 1:  # Converted from tokenizer.json, whose ids are in order.
        scores = -normal.astype(np.float64)
    same = {tokens[token]: tokens[token] for token in normal.tolist()}
    where = f"The longest token of {vocabulary.metadata.where}"
    checks.integer(where, max(map(len, same), default=0), high=MAX_TOKEN_CHARACTERS)
    ranked = [
        (-score, -middle, left, right)
        for token, score in zip(
            map(tokens.__getitem__, normal.tolist()), scores.tolist(), strict=True
        )
        for middle in range(1, len(token))
        if (left := same.get(token[:middle])) and (right := same.get(token[middle:]))
    ]
    # Among equal scores the leftmost pair wins, which makes the left part grow first.
    ranked.sort()
    return [merge[2:] for merge in ranked]


def _byte_level(vocabulary: GgufVocabulary) -> tokenizers.Tokenizer:
    rules, ids = _split_rules(vocabulary), _ids(vocabulary)
    merges = _listed_merges(vocabulary)
    compiled = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=rules.whole_pieces))
    if vocabulary.metadata.flag("tokenizer.ggml.normalizer.nfc", rules.composes):
        compiled.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    compiled.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    compiled.decoder = decoders.ByteLevel()
    return compiled


def _sentencepiece(vocabulary: GgufVocabulary) -> tokenizers.Tokenizer:
    metadata, tokens, ids = vocabulary.metadata, vocabulary.tokens, _ids(vocabulary)
    is_gemma4 = metadata.text("tokenizer.ggml.model") == "gemma4"
    merges = _listed_merges(vocabulary) if is_gemma4 else _scored_merges(vocabulary)
    unknown = next(iter(np.flatnonzero(vocabulary.types == TokenType.UNKNOWN)), None)
    known = {"unk_token": tokens[unknown]} if unknown is not None and tokens[unknown] else {}
    compiled = tokenizers.Tokenizer(
        models.BPE(ids, merges, byte_fallback=True, fuse_unk=True, **known)
    )

    prefixed = metadata.flag("tokenizer.ggml.add_space_prefix", not is_gemma4)
    spelling: list[Any] = [normalizers.Replace(" ", _SPACE)]
    if prefixed and metadata.text("tokenizer.ggml.metaspace.prepend_scheme", "always") == "first":
        compiled.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
    elif prefixed:
        spelling.append(normalizers.Prepend(_SPACE))
    compiled.normalizer = normalizers.Sequence(spelling)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    compiled.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixed)
    return compiled


def _unigram(vocabulary: GgufVocabulary) -> tokenizers.Tokenizer:
    # No text is to be spelt with the rows that only pad the table.
    scores = np.where(vocabulary.types == TokenType.UNUSED, -1e4, vocabulary.numbers("scores", 0))
    pieces = list(zip(vocabulary.tokens, scores.tolist(), strict=True))
    unknown = vocabulary.special("unknown")
    compiled = tokenizers.Tokenizer(
        models.Unigram(pieces, 2 if unknown is None else unknown, False)
    )
    if table := vocabulary.blob("precompiled_charsmap"):
        if not _is_sound(table):
            raise HeadlongError(
                f"The precompiled_charsmap of {vocabulary.metadata.where} is damaged."
            )
        compiled.normalizer = normalizers.Precompiled(table)
    words = pre_tokenizers.WhitespaceSplit()
    compiled.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.Metaspace()])
    compiled.decoder = decoders.Metaspace()
    return compiled


def _is_sound(charsmap: bytes) -> bool:
    """It is a double-array trie, and then its strings. The library follows its offsets blindly."""
    size = int.from_bytes(charsmap[:4], "little")
    if not size or size % 1024 or 4 + size >= len(charsmap):
        return False
    units = np.frombuffer(charsmap, "<u4", size // 4, 4).astype(np.int64)
    strings = np.frombuffer(charsmap, np.uint8, offset=4 + size)
    nodes = np.union1d([0], np.flatnonzero(units >> 31 == 0))
    children = nodes ^ (units[nodes] >> 10 << ((units[nodes] & 512) >> 6))
    if children.max() >= len(units):
        return False
    starts = units[children[units[nodes] & 256 != 0]] & (2**31 - 1)
    return bool((starts < len(strings)).all() and (strings[starts] >> 6 != 2).all())


# By tokenizer.ggml.model.
_BUILDERS: dict[str, Callable[[GgufVocabulary], tokenizers.Tokenizer]] = {
    "gemma4": _sentencepiece,
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "t5": _unigram,
}
