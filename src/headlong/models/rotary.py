"""The frequencies of RoPE."""

import numpy as np

from headlong.checkpoint.config import Config
from headlong.core.batch import Floats
from headlong.core.errors import NotNativeError, brief


def rotary_frequencies(config: Config, head_size: int, base: float = 10000.0) -> Floats:
    # transformers 5 gathers in one section what earlier versions kept in two places.
    rope = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    base = rope.number("rope_theta", config.number("rope_theta", base))
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    if head_size % 2 or share != 1:
        raise NotNativeError("The native engine cannot rotate only a part of each head.")
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    frequencies: Floats = np.reciprocal((base ** exponents.astype(np.float64)).astype(np.float32))

    kind = rope.text("rope_type", rope.text("type", "default"))
    if kind == "default":
        return frequencies
    if kind == "linear":
        return frequencies / np.float32(rope.number("factor"))
    if kind == "llama3":
        key = "original_max_position_embeddings"
        longest = config.values.get("max_position_embeddings")
        original = config.size(key) if config.has(key) else rope.size(key, longest)
        return _llama3_scaled(frequencies, rope, original)
    raise NotNativeError(f"The native engine lacks the rope type {brief(kind)}.")


def rope_of_layers(config: Config, sliding: bool, scaled: bool) -> Config:
    """For a model with a section for each type of layer. `scaled` layers take rope_scaling."""
    kind = "sliding_attention" if sliding else "full_attention"
    rope = config.section("rope_parameters").section(kind).values or {"rope_type": "default"}
    scaling = config.section("rope_scaling").values if scaled else {}
    longest = config.values.get("max_position_embeddings")
    return Config(
        {"rope_parameters": {**rope, **scaling}, "max_position_embeddings": longest}, config.where
    )


def _llama3_scaled(frequencies: Floats, rope: Config, original: int) -> Floats:
    """Frequencies with few periods in the original context slow by `factor`; the fast ones stay."""
    turns = frequencies * original / (2 * np.pi)
    kept = np.interp(
        turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1]
    )
    scaled: Floats = (frequencies * (kept + (1 - kept) / rope.number("factor"))).astype(np.float32)
    return scaled
