"""The options of `transcribe` that other requests lack."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, Any

from headlong.core import checks
from headlong.core import option_checks as check
from headlong.core.errors import HeadlongError, unknown_name
from headlong.core.options import FIELDS, FOR_SPEECH, option, tagged

SPEECH = "Speech"
TASKS = "transcribe", "translate"


@dataclass(frozen=True, kw_only=True)
class SpeechOptions:
    language: Annotated[str | None, SPEECH] = option(
        None, checks.text, "What is spoken: a code, or a name in English. By default, detected."
    )
    task: Annotated[str, SPEECH] = option(
        TASKS[0], partial(checks.choice, choices=TASKS), "transcribe, or translate into English."
    )
    initial_prompt: Annotated[str, SPEECH] = option(
        "", checks.text, "Text that shows the model your names, terms or style."
    )
    timestamps: Annotated[bool, SPEECH] = option(
        True, checks.flag, "Have the model time its segments. Over 30 seconds it must."
    )
    word_timestamps: Annotated[bool, SPEECH] = option(False, checks.flag, "Time each word too.")
    mean_logprobs: Annotated[bool, SPEECH] = option(
        False, checks.flag, "Report the mean log-probability of each window's tokens."
    )
    condition_on_previous_text: Annotated[bool, SPEECH] = option(
        False, checks.flag, "Show the model the text before each window."
    )
    temperature_fallback: Annotated[bool, SPEECH] = option(
        False, checks.flag, "Sample a window again if its text is repetitive or unlikely."
    )
    no_speech_threshold: Annotated[float, SPEECH] = option(
        0.6, check.fraction, "The probability of silence that may skip a window; 1 is never."
    )

    @property
    def skips_silence(self) -> bool:
        return self.no_speech_threshold < 1


SPEECH_FIELDS = {one.name: one for one in fields(SpeechOptions)}
DECODING_OPTIONS = tagged(FIELDS, FOR_SPEECH)


def split_options(given: Mapping[str, Any]) -> tuple[SpeechOptions, dict[str, Any]]:
    """The second are for each window's request, and are checked with it."""
    given = {name: value for name, value in given.items() if value is not None}
    for name in given.keys() - SPEECH_FIELDS.keys() - set(DECODING_OPTIONS):
        if name in FIELDS:
            raise HeadlongError(f"{name} does not apply to speech. Leave it out.")
        raise unknown_name("option", name, [*SPEECH_FIELDS, *DECODING_OPTIONS])
    own = {
        name: field.metadata["check"](name, given.pop(name))
        for name, field in SPEECH_FIELDS.items()
        if name in given
    }
    return SpeechOptions(**own), given
