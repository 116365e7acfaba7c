"""The engine behind each model that the drop-in has seen. It lives no longer than the model."""

import threading
import warnings
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from headlong.api.assistants import supply_assistants
from headlong.api.load_options import LoadOptions
from headlong.api.placement import LoadedModel, place_object
from headlong.backends.torch import limits
from headlong.backends.torch.objects import fingerprint
from headlong.checkpoint.files import already_here
from headlong.core.errors import HeadlongError, HeadlongWarning
from headlong.dropin.call import UnfitError
from headlong.engine.scheduler import Scheduler
from headlong.speculative.retrieval.stores import RetrievalSettings
from headlong.tokenizer.base import Tokenizer
from headlong.tokenizer.loading import load_tokenizer


@dataclass(frozen=True)
class DropinEngine:
    placed: LoadedModel
    scheduler: Scheduler
    # Only drafts depend on it, so it does no harm if it is absent or not quite the model's.
    tokenizer: Tokenizer | None
    # Beyond this many tokens, only transformers' own loop does what it does.
    longest: int | None


@dataclass(frozen=True)
class _CachedEngine:
    load_options: LoadOptions
    # Our own back ends have a copy of the weights. The torch back end reads the model's own.
    copies_weights: bool
    fingerprint: Hashable
    # The engine, or why there is none.
    outcome: DropinEngine | str


_entries: weakref.WeakKeyDictionary[Any, _CachedEngine] = weakref.WeakKeyDictionary()
_building = threading.Lock()


def engine_for(model: Any, load_options: LoadOptions) -> DropinEngine:
    with _building:
        entry = _entries.get(model)
        current = entry and fingerprint(model, entry.copies_weights)
        if not entry or (entry.load_options, entry.fingerprint) != (load_options, current):
            # The old copy of the weights goes before the new one is made.
            del entry
            _entries.pop(model, None)
            outcome, copies = _build(model, load_options)
            entry = _CachedEngine(load_options, copies, fingerprint(model, copies), outcome)
            _entries[model] = entry
    if isinstance(entry.outcome, str):
        raise UnfitError(entry.outcome)
    return entry.outcome


def _build(model: Any, load_options: LoadOptions) -> tuple[DropinEngine | str, bool]:
    """Also says whether the outcome depends on the values of the weights."""
    try:
        # An entry that held its model would keep it alive.
        placed = place_object(weakref.proxy(model), load_options)
    except HeadlongError as error:
        if load_options.backend in ("native", "triton"):
            raise
        return str(error), True
    if placed.why_plain:
        return placed.why_plain, False
    for notice in placed.notices:
        warnings.warn(notice, HeadlongWarning, stacklevel=2)
    longest = placed.positions or limits.steady_length(model.config)
    scheduler = Scheduler(placed.backend, load_options.prefix_bytes)
    tokenizer = _find_tokenizer(model)
    supply_assistants(scheduler.target, load_options, placed.placement, tokenizer)
    scheduler.target.supplies.put(RetrievalSettings(remember=load_options.remember))
    return DropinEngine(placed, scheduler, tokenizer, longest), placed.placement.backend != "torch"


def _find_tokenizer(model: Any) -> Tokenizer | None:
    """The one beside the model's files, since few calls of `generate` are given one."""
    folder = already_here(model.name_or_path)
    try:
        return load_tokenizer(folder) if folder else None
    except HeadlongError:
        return None
