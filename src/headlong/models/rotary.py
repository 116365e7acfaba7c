"""The frequencies of RoPE, and the ways of stretching them over a longer context."""

import math
from collections.abc import Mapping

import numpy as np

from headlong.checkpoint.config import Config
from headlong.core import checks
from headlong.core.batch import Floats
from headlong.core.errors import HeadlongError, NotNativeError, brief
from headlong.models.operations import Buffer, Program, RopeTable


def rope_settings(config: Config) -> Config:
    # transformers 5 gathers in one section what earlier versions kept in two places.
    return config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )


def with_usual_rope(config: Config, usual: Mapping[str, object]) -> Config:
    """For a family whose default is not plain RoPE."""
    if config.has("rope_parameters"):
        return config
    return Config({**config.values, "rope_parameters": usual}, config.where)


def rope_of_layers(config: Config, sliding: bool, scaled: bool) -> Config:
    """For a model with a section for each type of layer. `scaled` layers take rope_scaling."""
    sections = config.section("rope_parameters")
    own = sections.section("sliding_attention" if sliding else "full_attention").values
    scaling = config.section("rope_scaling").values if scaled else {}
    # transformers looks for `truncate` only beside the sections.
    truncate = sections.values.get("truncate", True)
    rope = {**(own or {"rope_type": "default"}), **scaling, "truncate": truncate}
    longest = config.values.get("max_position_embeddings")
    return Config({"rope_parameters": rope, "max_position_embeddings": longest}, config.where)


def original_length(config: Config) -> int:
    """The context length before it was stretched."""
    key, longest = "original_max_position_embeddings", config.values.get("max_position_embeddings")
    return config.size(key) if config.has(key) else rope_settings(config).size(key, longest)


def rope_table(
    config: Config, head_size: int, base: float = 10000.0, *, partial: bool = False
) -> RopeTable:
    """Only a family that allows it may have `partial` RoPE, on the start of each head."""
    rope = rope_settings(config)
    kind = rope.text("rope_type", rope.text("type", "default"))
    base = rope.number("rope_theta", config.number("rope_theta", base))
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    size = head_size if kind == "proportional" else int(head_size * share)
    if share > 1 or size % 2 or not size or (size < head_size and not partial):
        raise NotNativeError("The native engine cannot rotate only that part of each head.")
    # In float32 as in training: at far positions, a frequency's last bit shows.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    periods = (base ** exponents.astype(np.float64)).astype(np.float32)
    frequencies: Floats = np.reciprocal(periods)
    if rope.has("frequency_divisors"):
        # GGUF files hold the result of a scaling, in place of its settings.
        frequencies /= _factors(rope, "frequency_divisors", size)

    out = Buffer(size)
    match kind:
        case "default":
            return RopeTable(frequencies, out)
        case "linear":
            return RopeTable(frequencies / np.float32(rope.number("factor")), out)
        case "proportional":
            frequencies[int(share * size // 2) :] = 0
            return RopeTable(frequencies / np.float32(rope.number("factor", 1.0)), out)
        case "llama3":
            return RopeTable(_llama3(frequencies, rope, original_length(config)), out)
        case "yarn":
            return _yarn(frequencies, base, config, out)
        case "longrope":
            return _long_rope(periods, config, out)
    raise NotNativeError(f"The native engine lacks the rope type {brief(kind)}.")


def without_long_rope(program: Program) -> Program:
    """Its change of frequencies is made only for causal attention."""
    tables = [one for one in program.operations if isinstance(one, RopeTable)]
    if any(table.long_frequencies is not None for table in tables):
        raise NotNativeError("The native engine lacks the rope type 'longrope' for this family.")
    return program


def _factors(rope: Config, key: str, size: int) -> Floats:
    name = f"{key!r} in {rope.where}"
    listed = checks.items(name, rope.values.get(key), "a list")
    if len(listed) != size // 2:
        raise HeadlongError(f"{name} needs {size // 2} numbers, and has {len(listed)}.")
    numbers = [checks.number(f"Each entry of {name}", one, 1e-6, 1e38) for one in listed]
    return np.array(numbers, np.float32)


def _stretch(config: Config) -> float:
    if (rope := rope_settings(config)).has("factor"):
        return rope.number("factor")
    return config.size("max_position_embeddings") / original_length(config)


def _llama3(frequencies: Floats, rope: Config, original: int) -> Floats:
    """Frequencies with few periods in the original context slow by `factor`; the fast ones stay."""
    turns = frequencies * original / (2 * np.pi)
    kept = np.interp(
        turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1]
    )
    scaled: Floats = (frequencies * (kept + (1 - kept) / rope.number("factor"))).astype(np.float32)
    return scaled


def _yarn(frequencies: Floats, base: float, config: Config, out: Buffer) -> RopeTable:
    """As Llama 3's, but blended by a frequency's number, and with sharper attention."""
    rope, factor, count = rope_settings(config), _stretch(config), len(frequencies)
    if base <= 1:
        raise checks.refuse(f"'rope_theta' in {config.where}", "above 1 for YaRN", base)

    def number_with(turns: float) -> float:
        """Of the frequency that turns so often in the original context."""
        return count * math.log(original_length(config) / (2 * math.pi * turns), base)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(1, factor))

    first, last = (
        number_with(rope.number("beta_fast", 32)),
        number_with(rope.number("beta_slow", 1)),
    )
    if rope.values.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    slowed = ((np.arange(count) - first) / (last - first or 0.001)).clip(0, 1)
    scale = sharpening(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        scale = sharpening(rope.number("mscale")) / sharpening(rope.number("mscale_all_dim"))
    blended = (frequencies * (1 - slowed + slowed / factor)).astype(np.float32)
    return RopeTable(blended, out, rope.number("attention_factor", scale))


def _long_rope(periods: Floats, config: Config, out: Buffer) -> RopeTable:
    """Each frequency has a factor for sequences within the original length, and one beyond."""
    rope, original = rope_settings(config), original_length(config)
    short, long = (
        np.reciprocal(periods * _factors(rope, key, out.width))
        for key in ("short_factor", "long_factor")
    )
    scale = math.sqrt(1 + math.log(max(1, _stretch(config)), max(2, original)))
    return RopeTable(short, out, rope.number("attention_factor", scale), long, original)
