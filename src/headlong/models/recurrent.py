"""Hybrids: models in which recurrent layers take the place of most attention layers."""

from abc import ABC, abstractmethod
from functools import cached_property
from itertools import count

import numpy as np

from headlong.checkpoint.config import Config
from headlong.checkpoint.weights import Weights
from headlong.core.batch import Floats
from headlong.core.errors import NotNativeError
from headlong.models import operations as op
from headlong.models import settings
from headlong.models.layers import Layers
from headlong.models.llama import Llama
from headlong.models.rotary import without_long_rope


class Hybrid(Llama, ABC):
    lists_layer_types = True
    may_have_mlp_bias = False
    # The entry of layer_types for a recurrent layer, and the key for its convolution's taps.
    recurrent_type = "linear_attention"
    taps_setting: tuple[str, int]

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        self.state_layers = count()

    @abstractmethod
    def usually_attends(self, index: int) -> bool:
        """Where the config does not list the layers' types."""

    @abstractmethod
    def add_recurrence(self, layers: Layers, index: int) -> None: ...

    def architecture(self) -> op.Architecture:
        if not any(self.attends):
            raise NotNativeError("The native engine needs a model with an attention layer.")
        architecture = super().architecture()
        without_long_rope(architecture.decoder)
        return architecture

    @cached_property
    def attends(self) -> list[bool]:
        if not self.config.has("layer_types"):
            return [*map(self.usually_attends, range(self.depth))]
        known = "full_attention", self.recurrent_type
        return [kind == known[0] for kind in settings.layer_types(self.config, self.depth, known)]

    def add_attention(self, layers: Layers, index: int) -> None:
        last = index == self.depth - 1
        if self.attends[index]:
            layers.self_attention(sum(self.attends[:index]), self.attention(index), last=last)
            return
        with layers.block():
            self.add_recurrence(layers, index)
        if last:
            layers.add(op.KeepOutputs((layers.hidden,)))

    def convolve(
        self, layers: Layers, name: str, source: op.Columns, bias: bool, then: op.Activation
    ) -> op.Buffer:
        taps = self.config.size(*self.taps_setting, high=settings.MAX_EXTENT)
        if taps == 1:
            raise settings.unsupported(self.config, "a convolution with one tap")
        by_tap = self.weights.floats(f"{name}.weight", source.width, 1, taps)[:, 0].T.copy()
        biases = self.weights.floats(f"{name}.bias", source.width) if bias else None
        out = layers.buffer("convolved", source.width)
        layers.add(op.Convolve(source, out, by_tap, next(self.state_layers), biases, then))
        return out

    def decay(self, module: str, heads: int) -> tuple[Floats, Floats]:
        """A scan's rates, and the bias of its time steps."""
        logarithms = self.weights.floats(f"{module}.A_log", heads)
        with np.errstate(over="ignore"):  # An infinite rate forgets at once.
            return -np.exp(logarithms), self.weights.floats(f"{module}.dt_bias", heads)
