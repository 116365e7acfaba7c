"""The form of a request for a transcript, as in OpenAI's API."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any, BinaryIO, ClassVar, Literal

from fastapi import Request
from pydantic import Field
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from headlong.server.bodies import body_parts
from headlong.server.errors import ApiError
from headlong.server.fields import SALTS, FieldSchema, check_model, salt_of, validated
from headlong.server.settings import MAX_BODY_BYTES, MAX_PATHS, Settings

_MAX_FIELDS = 64
_GRANULARITIES = "timestamp_granularities"


class _SpeechBody(FieldSchema, strict=False):
    # Whisper's own windows are the only way in which a recording is cut.
    others: ClassVar = {*SALTS, "chunking_strategy"}
    model: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = []  # noqa: RUF012
    stream: bool = False
    prompt: str | None = None
    # The others mean what the options of the same names do.
    language: str | None = None
    temperature: float | None = None
    prediction: str | None = None
    num_beams: Annotated[int, Field(le=MAX_PATHS)] | None = None
    seed: int | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    condition_on_previous_text: bool | None = None
    temperature_fallback: bool | None = None
    no_speech_threshold: float | None = None


_NO_OPTIONS = {"model", "response_format", _GRANULARITIES, "stream", "prompt"}


@dataclass(frozen=True, kw_only=True)
class SpeechRequest:
    file: BinaryIO
    options: dict[str, Any]
    response_format: str
    granularities: list[Literal["word", "segment"]]
    stream: bool
    salt: bytes | None


@asynccontextmanager
async def speech_request(request: Request, settings: Settings) -> AsyncIterator[SpeechRequest]:
    """A large file waits on disk, under no name."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "The body must be multipart/form-data, with the recording as file.")
    parser = MultiPartParser(
        request.headers,
        body_parts(request, settings.upload_limit * 2**20),
        max_files=1,
        max_fields=_MAX_FIELDS,
        max_part_size=MAX_BODY_BYTES // 8,
    )
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise ApiError(400, f"The form cannot be read. {error.message}") from None
    try:
        yield _parsed(form, settings)
    finally:
        await form.close()


def _parsed(form: FormData, settings: Settings) -> SpeechRequest:
    if not isinstance(upload := form.get("file"), UploadFile):
        message = "The field file is missing, or is no file."
        raise ApiError(400, message, "file", "missing_required_parameter")
    # A form has no null, so an empty field stands for it. Brackets mark lists and objects.
    pairs = [(name.partition("[")[0], value) for name, value in form.multi_items() if value != ""]
    fields: dict[str, Any] = {name: value for name, value in pairs if name != "file"}
    fields[_GRANULARITIES] = [value for name, value in pairs if name == _GRANULARITIES]
    body = validated(_SpeechBody, fields)
    check_model(body.model, settings)
    kind, granularities = body.response_format, body.timestamp_granularities
    if granularities and kind in ("json", "text"):
        message = f"The format {kind} has no times. Ask for verbose_json, srt or vtt."
        raise ApiError(400, message, _GRANULARITIES)
    if body.stream and kind not in ("json", "text"):
        raise ApiError(400, f"The format {kind} cannot be streamed.", "stream")
    granularities = granularities or ["segment"]
    options = body.model_dump(exclude=_NO_OPTIONS) | {
        "initial_prompt": body.prompt,
        "word_timestamps": "word" in granularities,
        "mean_logprobs": kind == "verbose_json" and "segment" in granularities,
    }
    return SpeechRequest(
        file=upload.file,
        options={name: value for name, value in options.items() if value is not None},
        response_format=kind,
        granularities=granularities,
        stream=body.stream,
        salt=salt_of(fields),
    )
