"""How text is split before BPE. A GGUF file gives only a name for that, as llama.cpp knows it."""

from typing import NamedTuple

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTIONS, f"{_LEAD}[{letters}]+", digits, others, _SPACES])


def _by_case(digits: str, suffix: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


class SplitRules(NamedTuple):
    # Each splits the pieces that the one before it left.
    patterns: tuple[str, ...]
    # Whether a piece that is a token is taken whole, even if no merges lead to it.
    whole_pieces: bool = False
    # These two hold where the file does not say.
    adds_start: bool = False
    composes: bool = False


_CL100K = (_by_words(r"\p{N}{1,3}"),)
_BY_NAMES = {
    "gpt-2 phi-2 olmo mpt gigachat a.x-4.0 mellum trillion granite-docling": SplitRules((_GPT2,)),
    "smollm starcoder refact minerva-7b": SplitRules((r"\p{N}", _GPT2)),
    "dbrx": SplitRules(_CL100K),
    "smaug-bpe": SplitRules(_CL100K, whole_pieces=True),
    "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2": SplitRules(
        _CL100K, whole_pieces=True, adds_start=True
    ),
    "stablelm2": SplitRules((_by_words(r"\p{N}"),)),
    "qwen2 deepseek-r1-qwen": SplitRules((_by_words(r"\p{N}"),), composes=True),
    "qwen35": SplitRules((_by_words(r"\p{N}", r"\p{L}\p{M}"),), composes=True),
    "tekken pixtral": SplitRules((_by_case(r"\p{N}"),), whole_pieces=True, adds_start=True),
    "gpt-4o": SplitRules((_by_case(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"),), whole_pieces=True),
    "deepseek-coder": SplitRules(
        (
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            r"\p{N}",
        )
    ),
}
PRE_TOKENIZERS = {name: rules for names, rules in _BY_NAMES.items() for name in names.split()}
