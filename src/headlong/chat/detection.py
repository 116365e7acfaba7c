"""Tells a model's format from its chat template."""

import json

from headlong.chat.described import DescribedFormat
from headlong.chat.formats import ChatFormat, ReasoningTags
from headlong.chat.harmony import HarmonyFormat
from headlong.chat.syntaxes import SYNTAXES
from headlong.tokenizer.base import Tokenizer

_REASONING_TAGS = [
    ReasoningTags("<think>", "</think>", own_line=True),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("<|channel>", "<channel|>", "thought\n", own_line=True),
]


def format_of(tokenizer: Tokenizer) -> ChatFormat:
    """A syntax of ours goes before the checkpoint's description, since it has a grammar."""
    templates = filter(None, (tokenizer.chat_template, tokenizer.tool_template))
    source = "".join(template.source for template in templates).replace('\\"', '"')
    if all(sign in source for sign in HarmonyFormat.syntax.signs):
        return HarmonyFormat()
    tags = next(
        (one for one in _REASONING_TAGS if one.closing in source or one.opening in source), None
    )
    syntax = next((one for one in SYNTAXES if all(sign in source for sign in one.signs)), None)
    if syntax or not (described := tokenizer.response_template):
        return ChatFormat(tags, syntax)
    named = source + json.dumps(described, ensure_ascii=False).replace("\\", "")
    special = (tokenizer.decode([token], special=True) for token in tokenizer.special_tokens)
    return DescribedFormat(
        reasoning=tags, template=described, special=tuple(one for one in special if one in named)
    )
