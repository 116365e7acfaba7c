"""The options of `load`, declared as those of a request are in core/options.py."""
# ruff: noqa: RUF009 (`option` returns a dataclass field)

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Annotated, TypeAlias

from headlong.checkpoint.config import MAX_SIZE
from headlong.core import checks
from headlong.core.errors import HeadlongError, unknown_name
from headlong.core.options import COMMON, DRAFTING, LOADING, NO_TRAIN, SPEED_ONLY, option
from headlong.core.precision import CACHE_PRECISIONS, PRECISIONS, CachePrecision, Precision

CorpusSource: TypeAlias = Sequence[str] | str | os.PathLike[str]

_precision = partial(checks.choice, choices=PRECISIONS)
_cache_precision = partial(checks.choice, choices=CACHE_PRECISIONS)
_backend = partial(checks.choice, choices=("auto", "native", "triton", "torch"))
_threads = partial(checks.integer, low=1, high=1024)
_length = partial(checks.integer, low=2, high=MAX_SIZE)


def _device(name: str, value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,3})?", value):
        raise unknown_name(name, value, ["auto", "cpu", "cuda", "cuda:N", "mps"])
    return value


def _adapter(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fsdecode(value):
        raise checks.refuse(name, "one adapter's folder or hub name", value)
    return os.fsdecode(value)


def _corpus(name: str, value: object) -> CorpusSource:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    texts = checks.items(name, value, "a list of texts or the path of a file")
    return [checks.text(f"Each text of {name}", text) for text in texts]


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    precision: Annotated[Precision, COMMON] = option(
        "full", _precision, "full (weights as stored, float32 arithmetic), bfloat16, int8 or int4."
    )
    device: Annotated[str, COMMON] = option("auto", _device, "auto, cpu, cuda, cuda:N or mps.")
    threads: Annotated[int | None, COMMON, SPEED_ONLY] = option(
        None, _threads, "CPU threads; by default, the physical cores that this process may use."
    )
    backend: Annotated[str, LOADING, NO_TRAIN] = option(
        "auto", _backend, "triton (GPU), native (CPU), torch, or auto: the first that can run it."
    )
    cache_precision: Annotated[CachePrecision, LOADING, NO_TRAIN] = option(
        "full", _cache_precision, "Of the KV cache: full, bfloat16 (half the memory) or int8."
    )
    lora: Annotated[str | os.PathLike[str] | None, LOADING] = option(
        None, _adapter, "A LoRA adapter to merge: the folder that PEFT saved, or a hub name."
    )
    revision: Annotated[str | None, LOADING] = option(
        None, checks.text, "A branch, tag or commit on the Hugging Face hub."
    )
    context_length: Annotated[int | None, LOADING] = option(
        None, _length, "The context length in tokens, in place of the model's own."
    )
    reuse_prefixes: Annotated[bool, LOADING, SPEED_ONLY, NO_TRAIN] = option(
        True, checks.flag, "Keep the KV cache of recent prompts, for later ones that start alike."
    )
    prefix_cache_mb: Annotated[int | None, LOADING, SPEED_ONLY, NO_TRAIN] = option(
        None, checks.integer, "The prefix cache's budget in MiB; by default, a quarter of memory."
    )
    trust_remote_code: Annotated[bool, LOADING, NO_TRAIN] = option(
        False, checks.flag, "Let the checkpoint run Python code of its own."
    )
    remember: Annotated[bool, DRAFTING, SPEED_ONLY, NO_TRAIN] = option(
        True, checks.flag, "Keep the text of earlier requests in memory, to speed up later ones."
    )
    corpus: Annotated[CorpusSource | None, DRAFTING, SPEED_ONLY, NO_TRAIN] = option(
        None, _corpus, "Texts to draft from: a text or JSON Lines file, or in Python a list."
    )

    @property
    def quantized(self) -> bool:
        return self.precision in ("int8", "int4")

    @property
    def beyond_torch(self) -> str | None:
        """An option whose value only our own back ends have."""
        if self.quantized:
            return "precision"
        return None if self.cache_precision == "full" else "cache_precision"

    @property
    def prefix_bytes(self) -> int | None:
        megabytes = self.prefix_cache_mb if self.reuse_prefixes else 0
        return megabytes and megabytes * 2**20

    @property
    def names_a_gpu(self) -> bool:
        return self.device not in ("auto", "cpu")

    def checked(self) -> "LoadOptions":
        values = {
            one.name: one.metadata["check"](one.name, value)
            for one in fields(self)
            if (value := getattr(self, one.name)) is not one.default
        }
        if self.backend == "native" and self.names_a_gpu:
            raise HeadlongError(
                f"The native back end runs only on the CPU. For the device {self.device}, set "
                "backend to 'auto'."
            )
        if self.backend == "triton" and self.device == "mps":
            raise HeadlongError("The Triton back end needs CUDA. For mps, set backend to 'torch'.")
        if (name := self.beyond_torch) and (self.backend == "torch" or self.device == "mps"):
            others = "'full' or 'bfloat16'" if self.quantized else "'full'"
            raise HeadlongError(
                f"The {name} {getattr(self, name)} exists only on the native and Triton back ends. "
                f"On the torch back end, choose {others}."
            )
        # A cached prefix is an earlier request's text too.
        values["reuse_prefixes"] = self.reuse_prefixes and self.remember
        return replace(self, **values)


LOAD_FIELDS = {one.name: one for one in fields(LoadOptions)}
