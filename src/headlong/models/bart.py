"""BART, and the translation models that share its layout: mBART, Marian, and M2M100 with NLLB."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import numpy.typing as npt

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Tensor
from headlong.checkpoint.weights import Weights
from headlong.core.errors import HeadlongError, NotNativeError
from headlong.models import blocks, settings
from headlong.models.layers import Attention, Layers
from headlong.models.operations import Architecture, Norm, Projection

Doubles = npt.NDArray[np.float64]

_MAX_POSITIONS = 2**17
_ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "encoder_attention_heads",
    "num_hidden_layers": "encoder_layers",
}
_TIED = [
    "model.shared.weight",
    "model.decoder.embed_tokens.weight",
    "model.encoder.embed_tokens.weight",
    "lm_head.weight",
]


def _marian_angles(positions: int, width: int, config: Config) -> Doubles:
    return np.arange(positions)[:, None] / 10000 ** (np.arange(0, width, 2) / width)


def _fairseq_angles(positions: int, width: int, config: Config) -> Doubles:
    """Counted from just after the padding token's id, and rounded to float32 as in training."""
    half, first = width // 2, config.token("pad_token_id", 1) + 1
    exponents = np.arange(half, dtype=np.float32) * np.float32(-np.log(10000) / max(1, half - 1))
    rates = np.exp(exponents.astype(np.float64)).astype(np.float32)
    return (np.arange(first, first + positions, dtype=np.float32)[:, None] * rates).astype(
        np.float64
    )


@dataclass(frozen=True)
class BartVariant:
    # Pre-norm, with a final norm; or post-norm.
    normalises_first: bool
    # Without these, the positions are learned, and the embeddings are normalised.
    angles: Callable[[int, int, Config], Doubles] | None = None
    scales_embedding: bool = False
    activation: str = "gelu"

    def describe(self, config: Config, weights: Weights) -> Architecture:
        return Bart(self, config.with_aliases(_ALIASES), weights).architecture()


BART = BartVariant(normalises_first=False)
MBART = BartVariant(normalises_first=True)
MARIAN = BartVariant(normalises_first=False, angles=_marian_angles)
M2M100 = BartVariant(
    normalises_first=True, angles=_fairseq_angles, scales_embedding=True, activation="relu"
)


class Bart:
    positions_key = "max_position_embeddings"

    def __init__(self, variant: BartVariant, config: Config, weights: Weights) -> None:
        self.variant, self.config, self.weights = variant, config, weights
        if not config.flag("is_encoder_decoder", True):
            raise NotNativeError("The native engine cannot run this decoder without its encoder.")
        self.width, self.vocabulary = config.size("d_model"), config.size("vocab_size")
        self.positions = config.size(self.positions_key, 1024, _MAX_POSITIONS)
        self.heads = settings.equal_heads(config, "decoder_attention_heads", self.width)
        if self.heads != settings.equal_heads(config, "encoder_attention_heads", self.width):
            raise NotNativeError("The native engine needs the same heads in encoder and decoder.")
        if not config.flag("share_encoder_decoder_embeddings", True):
            raise HeadlongError(
                f"{config.where} gives the decoder its own vocabulary: not supported."
            )
        self.linear = partial(blocks.projection, weights, bias=True)

    def architecture(self) -> Architecture:
        depth = self.config.size("decoder_layers", high=settings.MAX_EXTENT)
        encoder, decoder = self.layers("encoder"), self.layers("decoder")
        cross = [f"model.decoder.layers.{index}.encoder_attn" for index in range(depth)]
        final = self.final_norm("encoder")
        encoder.store_cross_kv([self.fused(name, "kv", final) for name in cross])
        bias = None
        if self.weights.has("final_logits_bias"):
            bias = self.weights.floats("final_logits_bias", 1, self.vocabulary)[0]
        return Architecture(
            encoder=encoder.program(),
            decoder=decoder.program(),
            head=Projection((self.table("lm_head"),), self.final_norm("decoder"), bias),
            heads=self.heads,
            context_length=self.positions,
            positions=self.positions,
        )

    def layers(self, module: str) -> Layers:
        config, width = self.config, self.width
        layers = self.embed(module)
        inner = config.size(f"{module}_ffn_dim")
        activation = settings.activation_named(
            config.text("activation_function", self.variant.activation), config
        )
        for index in range(config.size(f"{module}_layers", high=settings.MAX_EXTENT)):
            layer = f"model.{module}.layers.{index}"
            # No encoder layer's keys outlive it, so all use KV layer 0.
            kv_layer = index if module == "decoder" else 0
            before, after = self.norms(f"{layer}.self_attn_layer_norm")
            layers.self_attention(kv_layer, self.attention(f"{layer}.self_attn", "qkv", before))
            layers.normalise(after)
            if module == "decoder":
                before, after = self.norms(f"{layer}.encoder_attn_layer_norm")
                cross = self.attention(f"{layer}.encoder_attn", "q", before)
                layers.cross_attention(kv_layer, cross)
                layers.normalise(after)
            before, after = self.norms(f"{layer}.final_layer_norm")
            layers.feed_forward(
                self.linear(width, {f"{layer}.fc1": inner}, norm=before, activation=activation),
                self.linear(inner, {f"{layer}.fc2": width}),
            )
            layers.normalise(after)
        return layers

    def embed(self, module: str) -> Layers:
        scaled = self.config.flag("scale_embedding", self.variant.scales_embedding)
        table = self.table(f"model.{module}.embed_tokens")
        layers = Layers(table, self.heads, self.width**0.5 if scaled else 1.0)
        name = f"model.{module}.embed_positions.weight"
        if self.variant.angles is None:
            layers.add_positions(
                self.weights.tensor(name, self.positions + 2, self.width), offset=2
            )
            layers.normalise(self.norm(f"model.{module}.layernorm_embedding"))
            return layers
        if self.variant is MARIAN and self.weights.has(name):
            layers.add_positions(self.weights.tensor(name, self.positions, self.width))
            return layers
        if self.width % 2:
            raise HeadlongError(
                f"{self.config.where} needs an even d_model for its sines and cosines."
            )
        angles = self.variant.angles(self.positions, self.width, self.config)
        waves = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
        layers.add_positions(Tensor("positions", "F32", waves))
        return layers

    def table(self, name: str) -> Tensor:
        """An embedding or the head."""
        untied = [] if name == "lm_head" else _TIED[:1]
        group = _TIED if self.config.flag("tie_word_embeddings", True) else untied
        return self.weights.tied(f"{name}.weight", group, self.vocabulary, self.width)

    def fused(self, name: str, parts: str, norm: Norm | None) -> Projection:
        return self.linear(
            self.width, {f"{name}.{part}_proj": self.width for part in parts}, norm=norm
        )

    def attention(self, name: str, parts: str, norm: Norm | None) -> Attention:
        inputs = self.fused(name, parts, norm)
        output = self.linear(self.width, {f"{name}.out_proj": self.width})
        return Attention(inputs, output, scale=self.heads.size**-0.5)

    def norms(self, name: str) -> tuple[Norm | None, Norm | None]:
        """The norm before a block and the one after it, of which there is only one."""
        return (self.norm(name), None) if self.variant.normalises_first else (None, self.norm(name))

    def final_norm(self, module: str) -> Norm | None:
        return self.norm(f"model.{module}.layer_norm") if self.variant.normalises_first else None

    def norm(self, name: str) -> Norm:
        return blocks.layer_norm(self.weights, name, self.width, 1e-5)
