"""An editing task (a brief): its prompt, and what its answers may change."""

import re
from dataclasses import dataclass, replace
from enum import Enum

from headlong.core import checks
from headlong.core.errors import HeadlongError, unknown_name

_TRANSLATING = re.compile(
    r"translat|übersetz|tradu|vertaa?l|перевед|перевод|tłumacz|翻[译訳譯]|번역", re.IGNORECASE
)
_NAMES_LANGUAGE = re.compile(
    r"\b(?:in|into|to|auf|en) (?:english|french|german|spanish|italian|portuguese|dutch|polish"
    r"|czech|russian|ukrainian|romanian|hungarian|greek|turkish|swedish|danish|norwegian|finnish"
    r"|arabic|hebrew|persian|hindi|chinese|japanese|korean|thai|vietnamese|indonesian|latin"
    r"|deutsch|englisch|français|anglais|español|inglés)\b",
    re.IGNORECASE,
)
_FAULTS = r"(?:grammar|grammatical|spelling|punctuation|typos?|errors?|mistakes?)"
# An instruction that asks for nothing but corrections.
_PROOFREADING = re.compile(
    rf"(?=.*(?:proofread|{_FAULTS}))(?:(?:please|proofread|fix|correct|check|{_FAULTS}"
    r"|the|this|any|all|and|in|of|only|for|following|english|text|document|sentences?)\b\W*)+",
    re.IGNORECASE,
)
_CASE = r"capitali[sz]|(?:upper|lower|title|sentence)[ -]?case"
# What follows these words is what the instruction wants left alone.
_KEEPING = re.compile(
    r"(?:\b(?:but|and) )?\b(?:keep|preserv|retain|leave|do not|don't|never|without|except)[^.;]*",
    re.IGNORECASE,
)


class Aspect(Enum):
    """What an answer must keep, unless the instruction has one of these words."""

    NUMBERS = (
        r"\bnumbers\b|numeral|digits|figures|\bdates?\b|\btimes\b|\bclock|\bunits?\b|metric|imperial"
        r"|convert|prices|amounts|currenc|percentages|\bround\b|anonym|redact"
        r"|\d.* (?:to|with|by) .*\d"
    )
    NAMES = rf"\bnames?\b|renam|anonym|redact|replace|change .* to|abbreviat|acronym|{_CASE}"
    QUOTATIONS = rf"quot|speech|dialog|{_CASE}"
    NEGATIONS = r"negat|positive|affirm|opposite|contradict"
    SPELLING = r"spelling|british|american|canadian|australian|\bu\.?[ks]\b"
    # Without it, facts may be left out, but none may be new.
    EVERY_FACT = r"short|summar|condens|concise|brief|remov|delet|\bdrop|\bcut|omit|headline|title"


@dataclass(frozen=True, kw_only=True)
class Brief:
    instruction: str
    # The task prefix for an encoder-decoder model, as in T5.
    prefix: str
    # Few-shot examples. Small models follow these better than any instruction.
    examples: tuple[tuple[str, str], ...] = ()
    # An answer that is less like its text than this is not that text.
    min_similarity: float = 0.3
    only_corrects: bool = False
    for_prose_only: bool = True
    translates: bool = False
    # As in "Write it in French", which asks for a translation only if the text is not French.
    names_language: bool = False
    keeps: frozenset[Aspect] = frozenset(Aspect)

    def chat(self, text: str) -> list[dict[str, str]]:
        turns = [turn for asked, answer in self.examples for turn in (self._ask(asked), answer)]
        return [
            {"role": ("user", "assistant")[number % 2], "content": content}
            for number, content in enumerate([*turns, self._ask(text)])
        ]

    def prefixed(self, text: str) -> str:
        return f"{self.prefix}: {text}" if self.prefix else text

    def _ask(self, text: str) -> str:
        return f"{self.instruction}\n\n{text}" if self.instruction else text


PRESETS = {
    "proofread": Brief(
        instruction=(
            "Correct every error of grammar, spelling and punctuation in this text. "
            "Keep its wording. Reply with the text only."
        ),
        prefix="Fix the grammar",
        examples=(
            (
                "Me and my brother goes to the libary every weeks, becuase we likes read. "
                "It is near our house.",
                "My brother and I go to the library every week, because we like reading. "
                "It is near our house.",
            ),
            (
                "In the other hand when company dont has enogh informations about there custumers "
                "it can looses alot of money and this is why manager should to listen them "
                "carefuly.",
                "On the other hand, when a company doesn't have enough information about its "
                "customers, it can lose a lot of money, and this is why managers should listen to "
                "them carefully.",
            ),
            ("How to instal the program", "How to install the program"),
            (
                "Can you tell me when the 7.15 train leaves for Leeds?",
                "Can you tell me when the 7.15 train leaves for Leeds?",
            ),
        ),
        min_similarity=0.5,
        only_corrects=True,
    ),
    "simplify": Brief(
        instruction="Rewrite this text so that it is easier to read. Reply with the text only.",
        prefix="Rewrite this sentence in simpler words",
        examples=(
            (
                "The bridge, which was constructed in 1931, necessitates substantial repairs "
                "prior to the commencement of winter.",
                "The bridge was built in 1931. It needs major repairs before winter starts.",
            ),
            ("Getting started", "Getting started"),
        ),
    ),
}


def choose_brief(instruction: object, preset: object, min_similarity: object) -> Brief:
    if instruction is None:
        name = "proofread" if preset is None else checks.text("preset", preset)
        if name not in PRESETS:
            raise unknown_name("preset", name, PRESETS)
        brief = PRESETS[name]
    elif preset is not None:
        raise HeadlongError("Give an instruction or a preset, not both.")
    else:
        asked = checks.text("The instruction", instruction).strip().rstrip(":")
        sentence = asked if not asked or asked.endswith((".", "!", "?")) else f"{asked}."
        wanted = _KEEPING.sub("", asked).strip()
        corrects = bool(_PROOFREADING.fullmatch(wanted))
        brief = Brief(
            instruction=sentence,
            prefix=asked.rstrip("."),
            only_corrects=corrects,
            for_prose_only=False,
            # A model that takes no instruction is, as a rule, a translator.
            translates=not asked or bool(_TRANSLATING.search(wanted)),
            names_language=not corrects and bool(_NAMES_LANGUAGE.search(wanted)),
            keeps=frozenset(one for one in Aspect if not re.search(one.value, wanted, re.I)),
        )
        if brief.translates or brief.names_language:
            brief = replace(brief, min_similarity=0.0)
    if min_similarity is None:
        return brief
    return replace(brief, min_similarity=checks.number("min_similarity", min_similarity, high=1))
