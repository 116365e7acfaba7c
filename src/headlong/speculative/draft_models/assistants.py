"""The second models and trained drafters that a target has been given. The front end loads them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakValueDictionary

from headlong.backends.base import Backend
from headlong.checkpoint.gguf import ollama
from headlong.checkpoint.gguf.choosing import is_gguf
from headlong.core.errors import HeadlongError, brief
from headlong.core.memo import Memo
from headlong.kvcache.prefix_cache import PrefixCache
from headlong.kvcache.slots import SlotAllocator
from headlong.speculative.draft_models.retokenize import Tokenizing
from headlong.speculative.draft_models.token_map import MappedRunner
from headlong.speculative.target import Target
from headlong.speculative.trained.loaded import LoadedDrafter

_MAX_LOADED = 4
_PREFIX_CACHE_BYTES = 64 * 2**20


@dataclass(frozen=True, eq=False, kw_only=True)
class Assistant:
    """A second model, with a cache that only one target's passes use."""

    backend: Backend
    # Its decoder, with scores over the target's vocabulary.
    mapped: MappedRunner
    tokenizer: Tokenizing
    target_tokenizer: Tokenizing | None
    # The most tokens that its encoder and its decoder can read.
    longest_input: int
    longest_text: int
    start_token: int | None
    # Whether recent prompts may stay in its cache.
    reuses_prefixes: bool
    # Whether its logits depend on the other rows of a pass, while the target's do not.
    lacks_guarantee: bool = False

    @property
    def slot_bytes(self) -> int:
        return self.backend.slot_bytes

    @cached_property
    def slots(self) -> SlotAllocator:
        return SlotAllocator(self.backend.reserve)

    @cached_property
    def prefixes(self) -> PrefixCache:
        tokens = _PREFIX_CACHE_BYTES // self.backend.slot_bytes if self.reuses_prefixes else 0
        return PrefixCache(self.slots, tokens, longest=self.longest_text * self.reuses_prefixes)


def _cannot_load(name: str) -> Assistant:
    raise HeadlongError("This model cannot be given a second model. Choose another draft.")


class Assistants:
    def __init__(self, load: Callable[[str], Assistant | LoadedDrafter] = _cannot_load) -> None:
        self._load = load
        self._loaded = Memo[Assistant | LoadedDrafter](_MAX_LOADED)
        self._alive = WeakValueDictionary[int, Assistant | LoadedDrafter]()

    @property
    def slot_bytes(self) -> int:
        """What one token takes in the caches of all second models together."""
        return sum(one.slot_bytes for ref in self._alive.valuerefs() if (one := ref()))

    def find(self, name: str) -> Assistant | LoadedDrafter:
        found = self._loaded.get(name, lambda: self._load(name))
        self._alive[id(found)] = found
        return found

    def get(self, name: str) -> Assistant:
        if isinstance(found := self.find(name), LoadedDrafter):
            raise HeadlongError(
                f"{brief(name)} is a trained drafter of the kind {found.kind}, which this method "
                "cannot run. Give it as the draft by itself, or as the model of auto or trained."
            )
        if found.backend.masking:
            raise HeadlongError(
                f"{brief(name)} fills masks, which this method cannot use. To draft with a "
                "diffusion model, give it as the model of specdiff."
            )
        return found


def find_trained(name: str, target: Target) -> LoadedDrafter | None:
    found = target.supplies.of(Assistants).find(name) if names_checkpoint(name) else None
    return found if isinstance(found, LoadedDrafter) else None


def names_checkpoint(text: str) -> bool:
    """A path, a hub name with its owner, or Ollama's. A bare word is likely a misspelt method."""
    name = text.partition(":")[0]
    is_folder = any(map(os.path.isdir, map(os.path.expanduser, (text, name))))
    return is_folder or "/" in name or is_gguf(name) or text.startswith(ollama.PREFIX)
