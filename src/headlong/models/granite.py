"""Granite: Llama with four multipliers. GraniteMoE has experts in place of each MLP."""

from types import MappingProxyType

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Tensor
from headlong.checkpoint.weights import Weights
from headlong.models.blocks import renamed, scaled
from headlong.models.experts import ExpertSizes, mixture
from headlong.models.layers import Layers
from headlong.models.llama import Llama
from headlong.models.operations import Norm

# From the names in files to those in a model object.
_EXPERT_NAMES = {
    r"(block_sparse_moe)\.input_linear\.weight": r"\1.experts.gate_up_proj",
    r"(block_sparse_moe)\.output_linear\.weight": r"\1.experts.down_proj",
    r"(block_sparse_moe)\.router\.layer": r"\1.router",
}


class Granite(Llama):
    def embed(self, table: Tensor) -> Layers:
        scales = (self.config.number(f"{of}_multiplier", 1.0) for of in ("embedding", "residual"))
        return Layers(table, self.heads, *scales)

    def attention_scale(self) -> float:
        return self.config.number("attention_multiplier", 1.0)

    def final_norm(self) -> Norm:
        return scaled(super().final_norm(), 1 / self.config.number("logits_scaling", 1.0))


class GraniteMoe(Granite):
    defaults = MappingProxyType(
        {"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2}
    )

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, renamed(weights, _EXPERT_NAMES))

    def add_feed_forward(self, layers: Layers, index: int) -> None:
        sizes = ExpertSizes.read(self.config, "num_local_experts", "intermediate_size")
        module, (norm, _) = self.name(index, "block_sparse_moe"), self.feed_forward_norms(index)
        layers.experts(mixture(self, sizes, f"{module}.router", f"{module}.experts", norm))
