"""What a model is asked to do, and in which words."""

import re
from dataclasses import dataclass, replace

from headlong.core import checks
from headlong.core.errors import HeadlongError, unknown_name

UNUSED_OPTIONS = ("prediction", "raw", "truncate", "logprobs", "stop", "num_return_sequences")

_TRANSLATING = re.compile("translat|übersetz|tradu", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Brief:
    instruction: str
    # For a model behind an encoder, which knows tasks by a few words.
    prefix: str
    # Texts and their answers. Small models follow these better than any instruction.
    examples: tuple[tuple[str, str], ...] = ()
    # An answer that is less like its text than this is not that text.
    min_similarity: float = 0.3
    only_corrects: bool = False
    for_prose_only: bool = True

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
        instruction="Correct the grammar and spelling of this text. Reply with the text only.",
        prefix="Fix the grammar",
        examples=(
            (
                "Me and my brother goes to the libary every weeks, becuase we likes read. "
                "It is near our house.",
                "My brother and I go to the library every week, because we like reading. "
                "It is near our house.",
            ),
            ("How to instal the program", "How to install the program"),
            ("Can you tell me when the train leaves?", "Can you tell me when the train leaves?"),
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
        brief = Brief(instruction=sentence, prefix=asked.rstrip("."), for_prose_only=False)
        # A model that takes no instruction is, as a rule, a translator.
        if not asked or _TRANSLATING.search(asked):
            brief = replace(brief, min_similarity=0.0)
    if min_similarity is None:
        return brief
    return replace(brief, min_similarity=checks.number("min_similarity", min_similarity, high=1))
