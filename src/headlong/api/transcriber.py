"""Transcribes a recording, one window after another."""

import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from headlong.api.runner import RequestRunner
from headlong.api.windows import HeardWindow, SkippedWindow, WindowDecoder
from headlong.core.batch import Floats, Steps
from headlong.core.errors import HeadlongError, HeadlongWarning
from headlong.core.request import EncodedAudio
from headlong.engine.scheduler import Job
from headlong.models.whisper import FRAMES_PER_POSITION
from headlong.speech import quality
from headlong.speech.options import split_options
from headlong.speech.script import Script
from headlong.speech.spectrogram import FRAMES_A_SECOND, Spectrogram
from headlong.speech.transcript import TimedSegment, Transcript, TranscriptStats
from headlong.speech.words import AlignedToken, timed_words

_NO_AUDIO = EncodedAudio(np.zeros(0, np.float32), np.zeros(0, np.float32), ())
# No token of a prompt has more.
_MAX_TOKEN_CHARACTERS = 64
# Before the first syllable, for the consonants that lead up to it.
_LEAD_FRAMES = 50
_CUT_OFF = "The token limit has cut a window's text short, first after {:g} s. See max_new_tokens."
_UNCLEAR = (
    "Sound in which the model hears no speech is left out, first at {:g} s. With "
    "no_speech_threshold at 1, it is transcribed."
)


def warn(message: str) -> None:
    warnings.warn(message, HeadlongWarning, stacklevel=2)


class Transcriber:
    """For one recording. Its options are checked, and its draft model loaded, before any work."""

    def __init__(
        self,
        runner: RequestRunner,
        given: Mapping[str, Any],
        warn: Callable[[str], None] = warn,
        owner: int | None = None,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        """A server gives the last two: whose jobs they are, and what raises CancelledError."""
        self._warn, self._owner, self._check_cancelled = warn, owner, check_cancelled
        builder, encoder = runner.builder, runner.scheduler.backend.audio
        if (settings := builder.defaults.speech) is None or encoder is None:
            raise HeadlongError("This model takes no audio. Load a Whisper to transcribe.")
        options, self._decoding = split_options(given)
        settings.check_task(options.task)
        self._runner, self._settings, self._options = runner, settings, options
        self._spectrogram_shape = encoder.input.mel_bins, encoder.input.positions
        self._language = settings.language
        if options.language is not None:
            self._language = settings.language_code(options.language)
        self._language_probability: float | None = None
        self._knows_language, self._warned = self._language is not None, set[str]()
        self._stats = TranscriptStats()
        self._decoder = WindowDecoder(runner, settings, options, self._stats)
        self._script = Script(builder.options(self._decoding).prediction)
        self._max_context = builder.longest_answer // 2 - 1
        self._context = self._prompt_tokens(options.initial_prompt)
        language = self._language or next(iter(settings.languages))
        trial = self._decoder.task(_NO_AUDIO, (), language, self._for_window(0))
        self._slots = encoder.input.positions + trial.job.slots + builder.longest_answer
        self._segments: list[TimedSegment] = []
        self._duration = 0.0
        self._started = time.perf_counter()

    def read(self, blocks: Iterable[Floats], name: str = "The recording") -> Spectrogram:
        """The caller closes it."""
        bins, positions = self._spectrogram_shape
        spectrogram = Spectrogram(bins, positions * FRAMES_PER_POSITION)
        try:
            spectrogram.fill(blocks)
            if spectrogram.frames > spectrogram.window_frames and not self._options.timestamps:
                seconds = spectrogram.window_frames / FRAMES_A_SECOND
                raise HeadlongError(
                    f"{name} lasts more than {seconds:g} s, so it needs timestamps."
                )
        except BaseException:
            spectrogram.close()
            raise
        self._duration = spectrogram.seconds
        self._stats.reading_seconds = time.perf_counter() - self._started
        return spectrogram

    def windows(
        self, spectrogram: Spectrogram
    ) -> Generator[tuple[list[TimedSegment], float], None, None]:
        """Each one's segments, and the seconds that are then done."""
        first = reached = 0
        while first < spectrogram.frames:
            frames = min(spectrogram.window_frames, spectrogram.frames - first)
            features, segments = spectrogram.window(first), list[TimedSegment]()
            lead = quality.first_syllable(features[:frames]) if self._options.skips_silence else 0
            # On silence and noise Whisper writes a few words, and is often sure of them. After
            # much of it, it garbles the speech that the window's end cuts off.
            if lead is None or lead > len(features) // 2:
                first += frames if lead is None else lead - min(_LEAD_FRAMES, lead // 2)
            else:
                heard = self._hear(features, first, frames, reached == spectrogram.frames)
                reached = first + frames
                if isinstance(heard, HeardWindow):
                    self._take(heard, segments := list(self._segments_of(heard, first, lead)))
                    frames = heard.covered or frames
                elif heard is SkippedWindow.UNCLEAR:
                    self._warn_once(_UNCLEAR, first / FRAMES_A_SECOND)
                first += frames
            done = first >= spectrogram.frames
            yield segments, self._duration if done else first / FRAMES_A_SECOND

    def transcribe(
        self, blocks: Iterable[Floats], progress: Callable[[float, float], object] | None = None
    ) -> Transcript:
        with closing(self.read(blocks)) as spectrogram:
            for _, done in self.windows(spectrogram):
                if progress:
                    progress(done, self._duration)
        return self.transcript()

    def transcript(self) -> Transcript:
        self._stats.seconds = time.perf_counter() - self._started
        token_ids = [token for segment in self._segments for token in segment.token_ids]
        return Transcript(
            text=self._decoder.text_of(token_ids).strip(),
            token_ids=token_ids,
            segments=self._segments,
            language=self._language,
            language_probability=self._language_probability,
            duration=self._duration,
            stats=self._stats,
        )

    def _prompt_tokens(self, text: str) -> list[int]:
        """Text that spells a special token must not become one."""
        tokenizer, end = self._runner.builder.prompts.tokenizer, self._settings.end
        tail = text.strip()[-self._max_context * _MAX_TOKEN_CHARACTERS :]
        tokens = [
            piece
            for token in tokenizer.encode_answer(f" {tail}" * bool(tail))
            for piece in ([token] if token < end else tokenizer.split(tokenizer.spell(token)))
            if piece < end
        ]
        if len(tokens) > self._max_context:
            self._warn(
                f"The model reads only the last {self._max_context} tokens of initial_prompt."
            )
        return tokens[-self._max_context :]

    def _for_window(self, first: int) -> dict[str, Any]:
        given: dict[str, Any] = self._decoding | {"prediction": self._script.ahead()}
        if given.get("seed") is not None:
            given["seed"] = (given["seed"] + first) % 2**64
        return given

    def _hear(
        self, features: Floats, first: int, frames: int, is_remainder: bool
    ) -> HeardWindow | SkippedWindow:
        scheduler, heard, given = self._runner.scheduler, [], self._for_window(first)

        def loop() -> Steps[None]:
            language = self._language if self._knows_language else None
            steps = self._decoder.hear(
                features, frames, is_remainder, self._context, language, given
            )
            heard.append((yield from steps))

        def is_done() -> bool:
            self._check_cancelled()
            return job.done

        job = Job(loop(), self._slots, owner=self._owner)
        try:
            scheduler.submit(job)
            scheduler.run_until(is_done)
        except CancelledError:
            # Nobody else may run another pass, which is when its slots are freed.
            job.cancelled = True
            scheduler.run_until(lambda: job.done)
            raise
        finally:
            job.cancelled = True
        if job.error:
            raise job.error
        return heard[0]

    def _segments_of(self, heard: HeardWindow, first: int, lead: int) -> Iterator[TimedSegment]:
        """The model starts its first segment within a second, however late the speech does."""

        def seconds(frame: int) -> float:
            return round(min((first + frame) / FRAMES_A_SECOND, self._duration), 2)

        tokenizer, places = self._runner.builder.prompts.tokenizer, iter(heard.places)
        written = "en" if self._options.task == "translate" else heard.language
        for run in heard.runs:
            words, onset = None, lead - _LEAD_FRAMES
            begins = onset if run.start < onset < run.end else run.start
            if self._options.word_timestamps:
                text = [token for token in run.tokens if token < self._settings.end]
                aligned = [
                    AlignedToken(tokenizer.token_bytes(token), seconds(start), seconds(end), chance)
                    for token, (start, end, chance) in zip(
                        text, islice(places, len(text)), strict=True
                    )
                ]
                words = timed_words(aligned, written)
            yield TimedSegment(
                text=self._decoder.text_of(run.tokens),
                start=words[0].start if words else seconds(begins),
                end=words[-1].end if words else seconds(run.end),
                token_ids=run.tokens,
                words=words,
                window_start=seconds(0),
                temperature=heard.temperature,
                no_speech_probability=heard.no_speech,
                compression_ratio=heard.compression_ratio,
                mean_logprob=heard.mean_logprob,
            )

    def _warn_once(self, message: str, seconds: float) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message.format(seconds))

    def _take(self, heard: HeardWindow, segments: list[TimedSegment]) -> None:
        self._segments += segments
        self._script.advance("".join(segment.text for segment in segments))
        if (certainty := heard.language_probability) is not None:
            if certainty > (self._language_probability or 0):
                self._language, self._language_probability = heard.language, certainty
            is_sure = certainty >= quality.MIN_LANGUAGE_PROBABILITY
            self._knows_language = is_sure or not self._options.skips_silence
        if segments and heard.compression_ratio > quality.MAX_COMPRESSION_RATIO:
            remedy = "" if self._options.temperature_fallback else " Try temperature_fallback."
            self._warn(f"From {segments[0].window_start:g} s on, the text repeats itself.{remedy}")
        elif segments and heard.is_cut_off:
            self._warn_once(_CUT_OFF, segments[-1].start)
        if self._options.condition_on_previous_text:
            said = [token for run in heard.runs for token in run.tokens]
            stamp = self._settings.timestamps.first
            # The second of a last pair of timestamps opens a segment that was dropped.
            said = said[:-1] if len(said) > 2 and min(said[-2:]) >= stamp else said
            keeps = heard.temperature < quality.FORGETTING_TEMPERATURE
            self._context = [*self._context, *said][-self._max_context :] if keeps else []
