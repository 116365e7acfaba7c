"""What a loaded model keeps of its checkpoint's files: their fingerprint and its languages."""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from headlong.checkpoint.config import Config
from headlong.checkpoint.files import GgufFiles, find_config
from headlong.checkpoint.opening import ModelCheckpoint, adapter_digest

_T5_TASK = re.compile(r"translation_([a-z]+)_to_([a-z]+)")


@dataclass(frozen=True)
class ModelOrigin:
    # It changes with anything that may change an answer. A model object has none.
    fingerprint: str | None = None
    remembers: bool = False
    # T5's prefix for each pair of languages.
    prefixes: Mapping[tuple[str, str], str] = field(default_factory=dict)
    is_marian: bool = False
    # What Marian's tokenizer names: a language, several, or a family.
    source_languages: str = ""
    target_languages: str = ""

    @staticmethod
    def of_config(config: Config, tokenizer: Mapping[str, object]) -> "ModelOrigin":
        tasks = config.values.get("task_specific_params")
        return ModelOrigin(
            prefixes={
                (found[1], found[2]): task["prefix"]
                for name, task in (tasks.items() if isinstance(tasks, dict) else ())
                if (found := _T5_TASK.fullmatch(name))
                and isinstance(task, dict)
                and isinstance(task.get("prefix"), str)
            },
            is_marian=config.values.get("model_type") == "marian",
            source_languages=str(tokenizer.get("source_lang") or ""),
            target_languages=str(tokenizer.get("target_lang") or ""),
        )


def tokenizer_settings(checkpoint: ModelCheckpoint) -> Mapping[str, object]:
    is_marian = checkpoint.config.values.get("model_type") == "marian"
    found = find_config(checkpoint.tokenizer_files, "tokenizer_config.json") if is_marian else None
    return found.values if found else {}


def fingerprint_of(checkpoint: ModelCheckpoint, *settings: object) -> str | None:
    """By the files' sizes and times, since reading the weights once more would take seconds."""
    with suppress(OSError):
        if isinstance(checkpoint.files, GgufFiles):
            gguf = checkpoint.files.gguf
            paths, own = [part.fetch() for part in gguf.parts], repr(gguf.modelfile)
        else:
            paths, own = sorted(Path(checkpoint.config.where).parent.iterdir()), ""
        files = [(os.path.realpath(one), one.stat()) for one in paths if one.is_file()]
        versions = [(name, status.st_size, status.st_mtime_ns) for name, status in files]
        adapter = checkpoint.adapter_files and adapter_digest(checkpoint.adapter_files)
        kernels = os.environ.get("HEADLONG_KERNELS")
        return hashlib.sha256(
            repr((versions, own, adapter, kernels, settings)).encode()
        ).hexdigest()
    return None
