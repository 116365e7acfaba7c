"""A model's context length, as its config tells."""

from collections.abc import Mapping
from typing import Any

# The names under which configs give their number of positions.
_POSITION_KEYS = ("max_position_embeddings", "max_decoder_position_embeddings", "max_seq_len")
_USUAL_LENGTH = 2048
_USUAL_SOURCE_LENGTH = 1024


def context_length(config: Any) -> int:
    text = config.get_text_config(decoder=True)
    stated = _first(config, "max_encoder_position_embeddings", "n_positions")
    usual = _USUAL_SOURCE_LENGTH if config.is_encoder_decoder else _USUAL_LENGTH
    length = stated or _first(text, *_POSITION_KEYS) or usual
    return min(length, steady_length(config) or length)


def table_length(config: Any) -> int | None:
    """The positions of the decoder's table of embeddings, if it may have one."""
    text = config.get_text_config(decoder=True)
    return None if _ropes(text) else _first(text, *_POSITION_KEYS)


def steady_length(config: Any) -> int | None:
    """Beyond this length, RoPE frequencies depend on the last position of a call.

    A draft, or a longer sequence in the same pass, would then change what a row computes.
    """
    text = config.get_text_config(decoder=True)
    lengths = []
    for rope in _ropes(text):
        kind = rope.get("rope_type", "default")
        if "dynamic" in kind:
            lengths.append(text.max_position_embeddings)
        elif kind == "longrope":
            lengths.append(rope["original_max_position_embeddings"])
    return min(lengths, default=None)


def _ropes(config: Any) -> list[Mapping[str, Any]]:
    """The RoPE settings: one for the model, or one for each type of layer."""
    ropes = getattr(config, "rope_parameters", None) or {}
    nested = [rope for rope in ropes.values() if isinstance(rope, Mapping)]
    return nested or ([ropes] if ropes else [])


def _first(config: Any, *keys: str) -> int | None:
    values = (getattr(config, key, None) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), None)
