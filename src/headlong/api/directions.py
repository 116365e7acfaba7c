"""How each family of models is asked for a translation from one language into another."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from headlong.api.runner import RequestRunner
from headlong.core.errors import HeadlongError
from headlong.editing.briefs import Brief
from headlong.editing.languages import Language, lacks, model_code, parse_language
from headlong.tokenizer.base import Tokenizer

# The tokens by which Marian's multilingual models, and MADLAD, are told the target.
_TARGET_TOKEN = re.compile(r">>(\w+)<<|<2(\w+)>")


@dataclass(frozen=True)
class Direction:
    brief: Brief
    is_chat_model: bool = False
    options: Mapping[str, object] = field(default_factory=dict)


def direction_of(runner: RequestRunner, source: Language | None, target: Language) -> Direction:
    """Refuses a language that the model lacks. Without a source, it checks only the target."""
    prompts, origin = runner.builder.prompts, runner.origin
    tokenizer = prompts.tokenizer
    if tokenizer.languages:
        options = {"target_language": _code("into", target, tokenizer.languages)}
        if source:
            options["source_language"] = _code("from", source, tokenizer.languages)
        return Direction(_brief(), options=options)
    if tokenizer.chat_template is not None:
        origin_name = f" from {source.name}" if source else ""
        asked = f"Translate this text{origin_name} into {target.full_name}."
        return Direction(_brief(f"{asked} Reply with the translation only."), is_chat_model=True)
    if not prompts.has_encoder:
        raise HeadlongError(
            "This model only continues text. Translating needs a chat model, or one such as T5, "
            "Marian, NLLB or mBART."
        )
    if origin.prefixes:
        into = _code("into", target, {pair[1]: 0 for pair in origin.prefixes})
        by_source = {pair[0]: text for pair, text in origin.prefixes.items() if pair[1] == into}
        prefix = by_source[_code("from", source, by_source)] if source else ""
        return Direction(_brief(prefix=prefix), options={"logprobs": 0})
    if source and (sources := _named(origin.source_languages)):
        _code("from", source, sources)
    if tokens := _target_tokens(tokenizer, runner.builder.vocabulary_size):
        return Direction(_brief(prefix=f"{tokens[_code('into', target, tokens)]} "))
    if not origin.is_marian:
        raise HeadlongError(
            "This model names no languages that it translates. If it takes an instruction or a "
            "prefix for that, give it to edit."
        )
    # A checkpoint that does not name its languages is taken at the user's word.
    if targets := _named(origin.target_languages):
        _code("into", target, targets)
    return Direction(_brief())


def _brief(instruction: str = "", prefix: str = "") -> Brief:
    return Brief(instruction=instruction, prefix=prefix, min_similarity=0.0, translates=True)


def _code(role: str, language: Language, codes: Mapping[str, object]) -> str:
    if (code := model_code(language, codes)) is None:
        raise lacks(role, language, codes)
    return code


def _named(languages: str) -> dict[str, object]:
    """Empty for a family or a group, such as gem, mul or ROMANCE, whose members are not listed."""
    codes = languages.split("+")
    parsed = map(parse_language, codes)
    return dict.fromkeys(codes) if all(one and len(one.code) == 2 for one in parsed) else {}


def _target_tokens(tokenizer: Tokenizer, size: int) -> dict[str, str]:
    found = (_TARGET_TOKEN.fullmatch(tokenizer.spell(token)) for token in range(size))
    return {one[1] or one[2]: one[0] for one in found if one and parse_language(one[1] or one[2])}
