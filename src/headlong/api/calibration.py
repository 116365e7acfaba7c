"""Reads the text that SCAP's thresholds are calibrated on."""

import os
from functools import partial

from headlong.api.prompts import PromptEncoder
from headlong.core import checks
from headlong.core.errors import HeadlongError
from headlong.files.encoding import STANDARD_INPUT
from headlong.files.sources import read_text
from headlong.speculative.baselines.pruned import CalibrationTexts
from headlong.speculative.target import Target

# Hardly any text has more in a token, so a large file need not be tokenised to its end.
_TOKEN_CHARACTERS = 16


def supply_calibration(target: Target, prompts: PromptEncoder) -> None:
    read = partial(_read, prompts, target.backend.vocabulary_size)
    target.supplies.put(CalibrationTexts(read, prompts.context_length))


def _read(prompts: PromptEncoder, vocabulary_size: int, path: str, count: int) -> list[int]:
    if path == STANDARD_INPUT or "\0" in path:
        raise checks.refuse("calibration", "the path of a file", path)
    text = read_text(os.path.expanduser(path)).strip()  # noqa: PTH111 (it never raises)
    tokens = prompts.tokenizer.encode(text[: count * _TOKEN_CHARACTERS], special=False)
    if not (known := [token for token in tokens if token < vocabulary_size]):
        raise HeadlongError(f"{path} has no text to calibrate on.")
    return known[:count]
