"""The torch back end: any causal or seq2seq model of transformers, on any of PyTorch's devices."""

from typing import NamedTuple

from headlong.backends.base import Backend
from headlong.backends.torch.devices import free_memory
from headlong.backends.torch.encoder import Encoder
from headlong.backends.torch.network import TorchModel
from headlong.backends.torch.probe import choose_decoder
from headlong.core.draft import DraftShape

__all__ = ["Built", "TorchModel", "build_backend"]


class Built(NamedTuple):
    backend: Backend
    # Why the model takes no drafts, if it takes none.
    why_plain: str | None


def build_backend(network: TorchModel, context_length: int, reuse_prefixes: bool) -> Built:
    encoder = Encoder(network) if network.has_encoder else None
    decoder, drafts, why_plain = choose_decoder(network, encoder, context_length)
    weights = network.decoder_weights()
    products = sum(weight.numel() for weight in weights)
    backend = Backend(
        decoder=decoder,
        encoder=encoder,
        vocabulary_size=network.vocabulary_size,
        slot_bytes=decoder.slot_bytes,
        # A third, since the cache exists twice over while it grows.
        # The prefix cache adds half as much, and the cache's tensors grow by doubling.
        slot_budget=free_memory(network.device, network.model) // 4 // decoder.slot_bytes,
        pass_bytes=sum(weight.nbytes for weight in weights),
        row_products=products,
        head_share=min(network.vocabulary_size * network.width / products, 0.9),
        drafts=drafts,
        shares_slots=reuse_prefixes and drafts is DraftShape.TREE,
        free_rows=network.free_rows,
    )
    return Built(backend, why_plain)
