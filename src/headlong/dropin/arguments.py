"""Makes `generate` keep the arguments that it drops for any custom loop.

`GenerationMixin._extract_generation_mode_kwargs` takes the tokenizers, the streamer, the assistant
and `synced_gpus` out of the call, and then discards them if the loop is custom. `generate` goes on
to build stop strings, heal tokens and check an assistant without them, and fails before the loop is
called. So only a patch can mend it. Calls with any other loop, or none, stay as they were.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers
from transformers.generation.utils import GenerationMixin

from headlong.core.errors import HeadlongError

_METHOD = "_extract_generation_mode_kwargs"
_PARAMETERS = ["self", "custom_generate", "kwargs", "synced_gpus", "assistant_model", "streamer"]
# The keyword under which the loop gets its `Withheld`.
_KEYWORD = "headlong_withheld"


@dataclass(frozen=True)
class Withheld:
    """What `generate` passes only to its own loops, and what it tells to none."""

    # The keywords that came from its caller.
    given: frozenset[str]
    # The streamer, the tokenizer and so on, by the names that those loops have for them.
    arguments: dict[str, Any]


def keep_arguments_for(loop: Callable[..., Any]) -> None:
    """Patches only a method that it knows. Without the patch, `take_withheld` refuses all calls."""
    original = getattr(GenerationMixin, _METHOD, None)
    if original is None or list(inspect.signature(original).parameters) != _PARAMETERS:
        return

    @functools.wraps(original)
    def extract(
        self: Any, custom_generate: Any, kwargs: dict[str, Any], *others: Any, **named: Any
    ) -> Any:
        if _unwrapped(custom_generate) is not loop:
            return original(self, custom_generate, kwargs, *others, **named)
        given = frozenset(name for name, value in kwargs.items() if value is not None)
        usual = original(self, None, kwargs, *others, **named)
        ours = original(self, custom_generate, kwargs, *others, **named)
        return usual | ours | {_KEYWORD: Withheld(given, usual)}

    setattr(GenerationMixin, _METHOD, extract)


def take_withheld(keywords: dict[str, Any]) -> Withheld:
    """Takes them out of the loop's keywords, which leaves the model's inputs."""
    withheld = keywords.pop(_KEYWORD, None)
    if not isinstance(withheld, Withheld):
        # To go on might leave the reader of a streamer waiting for ever.
        raise HeadlongError(
            "custom_generate did not get the arguments of generate. Pass it itself, or a "
            "functools.partial of it, as in model.generate(**inputs, "
            "custom_generate=headlong.custom_generate). If you did, Headlong does not work with "
            f"transformers {transformers.__version__}: leave custom_generate out."
        )
    for name in withheld.arguments:
        keywords.pop(name, None)
    return withheld


def _unwrapped(loop: Any) -> Any:
    while callable(loop) and isinstance(loop := inspect.unwrap(loop), functools.partial):
        loop = loop.func
    return loop
