"""`headlong info`: what loading a model would do."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headlong.cli import flags
from headlong.cli.terminal import harmless, report

if TYPE_CHECKING:
    from headlong.api.info import ModelInfo


@flags.with_loading
def info(
    model: flags.ModelName,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    **shared: Any,
) -> None:
    """Tell how a model would run, without downloading its weights."""
    from headlong.api.info import inspect_model

    found = inspect_model(model, **flags.split(shared)[0])
    if as_json:
        print(json.dumps(asdict(found), indent=2))
        return
    for label, text in _lines(found):
        print(harmless(f"{label:<19}{text}".rstrip(), sys.stdout))
    sys.stdout.flush()
    for notice in found.warnings:
        report(f"Warning: {notice}")


def _lines(found: "ModelInfo") -> list[tuple[str, str]]:
    memory, per_token = found.memory, found.memory.kv_cache_per_token
    kv_cache = "known once it is loaded"
    if per_token is not None:
        whole = _size(per_token * memory.tokens)
        kv_cache = f"{whole} for {memory.tokens:,} tokens, at {_size(per_token)} each"
    drafters = ", ".join(found.drafters)
    if found.backend == "torch":
        drafters += ", unless a trial at load finds that the model takes no drafts"
    lines = [
        ("Model", found.model),
        ("Adapter", found.lora),
        ("Architecture", found.architecture),
        ("Context", f"{found.context_length:,} tokens"),
        ("Chat template", "yes" if found.chat_template else "no"),
        ("To download", _size(found.download_bytes) if found.download_bytes else "nothing"),
        ("Back end", f"{found.backend}, on {found.device}, in the precision {found.precision}"),
        ("Why", found.reason),
        ("Drafters", drafters),
        ("On request", ", ".join(found.other_drafters)),
        ("Memory", f"{_size(memory.total)}; {_machine(found)}"),
        ("  weights", _size(memory.weights)),
        ("  KV cache", kv_cache),
        ("  recurrent state", memory.recurrent_state and _size(memory.recurrent_state)),
        ("  LM head's screen", memory.lm_head_screen and _size(memory.lm_head_screen)),
        ("  drafting copy", memory.drafting_copy and _size(memory.drafting_copy)),
    ]
    return [(label, text) for label, text in lines if text]


def _machine(found: "ModelInfo") -> str:
    free, usable = (_size(count) for count in (found.memory.free, found.memory.usable))
    return f"{free} of {usable} is free"


def _size(count: int) -> str:
    unit, scale = next(
        ((unit, scale) for unit, scale in (("GB", 1e9), ("MB", 1e6)) if count >= scale), ("kB", 1e3)
    )
    return (
        f"{count / scale:.{2 if count < 10 * scale else 1 if count < 100 * scale else 0}f} {unit}"
    )
