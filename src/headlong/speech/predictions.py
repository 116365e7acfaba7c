"""The words of a script, of subtitles or of an earlier transcript, to draft from."""

import json
from pathlib import Path

import pysubs2

from headlong.core.errors import HeadlongError, first_line
from headlong.files.encoding import display_name
from headlong.files.sources import read_text
from headlong.speech.transcript import FORMAT, VERSION


def read_prediction(path: str, encoding: str | None) -> str:
    text, kind = read_text(path, encoding), Path(path).suffix.lower().removeprefix(".")
    try:
        if kind in ("srt", "vtt"):
            return " ".join(cue.plaintext for cue in pysubs2.SSAFile.from_string(text, kind))
        return _of_json(json.loads(text)) if kind == "json" else text
    except (ValueError, RecursionError, pysubs2.Pysubs2Error) as error:
        raise HeadlongError(f"Cannot read {display_name(path)}: {first_line(error)}.") from None


def _of_json(stored: object) -> str:
    """Other programs' transcripts have a `text` too."""
    if not (isinstance(stored, dict) and isinstance(text := stored.get("text"), str)):
        raise ValueError("a transcript in JSON is an object with a text")
    if stored.get("format") == FORMAT and stored.get("format_version") != VERSION:
        raise ValueError("a later Headlong wrote it, so upgrade this one")
    return text
