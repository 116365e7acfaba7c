"""What `transcribe` returns. Times are seconds from the start of the recording."""

from dataclasses import dataclass

from headlong.core.result import Stats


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
