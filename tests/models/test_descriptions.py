"""Families at their usual widths, described from shapes alone."""

import copy
import dataclasses

import numpy as np
import pytest
import transformers

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Deferred, Tensor
from headlong.checkpoint.weights import Weights
from headlong.core.errors import HeadlongError, NotNativeError
from headlong.models import find_architecture
from headlong.models import operations as op

SIZES = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
]
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
LONG = {"short_factor": [1.0] * 64, "long_factor": [2.0] * 64, "type": "longrope"}
HYBRID = {"layer_types": ["mamba", "attention"] * 6}
EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}


class Shapes(Weights):
    """Has each weight in the shape that is asked for. To read a matrix is an error."""

    def __init__(self):
        super().__init__("shapes", {})

    def renamed(self, rename):
        return self

    def tensor(self, name, *shape):
        return Tensor(name, "BF16", Deferred(shape, lambda: pytest.fail(f"{name} was read.")))

    def floats(self, name, *shape):
        return np.ones(shape, np.float32)


def describe(values):
    config = Config(values, "config.json")
    return find_architecture(config)(config, Shapes())


def outline(value, buffers):
    """Of plain values, which compare."""
    if isinstance(value, op.Buffer):
        return buffers.setdefault(value, len(buffers)), value.width
    if isinstance(value, Tensor):
        return value.name, value.shape
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if dataclasses.is_dataclass(value):
        return {name: outline(field, buffers) for name, field in vars(value).items()}
    return [outline(one, buffers) for one in value] if isinstance(value, list | tuple) else value


def sparse_and_filled(model_type, settings):
    """A config with little but the sizes, and what transformers makes of it."""
    settings = {"num_hidden_layers": 12} | settings
    filled = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings)).to_dict()
    sizes = {key: filled[key] for key in SIZES if key in filled}
    return {"model_type": model_type, **sizes, **settings}, filled


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *((name, {}) for name in ("smollm3", "granite", "granitemoe", "phi3", "olmo2", "olmo3")),
        *((name, {}) for name in ("ministral3", "mixtral", "qwen3_moe", "gpt_oss", "lfm2")),
        *((name, {}) for name in ("gemma2", "gemma3_text", "gemma4_text", "t5gemma")),
        *((name, {}) for name in ("qwen3_5_text", "qwen3_5_moe_text")),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 99}),
        ("granitemoehybrid", HYBRID),
        ("granitemoehybrid", {"layers_block_type": HYBRID["layer_types"]}),
        ("phi3", {"rope_scaling": LONG | {"type": "su"}, "head_dim": 128, "hidden_size": 4096}),
        ("olmo3", {"rope_theta": 1e4, "rope_scaling": YARN}),
        ("qwen3_moe", {"num_local_experts": 16, "use_sliding_window": True}),
        ("gpt_oss", {"num_experts": 16, "rope_theta": 1e4}),
        ("lfm2", {"block_ff_dim": 999, "full_attn_idxs": [2, 5], "rms_norm_eps": 0.5}),
        ("gemma3", {"text_config": {"hidden_size": 2560, "rope_scaling": YARN}}),
        ("gemma4", {"text_config": {"num_kv_shared_layers": 20, "num_hidden_layers": 35}}),
        ("gemma4_text", {"num_global_key_value_heads": 2, "global_head_dim": 384, **EXPERTS}),
        ("gemma4_text", {"num_global_key_value_heads": 2, "attention_k_eq_v": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_defaults_and_older_spellings_are_those_of_transformers(model_type, settings):
    sparse, filled = sparse_and_filled(model_type, settings)
    assert outline(describe(sparse), {}) == outline(describe(filled), {})


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit=5"),
        ("gpt_oss", {"quantization_config": {"quant_method": "fp8"}}, "quantized with 'fp8'"),
        ("llama", {"quantization_config": {"quant_method": "mxfp4"}}, "quantized with 'mxfp4'"),
        ("llama", {"partial_rotary_factor": 0.5}, "only that part"),
        ("granitemoehybrid", {}, "an attention layer"),
        ("granitemoehybrid", HYBRID | {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("lfm2", {"rope_scaling": LONG, "head_dim": 128}, "'longrope' for this family"),
        ("t5gemma", {"encoder": {"rope_scaling": LONG, "head_dim": 128}}, "'longrope' for this"),
        ("t5gemma", {"encoder": {"vocab_size": 99}}, "a vocabulary for each"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"text_config": {"use_bidirectional_attention": "all"}}, "use_bidirectional"),
        ("gemma4_text", {"per_layer_config": {"5": {"sliding_window": 9}}}, "per_layer_config"),
        ("gemma4_text", {"vocab_size_per_layer_input": 99}, "vocab_size_per_layer_input"),
        ("gemma3", {"text_config": {"is_causal": False}}, "is_causal"),
        ("mistral3", {"text_config": {"model_type": "llama"}}, "mistral3 around 'llama'"),
    ],
    ids=str,
)
def test_what_is_left_to_the_torch_back_end(model_type, settings, message):
    with pytest.raises(NotNativeError, match=message):
        describe(sparse_and_filled(model_type, {})[0] | settings)


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 9}, "'num_experts_per_tok' .* at most 8"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers for each layer"),
        ("phi3", {"rope_scaling": LONG}, "'short_factor' .* needs 48 numbers, and has 64"),
        ("llama", {"rope_scaling": YARN, "rope_theta": 1}, "above 1 for YaRN"),
        ("lfm2", {"layer_types": ["mamba"] * 12}, "known entry of layer_types"),
        ("qwen3_5_text", {"linear_num_key_heads": 5}, "does not divide 32"),
        ("gemma4_text", {"num_kv_shared_layers": 9}, "without keys to share"),
    ],
    ids=str,
)
def test_configs_that_make_no_sense(model_type, settings, message):
    with pytest.raises(HeadlongError, match=message):
        describe(sparse_and_filled(model_type, {})[0] | settings)


def test_a_prompt_stops_at_the_last_layer_that_stores_keys():
    decoder = describe({"model_type": "gemma4_text", "num_kv_shared_layers": 20}).decoder
    kinds = [type(one) for one in decoder.operations]
    kept = kinds.index(op.KeepOutputs)
    assert (kinds[:kept].count(op.StoreKV), kinds[kept:].count(op.StoreKV)) == (10, 0)
    assert kinds[kept:].count(op.Attend) == 21


def test_no_block_that_a_draft_may_skip_stores_keys_for_another():
    decoder = describe({"model_type": "gemma4_text", "num_kv_shared_layers": 20}).decoder
    inside = [decoder.operations[at] for block in decoder.blocks for at in block.operations]
    skippable = {one.kv_layer for one in inside if isinstance(one, op.StoreKV)}
    read = [one.kv_layer for one in inside if isinstance(one, op.Attend)]
    assert skippable == {layer for layer in read if read.count(layer) == 1} == {*range(10)} - {5, 9}
