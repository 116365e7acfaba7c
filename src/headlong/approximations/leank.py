"""Keys without the channels that a trained mask leaves out, and the stored form of that mask."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from headlong.approximations.base import Approximation, CompressingPasses, StartPasses, distant_keys
from headlong.checkpoint.config import Config
from headlong.checkpoint.files import locate
from headlong.core import _native
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option, model_option
from headlong.core.request import Request
from headlong.kvcache.sequence import CachedSequence
from headlong.models.operations import KVShape
from headlong.speculative.target import Target

FORMAT, FORMAT_VERSION = "headlong-channel-mask", 1
SINK, RECENT = 64, 256
# By layer and key head, the channels that are kept.
Channels: TypeAlias = Sequence[Sequence[Sequence[int]]]


@dataclass(frozen=True)
class LeanK(Approximation):
    name = "leank"
    summary = (
        "Between the first and the latest tokens, keys keep only the channels of a trained mask, "
        "and a head without any keeps no values. `headlong train --kind leank` trains one."
    )
    paper = "Zhang et al. (2025), LeanK: Learnable K Cache Channel Pruning for Efficient Decoding"

    mask: str = model_option("The mask's folder.")
    sink: int = count_option(SINK, 1, 2**20, "The first tokens, which keep all channels.")
    recent: int = count_option(RECENT, 0, 2**20, "The latest tokens, which do too.")
    step: int = count_option(32, 1, 4096, "The tokens that are pruned together.")

    def prepare(self, request: Request, target: Target) -> StartPasses:
        maker = distant_keys(self.name, target.backend)
        if not self.mask:
            raise HeadlongError("leank needs the folder of a mask: leank:mask=DIR.")
        assert target.backend.variants is not None
        channels = read_mask(self.mask, target.backend.variants.decoder.kv_shapes)
        return lambda sequence: _Pruning(sequence, maker.compressed(0, 0, channels), self)


class _Pruning(CompressingPasses):
    def __init__(self, sequence: CachedSequence, store: _native.CompressedKV, leank: LeanK) -> None:
        super().__init__(sequence, store)
        self._leank = leank

    def advance(self, answered: int) -> int:
        leank = self._leank
        middle = len(self.sequence.tokens) - leank.sink - leank.recent - self.store.replaced
        if (count := middle // leank.step * leank.step) > 0:
            self.sequence.move_out(self.store, leank.sink, count)
            middle -= count
        return leank.step - 1 - middle


def mask_config(channels: Channels, model: str) -> str:
    values = {"format": FORMAT, "format_version": FORMAT_VERSION, "model": model}
    return json.dumps(values | {"channels": channels}) + "\n"


def read_mask(name: str, shapes: Sequence[KVShape]) -> Channels:
    files = locate(name, None)
    path = files.find("config.json")
    if path is None or (config := Config.read(path)).values.get("format") != FORMAT:
        raise HeadlongError(f"{files.name} is no mask. Make one with headlong train --kind leank.")
    if config.size("format_version") > FORMAT_VERSION:
        raise HeadlongError(f"A later release of Headlong wrote {files.name}. Upgrade to read it.")
    channels = config.values.get("channels")
    if not (
        isinstance(channels, list)
        and len(channels) == len(shapes)
        and all(map(_fits, channels, shapes))
    ):
        raise HeadlongError(
            f"The mask {files.name} is damaged, or is for a model of another shape."
        )
    return channels


def _fits(layer: object, shape: KVShape) -> bool:
    def is_head(kept: object) -> bool:
        return (
            isinstance(kept, list)
            and all(type(one) is int and 0 <= one < shape.size for one in kept)
            and len(set(kept)) == len(kept)
        )

    return isinstance(layer, list) and len(layer) == shape.heads and all(map(is_head, layer))
