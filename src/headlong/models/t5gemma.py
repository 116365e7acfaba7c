"""T5Gemma: an encoder and a decoder, each made of Gemma 2's layers."""

from dataclasses import replace
from types import MappingProxyType

from headlong.checkpoint.config import Config
from headlong.checkpoint.weights import Weights
from headlong.models import operations as op
from headlong.models.blocks import projection
from headlong.models.gemma import Gemma2
from headlong.models.layers import Attention, Layers
from headlong.models.rotary import without_long_rope
from headlong.models.settings import optional_number, unsupported

_TIED = ["model.decoder.embed_tokens.weight", "lm_head.out_proj.weight"]


def describe(config: Config, weights: Weights) -> op.Architecture:
    encoder = _T5GemmaEncoder(config.section("encoder"), weights)
    decoder = _T5GemmaDecoder(config.section("decoder"), weights)
    if (vocabulary := decoder.config.size("vocab_size")) != encoder.config.size("vocab_size"):
        raise unsupported(config, "a vocabulary for each of encoder and decoder")
    tied = _TIED if config.flag("tie_word_embeddings", True) else []
    table, head = (weights.tied(name, tied, vocabulary, decoder.width) for name in _TIED)

    # No encoder layer's keys outlive it, so all use one KV layer: the first, if that fits them.
    shape, usual = (op.KVShape(one.heads.keys, one.heads.size) for one in (encoder, decoder))
    encoder.kv_layer = 0 if shape == usual else decoder.depth
    source = weights.tensor("model.encoder.embed_tokens.weight", vocabulary, encoder.width)
    layers, norm = encoder.layers(source), encoder.final_norm()
    layers.store_cross_kv(
        [decoder.cross_inputs(index, "kv", norm) for index in range(decoder.depth)]
    )
    return op.Architecture(
        encoder=without_long_rope(layers.program()),
        decoder=without_long_rope(decoder.layers(table).program()),
        head=decoder.head(head),
        heads=decoder.heads,
        context_length=encoder.context_length(),
        other_kv_shapes={} if shape == usual else {encoder.kv_layer: shape},
    )


class _T5GemmaStack(Gemma2):
    names = MappingProxyType(
        {
            "input_layernorm": "pre_self_attn_layernorm",
            "post_attention_layernorm": "post_self_attn_layernorm",
        }
    )


class _T5GemmaEncoder(_T5GemmaStack):
    body = "model.encoder"
    kv_layer = 0

    def add_attention(self, layers: Layers, index: int) -> None:
        attention = replace(self.attention(index), window=None, radius=self.windows[index])
        layers.self_attention(self.kv_layer, attention)


class _T5GemmaDecoder(_T5GemmaStack):
    body = "model.decoder"

    def add_attention(self, layers: Layers, index: int) -> None:
        layers.self_attention(index, self.attention(index))
        inner, (_, bias) = self.parts(index)["q_proj"], self.attention_biases()
        output = {self.name(index, "cross_attn.o_proj"): self.width}
        cross = Attention(
            self.cross_inputs(index, "q", self.norm(index, "pre_cross_attn_layernorm")),
            projection(self.weights, inner, output, bias=bias),
            scale=self.attention_scale(),
            softcap=optional_number(self.config, "attn_logit_softcapping"),
            output_norm=self.norm(index, "post_cross_attn_layernorm"),
        )
        layers.cross_attention(index, cross)

    def cross_inputs(self, index: int, parts: str, norm: op.Norm) -> op.Projection:
        sizes, (bias, _) = self.parts(index), self.attention_biases()
        outputs = {self.name(index, f"cross_attn.{p}_proj"): sizes[f"{p}_proj"] for p in parts}
        return projection(self.weights, len(norm.weight), outputs, norm=norm, bias=bias)
