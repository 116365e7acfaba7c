"""The frequencies of RoPE at published sizes, where tiny models would not show a small error."""

import numpy as np
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headlong.checkpoint.config import Config
from headlong.models.rotary import rope_table

ORIGINAL = 4096
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": ORIGINAL}
LONG = {
    "rope_type": "longrope",
    "original_max_position_embeddings": ORIGINAL,
    "partial_rotary_factor": 0.75,
    "short_factor": np.linspace(1, 3, 48).tolist(),
    "long_factor": np.linspace(1, 60, 48).tolist(),
}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


def table_of(rope):
    config = {"rope_parameters": {"rope_theta": 5e5, **rope}, "max_position_embeddings": 65536}
    return config, rope_table(Config(config, "config.json"), 128, partial=True)


@pytest.mark.parametrize(
    "rope",
    [
        YARN,
        YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2},
        YARN | {"factor": None, "partial_rotary_factor": 0.25},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        YARN | {"mscale": 0.7, "mscale_all_dim": 0},
        YARN | {"attention_factor": 1.2, "original_max_position_embeddings": 16},
        YARN | {"beta_fast": 4, "beta_slow": 4, "truncate": False},
        YARN | {"rope_theta": 10.0},
        LONG,
        LONG | {"factor": 4.0},
        LONG | {"attention_factor": 1.5},
        PROPORTIONAL,
        PROPORTIONAL | {"factor": 8.0, "partial_rotary_factor": 0.3},
    ],
)
def test_frequencies_are_those_of_transformers(rope):
    config, table = table_of(rope)
    theirs, compute = transformers.LlamaConfig(**config), ROPE_INIT_FUNCTIONS[rope["rope_type"]]
    within = table.frequencies, table.long_from
    beyond = table.frequencies if table.long_frequencies is None else table.long_frequencies
    for ours, length in within, (beyond, ORIGINAL + 1):
        frequencies, scale = compute(theirs, seq_len=length)
        np.testing.assert_allclose(ours, frequencies.numpy(), rtol=1e-6)
        assert table.scale == pytest.approx(scale)


def test_divisors_stand_for_a_scaling():
    divisors = [1.0] * 16 + [float(np.float32(1e30))] * 48
    (_, divided), (_, proportional) = map(
        table_of, [{"frequency_divisors": divisors}, PROPORTIONAL]
    )
    np.testing.assert_allclose(divided.frequencies, proportional.frequencies, atol=1e-29)
