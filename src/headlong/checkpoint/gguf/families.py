"""GGUF's architectures, each with transformers' names for its tensors."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from headlong.checkpoint.config import Config
from headlong.checkpoint.gguf import configs, layouts
from headlong.checkpoint.gguf.hyperparameters import Hyperparameters, stem_of

_Names = dict[str, str]
_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,3})\.")


class GgufFamily(NamedTuple):
    config: Callable[[Hyperparameters], dict[str, Any]]
    # By a tensor's name without its layer, which takes the place of {}.
    names: Mapping[str, str]
    restorations: Sequence[Callable[[layouts.Tensors, Config], None]] = ()

    def name_of(self, tensor: str, layers: int) -> str | None:
        name, layer = self.names.get(stem_of(tensor)), _LAYER.search(tensor)
        if name is None or bool(layer) != ("{}" in name) or (layer and int(layer[1]) >= layers):
            return None
        return name.format(layer and layer[1])


def _modules(modules: _Names, under: str = "model.layers.{}.", *, bias: bool = False) -> _Names:
    kinds = ["weight", "bias"] if bias else ["weight"]
    return {
        f"{ours}.{k}": f"{under}{theirs}.{k}" for ours, theirs in modules.items() for k in kinds
    }


def _parameters(names: _Names) -> _Names:
    return {ours: f"model.layers.{{}}.{theirs}" for ours, theirs in names.items()}


def _mlp(module: str, suffix: str = "", *, bias: bool = False) -> _Names:
    parts = {f"ffn_{part}{suffix}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}
    return _modules(parts, bias=bias)


def _experts(module: str, router: str, *, bias: bool = False) -> _Names:
    kinds = {"weight": "stacked"} | ({"bias": "stacked_bias"} if bias else {})
    stacked = {
        f"ffn_{part}_exps.{ours}": f"{module}.{part}_proj.{theirs}"
        for part in ("gate", "up", "down")
        for ours, theirs in kinds.items()
    }
    return _parameters(stacked) | _modules({"ffn_gate_inp": router}, bias=bias)


_ENDS = _modules(
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}, ""
)
_QKV = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
_OUTPUT = {"attn_output": "self_attn.o_proj"}
_ATTENTION = _modules(_QKV | _OUTPUT, bias=True)
_HEAD_NORMS = _modules({"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"})
_NORMS = _modules({"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"})
_OTHER_NORMS = _modules(
    {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
)
_OUTPUT_NORMS = _modules(
    {
        "post_attention_norm": "post_attention_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
)

_LLAMA = _ENDS | _NORMS | _ATTENTION | _mlp("mlp", bias=True)
_MISTRAL = _ENDS | _NORMS | _modules(_QKV | _OUTPUT) | _mlp("mlp")
_QWEN3 = _ENDS | _NORMS | _ATTENTION | _HEAD_NORMS
_QWEN3_5 = (
    _ENDS
    | _OTHER_NORMS
    | _ATTENTION
    | _HEAD_NORMS
    | _modules(
        {
            "attn_qkv": "in_proj_qkv",
            "attn_gate": "in_proj_z",
            "ssm_alpha": "in_proj_a",
            "ssm_beta": "in_proj_b",
            "ssm_conv1d": "conv1d",
            "ssm_norm": "norm",
            "ssm_out": "out_proj",
        },
        "model.layers.{}.linear_attn.",
    )
    | _parameters({"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"})
)
_QWEN3_5_MOE = (
    _QWEN3_5
    | _experts("mlp.experts", "mlp.gate")
    | _mlp("mlp.shared_expert", "_shexp")
    | _modules({"ffn_gate_inp_shexp": "mlp.shared_expert_gate"})
)
_GEMMA2 = (
    _MISTRAL | _ATTENTION | _OUTPUT_NORMS | _modules({"ffn_norm": "pre_feedforward_layernorm"})
)
_GEMMA3 = _GEMMA2 | _HEAD_NORMS
_GEMMA4 = (
    _GEMMA3
    | _experts("experts", "router.proj")
    | _modules(
        {
            "per_layer_token_embd": "embed_tokens_per_layer",
            "per_layer_model_proj": "per_layer_model_projection",
            "per_layer_proj_norm": "per_layer_projection_norm",
        },
        "model.",
    )
    | _modules(
        {
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
        }
    )
    | _parameters(
        {
            "layer_output_scale.weight": "layer_scalar",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_down_exps.scale": "router.per_expert_scale",
        }
    )
)
_GRANITE = (
    _LLAMA
    | _experts("block_sparse_moe.experts", "block_sparse_moe.router.layer")
    | _mlp("mlp", "_shexp")
    | _modules({"ssm_in": "mamba.in_proj", "ssm_norm": "mamba.norm", "ssm_out": "mamba.out_proj"})
    | _modules({"ssm_conv1d": "mamba.conv1d"}, bias=True)
    | _parameters({"ssm_a": "mamba.A_log", "ssm_d": "mamba.D", "ssm_dt.bias": "mamba.dt_bias"})
)
_PHI3 = (
    _ENDS
    | _NORMS
    | _modules(_OUTPUT | {"attn_qkv": "self_attn.qkv_proj"})
    | _modules({"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"})
)
_GPT_OSS = (
    _ENDS
    | _OTHER_NORMS
    | _ATTENTION
    | _experts("mlp.experts", "mlp.router", bias=True)
    | _parameters({"attn_sinks.weight": "self_attn.sinks"})
)
_LFM2 = (
    _ENDS
    | _modules({"token_embd_norm": "model.embedding_norm"}, "")
    | _modules(
        _QKV
        | {
            "attn_output": "self_attn.out_proj",
            "attn_q_norm": "self_attn.q_layernorm",
            "attn_k_norm": "self_attn.k_layernorm",
            "attn_norm": "operator_norm",
            "ffn_norm": "ffn_norm",
            "ffn_gate": "feed_forward.w1",
            "ffn_down": "feed_forward.w2",
            "ffn_up": "feed_forward.w3",
            "shortconv.conv": "conv.conv",
            "shortconv.in_proj": "conv.in_proj",
            "shortconv.out_proj": "conv.out_proj",
        }
    )
)
_GPT2 = (
    _modules({"token_embd": "transformer.wte", "position_embd": "transformer.wpe"}, "")
    | _modules({"output": "lm_head"}, "")
    | _modules({"output_norm": "ln_f"}, "transformer.", bias=True)
    | _modules(
        {
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
        "transformer.h.{}.",
        bias=True,
    )
)


def _t5_stack(ours: str, theirs: str) -> _Names:
    attentions = {"attn": "0.SelfAttention"}
    if theirs == "decoder":
        attentions["cross_attn"] = "1.EncDecAttention"
    modules = {"ffn_norm": f"{len(attentions)}.layer_norm"}
    for part, name in {"gate": "wi_0", "up": "wi_1", "only": "wi", "down": "wo"}.items():
        modules[f"ffn_{part}"] = f"{len(attentions)}.DenseReluDense.{name}"
    for kind, module in attentions.items():
        modules |= {f"{kind}_{part}": f"{module}.{part}" for part in "qkvo"}
        modules[f"{kind}_norm"] = f"{module[0]}.layer_norm"
        modules[f"{kind}_rel_b"] = f"{module}.relative_attention_bias"
    names = _modules(modules, f"{theirs}.block.{{}}.layer.")
    names |= _modules({"output_norm": "final_layer_norm"}, f"{theirs}.")
    return {f"{ours}.{name}": value for name, value in names.items()}


def _name_ungated(tensors: layouts.Tensors, config: Config) -> None:
    """T5 names the input of its MLP by whether there is a gate."""
    if config.text("feed_forward_proj") == "relu":
        for name in list(tensors):
            tensors[name.replace("ffn_up", "ffn_only")] = tensors.pop(name)


_T5 = (
    _modules({"token_embd": "shared", "output": "lm_head"}, "")
    | _t5_stack("enc", "encoder")
    | _t5_stack("dec", "decoder")
)

_APART = layouts.separate_fused, layouts.separate_attention
_HALVED = *_APART, layouts.halve_rotary_pairs
_OFFSET = *_APART, layouts.subtract_one_from_norms
_DELTA_NET = *_OFFSET, layouts.restore_recurrent
_ANY_GRANITE = GgufFamily(configs.granite, _GRANITE, (*_HALVED, layouts.restore_recurrent))

# By general.architecture.
FAMILIES = {
    "gemma2": GgufFamily(configs.gemma2, _GEMMA2, _OFFSET),
    "gemma3": GgufFamily(configs.gemma3, _GEMMA3, _OFFSET),
    "gemma4": GgufFamily(configs.gemma4, _GEMMA4, _APART),
    "gpt-oss": GgufFamily(configs.gpt_oss, _GPT_OSS, _APART),
    "gpt2": GgufFamily(configs.gpt2, _GPT2),
    "granite": _ANY_GRANITE,
    "granitehybrid": _ANY_GRANITE,
    "granitemoe": _ANY_GRANITE,
    "lfm2": GgufFamily(configs.lfm2, _LFM2, (*_APART, layouts.restore_recurrent)),
    "llama": GgufFamily(configs.llama, _LLAMA | _experts("mlp.experts", "mlp.gate"), _HALVED),
    "mistral3": GgufFamily(configs.mistral3, _MISTRAL, _HALVED),
    "olmo2": GgufFamily(
        configs.olmo2, _ENDS | _OUTPUT_NORMS | _ATTENTION | _HEAD_NORMS | _mlp("mlp"), _APART
    ),
    "phi3": GgufFamily(configs.phi3, _PHI3),
    "qwen2": GgufFamily(configs.qwen2, _MISTRAL | _modules(_QKV, bias=True), _APART),
    "qwen3": GgufFamily(configs.qwen3, _QWEN3 | _mlp("mlp"), _APART),
    "qwen35": GgufFamily(configs.qwen3_5, _QWEN3_5 | _mlp("mlp"), _DELTA_NET),
    "qwen35moe": GgufFamily(configs.qwen3_5_moe, _QWEN3_5_MOE, _DELTA_NET),
    "qwen3moe": GgufFamily(configs.qwen3_moe, _QWEN3 | _experts("mlp.experts", "mlp.gate"), _APART),
    "smollm3": GgufFamily(configs.smollm3, _LLAMA, _HALVED),
    "t5": GgufFamily(configs.t5, _T5, [_name_ungated]),
}
