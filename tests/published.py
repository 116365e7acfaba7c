"""Drafters with random weights, in the formats in which the field publishes them."""

import json
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import numpy as np
import tiny
import torch
import transformers
from safetensors.numpy import load_file, save_file
from support import scheduler_of
from tiny import VOCABULARY

import headlong
from headlong.api import trained
from headlong.backends.draft_heads import draft_target
from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Tensor
from headlong.checkpoint.weights import Weights
from headlong.core.draft import Origin
from headlong.models.drafters import check_drafter, describe_drafter
from headlong.models.drafters.config import drafter_kind
from headlong.speculative.acceptance import AcceptanceModel
from headlong.speculative.nodes import DraftNode
from headlong.speculative.proposer_stats import ProposerStats
from headlong.speculative.retrieval.proposer import RetrievalProposer
from headlong.speculative.trained import base, block_paths, features, growing

DEPTH, LISTED = 5, 100
LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 54,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 12,
    "rms_norm_eps": 1e-5,
    "rope_theta": 300.0,
}
QWEN = LLAMA | {"model_type": "qwen3", "num_hidden_layers": 2}
_SLIDING = {
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 5,
}
_BLOCK = {"block_size": 4, "mask_token_id": 300}
_CONVOLVED = {"conv_kernel_size": 2, "conv_group_size": 6, "selector_rank": 7, "selector_top_k": 5}


def speculators(kind, layers, **settings):
    proposal = {"proposal_type": "greedy", "speculative_tokens": 3}
    return {
        "speculators_model_type": kind,
        "transformer_layer_config": layers,
        "speculators_config": {
            "algorithm": kind,
            "proposal_methods": [proposal],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": None, "architectures": []},
        },
    } | settings


def _block(kind, layers=QWEN, **settings):
    usual = {"aux_hidden_state_layer_ids": [1, 4], "draft_vocab_size": VOCABULARY}
    return speculators(kind, layers, **_BLOCK | usual | settings)


def _dspark(head, **settings):
    return _block(
        "dspark", markov_rank=7, markov_head_type=head, draft_vocab_size=LISTED, **settings
    )


CONFIGS = {
    "eagle3": speculators(
        "eagle3", LLAMA, draft_vocab_size=LISTED, eagle_aux_hidden_state_layer_ids=[3, 0, 5]
    ),
    "eagle3-usual-layers": speculators(
        "eagle3", LLAMA, draft_vocab_size=LISTED, norm_before_fc=True
    ),
    "eagle3.1": speculators(
        "eagle3",
        QWEN | {"attention_bias": True},
        draft_vocab_size=VOCABULARY,
        eagle_aux_hidden_state_layer_ids=[1, 4],
        fc_norm=True,
        norm_output=True,
        norm_before_residual=True,
    ),
    "dflash": _block("dflash"),
    "dflash-sliding": _block("dflash", QWEN | _SLIDING, draft_vocab_size=LISTED),
    "dspark": _dspark("vanilla"),
    "dspark-gated": _dspark("gated", sample_from_anchor=False),
    "dspark-rnn": _dspark("rnn", confidence_head_with_markov=False),
    "dflash2": _block("dflash2", QWEN | _SLIDING, **_CONVOLVED),
}
# The same networks as their authors save them, by the name of their twins above.
ORIGINALS = {
    "eagle3-usual-layers": LLAMA
    | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": LISTED, "norm_before_fc": True},
    "dflash": QWEN
    | {
        "architectures": ["DFlashDraftModel"],
        "num_target_layers": DEPTH,
        "block_size": 4,
        "dflash_config": {"target_layer_ids": [0, 3], "mask_token_id": 300},
    },
    "dspark": QWEN
    | _BLOCK
    | {"architectures": ["Qwen3DSparkModel"], "target_layer_ids": [0, 3], "markov_rank": 7}
    | {"draft_vocab_size": LISTED},
    "dflash2": QWEN
    | _SLIDING
    | {
        "architectures": ["DFlash2DraftModel"],
        "is_causal": False,
        "dflash_config": _BLOCK | _CONVOLVED | {"target_layer_ids": [0, 3]},
    },
}


class _RandomWeights(Weights):
    def __init__(self, optional):
        self.made, self.rng, self.optional = {}, np.random.default_rng(0), optional

    def renamed(self, rename):
        return self

    def has(self, name):
        return name in self.optional

    def tensor(self, name, *shape, dtype=None):
        name = name.removeprefix("model.")
        if name == "d2t" and name not in self.made:
            tokens = np.sort(self.rng.permutation(VOCABULARY)[: shape[0]])
            self.made |= {
                name: tokens - np.arange(*shape),
                "t2d": np.isin(range(VOCABULARY), tokens),
            }
        noise = self.rng.standard_normal(shape, np.float32) * np.float32(0.2)
        values = noise + (len(shape) == 1 and not name.endswith("bias"))
        return Tensor(name, dtype or "F32", self.made.setdefault(name, values))


def save_drafter(folder, config, target, rename=str):
    """It has whichever weights our description asks for. An oracle shows if those are the wrong."""
    config = json.loads(json.dumps(config))
    if "speculators_config" in config:
        config["speculators_config"]["verifier"]["name_or_path"] = str(target)
    decoder = scheduler_of(headlong.load(target, threads=1)).backend.variants.decoder
    known, read = draft_target(decoder, "it"), Config(config, "it")
    is_eagle = drafter_kind(read) == "eagle3"
    weights = _RandomWeights(["lm_head.weight"] * is_eagle)
    if is_eagle:
        weights.made["embed_tokens.weight"] = known.embeddings(range(VOCABULARY))
    describe_drafter(check_drafter(drafter_kind(read), read, known), weights, known)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    arrays = {rename(name): array for name, array in weights.made.items()}
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_gemma_pair(folder, clustered):
    """The folders of a Gemma 4 and its assistant, and both as models of transformers."""
    size = {"vocab_size": 336, "vocab_size_per_layer_input": 336, "enable_moe_block": False}
    target = tiny.save_checkpoint(folder / "target", "gemma4", settings=size)
    reference = tiny.build_model("gemma4", size)
    text = tiny.KINDS["gemma4"][1] | size
    text |= {"hidden_size": 30, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "use_double_wide_mlp": False}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.Gemma4AssistantConfig(
        text_config=text,
        backbone_hidden_size=54,
        use_ordered_embeddings=clustered,
        num_centroids=21,
        centroid_intermediate_top_k=3,
    )
    assistant = transformers.Gemma4AssistantForCausalLM(config).eval()
    with torch.no_grad():
        for weight in assistant.parameters():
            weight.normal_(0.6 * (weight.ndim == 1), 0.2)
        if clustered:
            assistant.masked_embedding.token_ordering.copy_(torch.randperm(336))
    assistant.save_pretrained(folder / "assistant")
    return target, folder / "assistant", (reference, assistant)


def add_mtp_head(target, head):
    """Moves the weights of a drafter into its target's checkpoint, as Qwen3.5 has them."""
    weights = load_file(target / "model.safetensors") | load_file(head / "model.safetensors")
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    config = json.loads((target / "config.json").read_text())
    config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    (target / "config.json").write_text(json.dumps(config))
    return target


def unquantized():
    full = partial(trained.build_features, precision="full")
    return mock.patch.object(trained, "build_features", full)


def retrieval_that_knows(answer):
    """It offers the next two tokens."""

    def free_nodes(self, depth):
        following = answer[len(self._answer) :][: min(2, depth)]
        return [
            DraftNode(t, n - 1, Origin.INPUT, 0.9, 0.9 ** (n + 1)) for n, t in enumerate(following)
        ]

    return mock.patch.object(RetrievalProposer, "free_nodes", free_nodes)


@contextmanager
def watched_logits(depth=3):
    """Collects, for each node that a drafter expands, the answer, the node's path and its logits.

    The trees are as large as `depth` allows, whatever the machine's timings.
    """
    seen, answer = [], []

    def watching(propose):
        def wrapped(self, context):
            answer[:] = self._answer
            self._options = base.TrainedOptions(self._options.chain, depth)
            for head in self._heads.values():
                head.grow = None
            return propose(self, context)

        return wrapped

    def noting(original, selector, scores, row, path, *more):
        seen.append((answer.copy(), list(path[len(answer) :]), scores.logits(row)))
        options = original(selector, scores, row, path, *more)
        return [(token, share) for (token, _), share in zip(options, [0.6, 0.3], strict=False)]

    with ExitStack() as stack:

        def patch(*arguments):
            stack.enter_context(mock.patch.object(*arguments))

        for module in growing, block_paths:
            patch(module, "likeliest_options", partial(noting, module.likeliest_options))
        for proposer in features.AutoregressiveProposer, features.BlockProposer:
            patch(proposer, "propose", watching(proposer.propose))
        patch(AcceptanceModel, "record", lambda *_: None)
        patch(ProposerStats, "measured", False)
        patch(base.NetworkProposer, "_tpot", lambda *_: 1e9)
        yield seen
