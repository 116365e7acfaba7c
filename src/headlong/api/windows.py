"""The passes for one window of a recording. They all attend to one run of the encoder."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from headlong.api.requests import SpeechPrompt
from headlong.api.runner import RequestRunner, Task
from headlong.core.batch import GIVEN, Floats, SequenceRows, Steps
from headlong.core.request import EncodedAudio
from headlong.core.result import Stats
from headlong.kvcache.sequence import CachedSequence
from headlong.models.whisper import FRAMES_PER_POSITION, encoder_input
from headlong.sampling.sampler import log_softmax, softmax
from headlong.sampling.selector import TokenSelector
from headlong.speech import quality
from headlong.speech.options import SpeechOptions
from headlong.speech.segments import TokenRun, split_window
from headlong.speech.tokens import SpeechSettings
from headlong.speech.transcript import TranscriptStats
from headlong.speech.words import first_positions


class SkippedWindow(Enum):
    SILENT = auto()
    # It has syllables, or music, of which the model can make nothing.
    UNCLEAR = auto()


class TokenPlace(NamedTuple):
    """Of a token of text: its frames in the window, and its probability."""

    start: int
    end: int
    probability: float


@dataclass(frozen=True, kw_only=True)
class HeardWindow:
    runs: list[TokenRun]
    # The next window starts so many frames on.
    covered: int
    # Whether the token limit has left some of those frames without their text.
    is_cut_off: bool
    language: str
    language_probability: float | None
    no_speech: float
    temperature: float
    compression_ratio: float
    mean_logprob: float | None
    # For each token of text in the runs, if words are timed.
    places: list[TokenPlace]


@dataclass(frozen=True)
class WindowDecoder:
    runner: RequestRunner
    settings: SpeechSettings
    options: SpeechOptions
    stats: TranscriptStats

    def task(
        self, audio: EncodedAudio, context: Sequence[int], language: str, given: Mapping[str, Any]
    ) -> Task:
        settings, options = self.settings, self.options
        tokens = settings.prompt(context, language, options.task, options.timestamps)
        rules = settings.timestamps if options.timestamps else None
        prompt = SpeechPrompt(audio, tokens, settings.begin_suppress_tokens, rules)
        return self.runner.prepare(prompt, given)

    def hear(
        self,
        features: Floats,
        frames: int,
        is_remainder: bool,
        context: Sequence[int],
        language: str | None,
        given: Mapping[str, Any],
    ) -> Steps[HeardWindow | SkippedWindow]:
        """After its first `frames` there is only padding.

        A remainder is the end of the recording, in which the last window found no whole segment.
        """
        options = self.options
        limit = quality.max_tokens(frames) if options.skips_silence and is_remainder else math.inf
        if limit < (given.get("max_new_tokens") or math.inf):
            given = {**given, "max_new_tokens": limit}
        with closing(self.runner.scheduler.new_sequence(self.runner.tenant)) as sequence:
            audio = yield from self._encode(sequence, features)
            no_speech, language, certainty = yield from self._identify(sequence, language)
            doubtful = no_speech > options.no_speech_threshold
            scored = doubtful or options.temperature_fallback or options.mean_logprobs
            for attempt in self._attempts(given):
                task = self.task(audio, context, language, attempt)
                yield from task.job.loop
                if len(tokens := self._tokens_of(task)) >= limit:
                    return SkippedWindow.SILENT
                mean_logprob = (yield from _mean_logprob(sequence, task)) if scored else 0.0
                unlikely = mean_logprob < quality.MIN_MEAN_LOGPROB
                if doubtful and unlikely:
                    return SkippedWindow.UNCLEAR
                ratio = quality.compression_ratio(self.text_of(tokens))
                if ratio <= quality.MAX_COMPRESSION_RATIO and not unlikely:
                    break
            first = self.settings.timestamps.first if options.timestamps else 2**31
            runs, covered = split_window(tokens, first, frames)
            places = []
            if options.word_timestamps:
                places = yield from self._align(sequence, language, runs, frames)
        return HeardWindow(
            runs=runs,
            covered=covered,
            is_cut_off=covered >= frames and len(tokens) >= task.request.max_new_tokens,
            language=language,
            language_probability=certainty,
            no_speech=no_speech,
            temperature=task.request.options.temperature,
            compression_ratio=ratio,
            mean_logprob=mean_logprob if options.mean_logprobs else None,
            places=places,
        )

    def text_of(self, tokens: Sequence[int]) -> str:
        text = [token for token in tokens if token < self.settings.end]
        return self.runner.builder.prompts.tokenizer.decode(text)

    def _encode(self, sequence: CachedSequence, features: Floats) -> Steps[EncodedAudio]:
        backend, started = self.runner.scheduler.backend, time.perf_counter()
        assert backend.encoder is not None
        assert backend.audio is not None
        frames = encoder_input(features)
        rows = sequence.encoder_rows(backend.encoder, [GIVEN] * len(frames))
        states = yield from backend.audio.encode(rows, frames)
        self.stats.encoder_seconds += time.perf_counter() - started
        self.stats.windows += 1
        return EncodedAudio(frames, states, rows.slots)

    def _identify(
        self, sequence: CachedSequence, language: str | None
    ) -> Steps[tuple[float, str, float | None]]:
        """The probability of silence, the language, and that one's if it had to be detected."""
        settings = self.settings
        with closing(sequence.branch()) as branch:
            scores = yield branch.rows([settings.start])
            logits = scores.logits(0)
            no_speech = min(1.0, math.exp(logits[settings.no_speech] - scores.log_sum_exp(0)))
        if language:
            return no_speech, language, None
        chances = softmax(logits[list(settings.languages.values())])
        return no_speech, list(settings.languages)[chances.argmax()], float(chances.max())

    def _attempts(self, given: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        lowest = given.get("temperature", 0) if self.options.temperature_fallback else math.inf
        hotter = [one for one in quality.FALLBACK_TEMPERATURES if one > lowest]
        return [given, *({**given, "temperature": one, "num_beams": 1} for one in hotter)]

    def _tokens_of(self, task: Task) -> list[int]:
        """Without the end token."""
        result = task.result()
        for name in (one.name for one in fields(Stats)):
            setattr(self.stats, name, getattr(self.stats, name) + getattr(result.stats, name))
        return result.token_ids[: -1 if result.finish_reason == "stop" else None]

    def _align(
        self, sequence: CachedSequence, language: str, runs: Sequence[TokenRun], frames: int
    ) -> Steps[list[TokenPlace]]:
        """The model reads the text once more, without timestamps, which would divert it."""
        settings, encoder = self.settings, self.runner.scheduler.backend.audio
        assert encoder is not None
        prompt = settings.prompt((), language, self.options.task, timestamps=False)
        text = [token for run in runs for token in run.tokens if token < settings.end]
        if not text:
            return []
        tokens = [*prompt, *text, settings.end][: self.runner.builder.longest_answer]
        positions, first = max(1, frames // FRAMES_PER_POSITION), len(prompt) - 1
        with closing(sequence.branch()) as branch:
            rows = _all_scored(branch.rows(tokens), len(tokens))
            scores, logits = yield from encoder.cross_attention(
                rows, settings.alignment_heads, positions
            )
            chances = [
                math.exp(scores.logits(row)[token] - scores.log_sum_exp(row))
                for row, token in enumerate(text, first)
            ]
        # A row attends to the token that it predicts, and the last to what follows the text.
        starts = first_positions(logits, slice(first, first + len(text) + 1)) * FRAMES_PER_POSITION
        bounds = np.pad(starts, (0, len(text) + 1 - len(starts)), "edge").tolist()
        return list(map(TokenPlace, bounds, bounds[1:], chances))


def _mean_logprob(sequence: CachedSequence, task: Task) -> Steps[float]:
    """After the bans, as in Whisper. A pass of its own is quicker than all logits at every step."""
    answer, selector = task.answer.tokens, TokenSelector(task.request)
    with closing(sequence.branch()) as branch:
        scores = yield _all_scored(branch.rows([*task.request.prompt, *answer[:-1]]), len(answer))
        return fmean(
            log_softmax(selector.processed(scores, row, answer[:row]))[token]
            for row, token in enumerate(answer)
        )


def _all_scored(rows: SequenceRows, count: int) -> SequenceRows:
    return replace(rows, outputs=count)
