"""What `transcribe` returns. Times are seconds from the start of the recording."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from headlong.core import checks
from headlong.core.result import Stats
from headlong.speech.subtitles import Cue, as_srt, as_vtt, cues_of_words

FORMATS = "text", "srt", "vtt", "json"
# Of the JSON.
FORMAT, VERSION = "headlong-transcript", 1


@dataclass(frozen=True, slots=True, kw_only=True)
class TimedWord:
    """Its `text` has any space before it, and its punctuation."""

    text: str
    start: float
    end: float
    probability: float
    """The mean of its tokens' probabilities."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TimedSegment:
    """The text between two of the model's timestamps. `token_ids` include those."""

    text: str
    start: float
    end: float
    token_ids: list[int]
    words: list[TimedWord] | None
    """With `word_timestamps`."""
    window_start: float
    """This and the rest describe the window of 30 seconds in which it was heard."""
    temperature: float
    no_speech_probability: float
    compression_ratio: float
    mean_logprob: float | None
    """With `mean_logprobs`."""

    @property
    def line(self) -> str:
        """With its line end, or empty."""
        return f"{text}\n" if (text := " ".join(self.text.split())) else ""


@dataclass(slots=True, kw_only=True)
class TranscriptStats(Stats):
    """`seconds` is the whole call's, and includes the other two."""

    reading_seconds: float = 0.0
    encoder_seconds: float = 0.0
    windows: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Transcript:
    """`token_ids` are those of the segments, end to end."""

    text: str
    token_ids: list[int]
    segments: list[TimedSegment]
    language: str | None
    """The model's code for what is spoken. None if it was to be detected, and nobody spoke."""
    language_probability: float | None
    """If it was detected."""
    duration: float
    stats: TranscriptStats

    def formatted(self, kind: str, file: str | None = None) -> str:
        """As text, srt, vtt or json. The JSON is one line, and names the `file` that was heard."""
        match checks.choice("format", kind, FORMATS):
            case "srt":
                return as_srt(self._cues())
            case "vtt":
                return as_vtt(self._cues())
            case "json":
                stored = {"format": FORMAT, "format_version": VERSION, "file": file, **asdict(self)}
                # A file's name may hold bytes that are not UTF-8.
                text = json.dumps(stored, ensure_ascii=False).encode(errors="backslashreplace")
                return f"{text.decode()}\n"
        return "".join(segment.line for segment in self.segments)

    def _cues(self) -> Iterator[Cue]:
        for segment in self.segments:
            if words := [Cue(one.text, one.start, one.end) for one in segment.words or ()]:
                yield from cues_of_words(words)
            else:
                yield Cue(segment.text, segment.start, segment.end)
