"""The engine behind each model that the drop-in has seen. It lives no longer than the model."""

import threading
import warnings
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from headlong.api.assistants import supply_assistants
from headlong.api.load_options import Wishes
from headlong.api.placement import Placed, place_object
from headlong.backends.torch import limits
from headlong.backends.torch.objects import fingerprint
from headlong.checkpoint.files import already_here
from headlong.core.errors import HeadlongError, HeadlongWarning
from headlong.dropin.call import UnfitError
from headlong.engine.scheduler import Scheduler
from headlong.speculative.retrieval.stores import Keeping
from headlong.tokenizer.base import Tokenizer
from headlong.tokenizer.loading import load_tokenizer


@dataclass(frozen=True)
class Engine:
    placed: Placed
    scheduler: Scheduler
    # Only drafts depend on it, so it does no harm if it is absent or not quite the model's.
    tokenizer: Tokenizer | None
    # Beyond this many tokens, only transformers' own loop does what it does.
    longest: int | None


@dataclass(frozen=True)
class _Entry:
    wishes: Wishes
    # The native engine has a copy of the weights. The torch back end reads the model's own.
    copies_weights: bool
    marks: Hashable
    # The engine, or why there is none.
    outcome: Engine | str


_entries: weakref.WeakKeyDictionary[Any, _Entry] = weakref.WeakKeyDictionary()
_building = threading.Lock()


def engine_for(model: Any, wishes: Wishes) -> Engine:
    with _building:
        entry = _entries.get(model)
        if not entry or (entry.wishes, entry.marks) != (
            wishes,
            fingerprint(model, entry.copies_weights),
        ):
            # The old copy of the weights goes before the new one is made.
            entry = _entries.pop(model, None)
            del entry
            entry = _entries[model] = _build(model, wishes)
    if isinstance(entry.outcome, str):
        raise UnfitError(entry.outcome)
    return entry.outcome


def _build(model: Any, wishes: Wishes) -> _Entry:
    try:
        # An entry that held its model would keep it alive.
        placed = place_object(weakref.proxy(model), wishes)
    except HeadlongError as error:
        if wishes.backend == "native":
            raise
        return _Entry(wishes, True, fingerprint(model, True), str(error))
    if placed.why_plain:
        return _Entry(wishes, False, fingerprint(model, False), placed.why_plain)
    if placed.why_torch:
        warnings.warn(placed.why_torch, HeadlongWarning, stacklevel=2)
    longest = placed.positions or limits.steady_length(model.config)
    engine = Engine(
        placed, Scheduler(placed.backend, wishes.reuse_prefixes), _find_tokenizer(model), longest
    )
    supply_assistants(engine.scheduler.target, wishes, placed.placement, engine.tokenizer)
    engine.scheduler.target.supplies.put(Keeping(remember=wishes.remember))
    copies = placed.placement.backend == "native"
    return _Entry(wishes, copies, fingerprint(model, copies), engine)


def _find_tokenizer(model: Any) -> Tokenizer | None:
    """The one beside the model's files, since few calls of `generate` are given one."""
    folder = already_here(model.name_or_path)
    try:
        return load_tokenizer(folder) if folder else None
    except HeadlongError:
        return None
