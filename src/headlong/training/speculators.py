"""A new drafter in the format of `speculators`: its config, its first weights, and its files."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Tensor
from headlong.checkpoint.weights import Weights
from headlong.core.batch import Floats
from headlong.models import design_files
from headlong.models.drafters import describe_drafter
from headlong.models.drafters.config import DrafterConfig
from headlong.models.drafters.design import TOKENS, FeatureDesign
from headlong.training.builder import NetworkBuilder
from headlong.training.kind import Ids
from headlong.training.student import Student

# A trained drafter sees no further back, so that a longer prompt than any in training is no harder.
WINDOW = 256
_HEAD_SIZE, _MAX_KEY_HEADS = 64, 16
# By a pattern for its name, the size of a matrix's outputs if its inputs have size 1.
_SIZES = {r"[qk]_proj": 0.7, r"markov_w2|confidence|router": 0.3}
_BRANCH = re.compile(r"o_proj|down_proj")


def layer_config(builder: NetworkBuilder, family: str, depth: int) -> dict[str, object]:
    width = builder.width
    heads = max(n for n in range(1, max(1, width // _HEAD_SIZE) + 1) if width % n == 0)
    return {
        "model_type": family,
        "vocab_size": builder.target.vocabulary,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": max(n for n in range(1, _MAX_KEY_HEADS + 1) if heads % n == 0),
        "head_dim": _HEAD_SIZE,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": builder.architecture.context_length,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
        "layer_types": ["sliding_attention"] * depth,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "tie_word_embeddings": False,
    }


class _NewWeights(Weights):
    """Makes whatever a description asks for."""

    def __init__(
        self, builder: NetworkBuilder, shortlist: Ids, aux_layers: tuple[int, ...], residual: float
    ) -> None:
        super().__init__("", {})
        self._builder, self._aux_layers, self._residual = builder, aux_layers, residual
        head, chosen = builder.head(shortlist), np.zeros(builder.target.vocabulary, bool)
        chosen[shortlist] = True
        self.made = {"lm_head.weight": head.weights[0]}
        if head.norm:
            self.made["norm.weight"] = Tensor("", "F32", head.norm.weight)
        if not chosen.all():
            offsets = shortlist - np.arange(len(shortlist), dtype=np.int64)
            self.made |= {"d2t": Tensor("", "I64", offsets), "t2d": Tensor("", "BOOL", chosen)}
        # For a matrix that reads the target's states, whose dimensions differ a thousandfold.
        self.input_scales: dict[str, Floats] = {}

    def renamed(self, rename: Callable[[str], str]) -> Weights:
        return self

    def has(self, name: str) -> bool:
        return name in self.made

    def floats(self, name: str, *shape: int) -> Floats:
        return self.tensor(name, *shape).stored

    def tensor(self, name: str, *shape: int, dtype: str | None = None) -> Tensor:
        name = name.removeprefix("model.")
        if name not in self.made:
            self.made[name] = Tensor(name, "F32", self._first_values(name, shape))
        return self.made[name]

    def _first_values(self, name: str, shape: tuple[int, ...]) -> Floats:
        if len(shape) == 1:
            return np.full(shape, not name.endswith("bias"), np.float32)
        # With keys like its queries, a row starts out attending to itself, and so to its token.
        queries = self.made.get(name.replace("self_attn.k_proj", "self_attn.q_proj"))
        if queries and queries.shape == shape:
            return np.array(queries.stored)
        size = next((size for pattern, size in _SIZES.items() if re.search(pattern, name)), 1.0)
        size *= self._residual if _BRANCH.search(name) else 1
        size *= shape[1] ** 0.5 if "markov_w1" in name else 1
        values: Floats = self._builder.random(shape[0], shape[1], size).stored
        if found := re.match(r"fc\.|fusion\.(\d)", name):
            layers = [self._aux_layers[int(found[1])]] if found[1] else self._aux_layers
            sizes = np.concatenate([self._builder.aux_sizes[layer] for layer in layers])
            self.input_scales[name] = 1 / sizes
            values /= sizes
        return values


class SpeculatorStudent(Student):
    design: FeatureDesign

    def __init__(
        self,
        builder: NetworkBuilder,
        settings: Mapping[str, Any],
        shortlist: Ids,
        residual: float,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`residual` is the size of what a block first adds to the hidden state."""
        kind, target = settings["kind"], builder.target
        self._settings = {**settings, "draft_vocab_size": len(shortlist)}
        config = DrafterConfig.of(kind, Config(self._settings, "The drafter's config"))
        weights = _NewWeights(builder, shortlist, config.aux_layers(target), residual)
        design = describe_drafter(config, weights, target)
        arrays = {name: tensor.stored for name, tensor in weights.made.items()}
        shapes = dict(enumerate(design.kv_shapes, len(target.kv_shapes)))
        super().__init__(design, builder.heads, device, dtype, arrays, weights.input_scales, shapes)
        self._architectures, self._table = builder.architectures, target.shared(TOKENS)

    def files(
        self, target: design_files.TargetName, record: Mapping[str, object]
    ) -> tuple[bytes, str, str]:
        kind, settings = self.design.kind, dict(self._settings)
        tensors = {name: torch.tensor(array) for name, array in self.arrays().items()}
        # A variant is a network that `speculators` lacks, and must not pass for one that it has.
        if "variant" not in settings:
            if kind == "eagle3":  # It does not reliably take these from the target.
                tensors["embed_tokens.weight"] = self.tensor(self._table.stored).cpu().bfloat16()
            proposal = {"proposal_type": "greedy", "speculative_tokens": self.design.span}
            settings["speculators_model_type"] = kind
            settings["speculators_config"] = {
                "algorithm": kind,
                "proposal_methods": [proposal],
                "default_proposal_method": "greedy",
                "verifier": {"name_or_path": target.name, "architectures": self._architectures},
            }
        own = design_files.config_values(kind, target, record, design_files.FEATURES_VERSION)
        weights = save(tensors, {"format": "pt"})
        return weights, json.dumps(own | settings, indent=2) + "\n", design_files.FEATURES
