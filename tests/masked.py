"""Tiny diffusion models, and their decoding at its plainest: transformers' Llama under a mask."""

import functools
import json
import re

import numpy as np
import tiny
import torch
import transformers
from gumbel import gumbel_noise
from safetensors.torch import save_file

MASK = tiny.VOCABULARY - 1
BLOCK = 4
# Sure enough of themselves for a threshold to matter.
_SETTINGS = {
    "head_dim": 18,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "initializer_range": 0.6,
}
_LLADA_NAMES = {
    "model.embed_tokens": "model.transformer.wte",
    "model.norm": "model.transformer.ln_f",
    "lm_head": "model.transformer.ff_out",
    "model.layers": "model.transformer.blocks",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "self_attn.o_proj": "attn_out",
    "mlp.gate_proj": "ff_proj",
    "mlp.down_proj": "ff_out",
    "self_attn.": "",
    "mlp.": "",
}
_GAP_SIZES = {
    "hidden_size": 48,
    "num_attention_heads": 4,
    "intermediate_size": 70,
    "num_hidden_layers": 3,
    "vocab_size": tiny.VOCABULARY,
    "initializer_range": 0.3,
    "pad_token_id": 1,
}
_GAP_TOKENS = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0)
# Masked language models, by name: the model_type and its settings.
GAP_KINDS = {
    "roberta": ("roberta", {}),
    "xlm-roberta": ("xlm-roberta", {}),
    "modernbert": ("modernbert", _GAP_TOKENS | {"local_attention": 6}),
    "modernbert-biased": (
        "modernbert",
        _GAP_TOKENS | dict.fromkeys(["norm_bias", "mlp_bias", "attention_bias"], True),
    ),
}


def save_gap_filler(folder, kind):
    """Returns the model and the tokenizer that it saved."""
    torch.manual_seed(0)
    model_type, settings = GAP_KINDS[kind]
    config = transformers.AutoConfig.for_model(model_type, **_GAP_SIZES, **settings)
    model = transformers.AutoModelForMaskedLM.from_config(config).eval()
    with torch.no_grad():
        for tensor in model.parameters():
            tensor.add_(0.2 * torch.randn_like(tensor))
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@functools.cache
def network(kind):
    settings = _SETTINGS | {"attn_implementation": "eager"}
    if kind == "dream":
        return tiny.build_model("qwen2", settings | {"use_sliding_window": False})
    return tiny.build_model("llama", settings)


def save_masked(folder, kind):
    model = network(kind)
    tensors, config = model.state_dict(), model.config.to_dict() | {"mask_token_id": MASK}
    code = {"auto_map": {"AutoConfig": "configuration.Config", "AutoModel": "modeling.Model"}}
    if kind == "llada":
        pattern = "|".join(map(re.escape, _LLADA_NAMES))
        tensors = {re.sub(pattern, lambda m: _LLADA_NAMES[m[0]], n): t for n, t in tensors.items()}
        config = code | {"model_type": "llada", "block_type": "llama", "activation_type": "silu"}
        config |= {
            "d_model": 54,
            "mlp_hidden_size": 75,
            "n_layers": 2,
            "n_heads": 3,
            "n_kv_heads": 1,
        }
        config |= {"embedding_size": tiny.VOCABULARY, "max_sequence_length": 256, "rope_theta": 1e4}
        config |= {"rms_norm_eps": 1e-6, "weight_tying": False, "include_bias": False}
        config |= {"mask_token_id": MASK, "eos_token_id": tiny.END}
    elif kind == "dream":
        config |= code | {"model_type": "Dream"}
    else:
        tensors = tensors | {"lm_head.bias": torch.zeros(tiny.VOCABULARY)}
        config |= {"model_type": "headlong_diffusion", "format_version": 1}
        config |= {"attention": "block", "block_size": BLOCK}
    save_file(tensors, folder / "model.safetensors")
    tiny.build_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Plainly:
    """An answer is a list with MASK wherever it is open."""

    def __init__(self, kind, prompt, length=12, block=BLOCK, seed=None):
        self.kind, self.prompt, self.length, self.block, self.seed = (
            kind,
            prompt,
            length,
            block,
            seed,
        )
        self.model, self.passes = network(kind), 0

    def run(self, tokens, sees, positions=None, **more):
        mask = torch.zeros(sees.shape).masked_fill(~sees, -1e30)[None, None]
        positions = torch.tensor([list(positions or range(len(tokens)))])
        with torch.no_grad():
            return self.model(torch.tensor([tokens]), mask, positions, **more)

    def sees(self, length):
        levels = torch.tensor([0] * len(self.prompt) + [1 + at // BLOCK for at in range(length)])
        return (levels[:, None] >= levels) | (self.kind != "block")

    def logits(self, answer):
        logits = self.run([*self.prompt, *answer], self.sees(len(answer))).logits[0]
        return logits[len(self.prompt) - (self.kind == "dream") :]

    def proposal(self, logits, at):
        """Confidence, position, token and margin, so that they sort."""
        logprobs = logits.double().log_softmax(-1).numpy()
        logprobs[MASK] = -np.inf
        noise = 0 if self.seed is None else gumbel_noise(self.seed, at, np.arange(len(logprobs)))
        token, (second, best) = int((logprobs + noise).argmax()), np.sort(logprobs)[-2:]
        return np.exp(logprobs[token]), at, token, best - second

    def span(self, answer):
        first = answer.index(MASK) // self.block * self.block
        return range(first, min(first + self.block, len(answer)))

    def ranked(self, answer, span=None, logits=None):
        logits = self.logits(answer) if logits is None else logits
        span = span or self.span(answer)
        return sorted(
            (self.proposal(logits[at], at) for at in span if answer[at] == MASK), reverse=True
        )

    def decode(self, step, answer=None):
        """`step` is given the answer, and changes it."""
        answer = answer or [MASK] * self.length
        while MASK in answer:
            step(answer)
        return answer

    def by(self, choose, logits=None):
        def step(answer):
            proposals = self.ranked(answer, logits=logits and logits(answer))
            put(answer, choose(proposals) or proposals[:1])

        return self.decode(step)


def put(answer, proposals):
    for _, at, token, _ in proposals:
        answer[at] = token
    return answer


def above(threshold, proposals):
    return [one for one in proposals if one[0] >= threshold] or proposals[:1]
