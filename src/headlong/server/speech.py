"""Serves a Whisper. Each request's worker runs the passes, for all requests, while it waits."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from fastapi import Request
from starlette.types import Send

from headlong.api.model import Model, runner_of
from headlong.api.transcriber import Transcriber
from headlong.core.batch import Floats
from headlong.engine.scheduler import Tenant
from headlong.server.bodies import encode
from headlong.server.capacity import BoundedService
from headlong.server.delivery import Delivery, while_connected
from headlong.server.errors import ApiError, blaming
from headlong.server.guard import KEY
from headlong.server.settings import Settings
from headlong.server.speech_fields import SpeechRequest, speech_request
from headlong.server.workers import check_cancelled
from headlong.speech.audio import SAMPLE_RATE, blocks_of, require_av
from headlong.speech.spectrogram import FRAMES_A_SECOND
from headlong.speech.tokens import language_name
from headlong.speech.transcript import TimedSegment, Transcript

_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
_Windows = Iterator[tuple[list[TimedSegment], float]]


class SpeechService(BoundedService):
    def __init__(self, model: Model, settings: Settings) -> None:
        require_av("Serving a Whisper")
        self._runner = runner_of(model)
        # This finds bad defaults and loads a draft model before any request comes.
        Transcriber(self._runner, settings.options)
        super().__init__(self._runner.scheduler, settings)
        # A spectrogram can be far larger than its file, so only those that can run have one.
        self.turns = defaultdict[int | None, asyncio.Semaphore](
            lambda: asyncio.Semaphore(settings.batch_size)
        )

    def transcriber(
        self, options: dict[str, Any], tenant: Tenant, key: int | None, warn: Callable[[str], None]
    ) -> Transcriber:
        runner, given = replace(self._runner, tenant=tenant), {**self.settings.options, **options}
        return Transcriber(runner, given, warn, key, check_cancelled)


class SpeechExchange(Delivery):
    def __init__(self, service: SpeechService, task: str) -> None:
        super().__init__(service.metrics)
        self._service, self._task = service, task
        self._warnings: list[str] = []

    async def _serve(self, request: Request, send: Send) -> None:
        # An upload takes room on disk, so it counts from its first byte.
        with self._service.place(1, key := request.scope[KEY]):
            async with speech_request(request, self._service.settings) as asked:
                await while_connected(request.receive, self._answer(asked, key, send))

    def _failure(self, error: ApiError) -> bytes:
        return _event(error.body())

    async def _answer(self, asked: SpeechRequest, key: int | None, send: Send) -> None:
        service, run = self._service, self._service.workers.run
        with ExitStack() as stack:
            tenant, options = (
                service.tenants.find(key, asked.salt),
                asked.options | {"task": self._task},
            )
            transcriber = await run(
                service.transcriber, options, tenant, key, self._warnings.append
            )
            async with service.turns[key]:
                windows = await run(self._open, transcriber, asked, stack)
                await self._hear(windows, asked.stream, send)
            transcript = await run(transcriber.transcript)
            service.metrics.count(transcript)
            service.note_latency(time.perf_counter() - self._arrived)
            body = await run(self._final_bytes, asked, transcript)
            if asked.stream:
                await self._send_events(send, body, last=True)
                return
            kind = _MEDIA_TYPES.get(asked.response_format, "application/json")
            # Formats other than JSON have no other place for it.
            noted = [(b"headlong-warning", one.encode()) for one in self._warnings[:1]]
            await self._send_whole(send, body, f"{kind}; charset=utf-8".encode(), *noted)

    def _open(self, transcriber: Transcriber, asked: SpeechRequest, stack: ExitStack) -> _Windows:
        limit = self._service.settings.duration_limit
        blocks = stack.enter_context(closing(blocks_of(asked.file, None, self._warnings.append)))

        def within_limit() -> Iterator[Floats]:
            samples = 0
            for block in blocks:
                check_cancelled()
                if (samples := samples + len(block)) > limit * SAMPLE_RATE:
                    raise ApiError(413, f"A recording may last at most {limit} seconds.", "file")
                yield block

        with blaming("file"):
            spectrogram = stack.enter_context(closing(transcriber.read(within_limit())))
        return transcriber.windows(spectrogram)

    async def _hear(self, windows: _Windows, streams: bool, send: Send) -> None:
        """The deltas add up to the text, which has no space at either end."""
        space: str | None = None
        while window := await self._service.workers.run(next, windows, None):
            text = "".join(segment.text for segment in window[0])
            text = text.lstrip() if space is None else space + text
            if delta := text.rstrip():
                if space is None:
                    self._metrics.first_token.observe(time.perf_counter() - self._arrived)
                if streams:
                    event = {"type": "transcript.text.delta", "delta": delta}
                    await self._send_events(send, _event(event))
            if text:
                space = text[len(delta) :]

    def _final_bytes(self, asked: SpeechRequest, transcript: Transcript) -> bytes:
        reply: dict[str, Any] = {"text": transcript.text}
        reply |= {"warnings": self._warnings} if self._warnings else {}
        if asked.stream:
            return _event({"type": "transcript.text.done", **reply})
        if asked.response_format == "text":
            return f"{transcript.text}\n".encode()
        if asked.response_format in ("srt", "vtt"):
            return transcript.formatted(asked.response_format).encode()
        reply["usage"] = {"type": "duration", "seconds": transcript.duration}
        if asked.response_format == "verbose_json":
            reply |= _details(transcript, self._task, asked)
        return encode(reply)


def _details(transcript: Transcript, task: str, asked: SpeechRequest) -> dict[str, Any]:
    """OpenAI gives a language by its name, and a translation's is English."""
    language = "en" if task == "translate" else transcript.language or ""
    details: dict[str, Any] = {
        "task": task,
        "language": language_name(language).lower(),
        "duration": transcript.duration,
    }
    if "segment" in asked.granularities:
        details["segments"] = [
            {
                "id": number,
                "seek": round(segment.window_start * FRAMES_A_SECOND),
                "start": segment.start,
                "end": segment.end,
                "text": segment.text,
                "tokens": segment.token_ids,
                "temperature": segment.temperature,
                "avg_logprob": segment.mean_logprob,
                "compression_ratio": segment.compression_ratio,
                "no_speech_prob": segment.no_speech_probability,
            }
            for number, segment in enumerate(transcript.segments)
        ]
    if "word" in asked.granularities:
        details["words"] = [
            {"word": word.text.strip(), "start": word.start, "end": word.end}
            for segment in transcript.segments
            for word in segment.words or ()
        ]
    return details


def _event(fields: dict[str, Any]) -> bytes:
    return b"data: %s\n\n" % encode(fields)
