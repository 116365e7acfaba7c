"""llama.cpp's /infill, translated to and from a text completion."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from headlong.api.infill import Gap
from headlong.core import checks
from headlong.core.result import Chunk, Result
from headlong.server.completions import TextReply
from headlong.server.errors import blaming
from headlong.server.fields import EXTENSIONS, CompletionRequest, FieldSchema, validated
from headlong.server.replies import Event, Reply
from headlong.server.service import Service

_SAME = ("stream", "temperature", "top_p", *EXTENSIONS)
# Editors send these. They would only end an answer sooner, or say how it is computed and reported.
_IGNORED = (
    *("cache_prompt", "id_slot", "model", "n_indent", "response_fields", "samplers"),
    *("t_max_predict_ms", "t_max_prompt_ms"),
)


class _OtherFile(FieldSchema):
    prefix, others = "input_extra.", {"time"}
    filename: str = "tmp"
    text: str


class _InfillBody(FieldSchema):
    others: ClassVar = {*_SAME, *_IGNORED}
    input_prefix: str
    input_suffix: str
    input_extra: list[_OtherFile] = Field([], fail_fast=True)
    # The start of the line with the cursor.
    prompt: str = ""
    n_predict: int = Field(-1, ge=-1)
    repeat_penalty: float | None = None


class InfillReply(Reply):
    @staticmethod
    def parse(fields: Mapping[str, Any], service: Service) -> CompletionRequest:
        body = validated(_InfillBody, fields)
        others = [(one.filename, one.text) for one in body.input_extra]
        gap = Gap(body.input_prefix + body.prompt, body.input_suffix, others)
        with blaming("input_prefix"):
            checks.text("The input", "".join([gap.before, gap.after, *map("".join, others)]))
        usual = {"truncate": True, "repetition_penalty": body.repeat_penalty}
        text = usual | {name: fields[name] for name in _SAME if name in fields}
        request = TextReply.parse(text | {"prompt": "", "max_tokens": body.n_predict or 1}, service)
        # Editors ask for no token to have the other files cached.
        return replace(request, prompts=[gap], generates=body.n_predict != 0)

    def events(self, number: int, chunk: Chunk) -> Iterator[Event]:
        if chunk.text:
            yield {"content": chunk.text, "stop": False}

    def last_events(self, results: Sequence[Result]) -> Iterator[Event]:
        yield self.whole(results) | {"content": ""}

    def whole(self, results: Sequence[Result]) -> Event:
        (result,), word = results, self.answer.stop_string
        stats, written = result.stats, len(result.token_ids)
        return {
            "content": result.text,
            "stop": True,
            "stop_type": "limit" if result.finish_reason == "length" else "word" if word else "eos",
            "stopping_word": word or "",
            "model": self.service.settings.name,
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_predicted": written,
            "tokens_cached": stats.reused_tokens,
        }
