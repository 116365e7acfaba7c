"""Whisper: mBART's layers, behind two convolutions over a log-mel spectrogram."""

import hashlib
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Stored, Tensor, widen
from headlong.checkpoint.weights import Weights
from headlong.core.batch import Floats
from headlong.models import bart, settings
from headlong.models import operations as op
from headlong.models.layers import Layers

FRAMES_PER_POSITION = 2
_TAPS = 3
# The frames that reach one position through both convolutions.
_SPAN = 2 * _TAPS - 1
# GELU makes this exactly zero, and float16 holds it.
_SWITCHED_OFF = -(2.0**15)


def describe(config: Config, weights: Weights) -> op.Architecture:
    return _Whisper(bart.MBART, config, weights).architecture()


def encoder_input(features: Floats) -> Floats:
    """From [frames, mel bins] to a row for each position: its frames, and whether it is the first.

    Both convolutions are then linear layers, and every row is on its own.
    """
    padded = np.pad(features, ((_SPAN // 2, _SPAN // 2), (0, 0)))
    width = _SPAN * features.shape[1]
    spans = sliding_window_view(padded.ravel(), width)[:: FRAMES_PER_POSITION * features.shape[1]]
    rows = np.zeros((len(spans), width + 1), np.float32)
    rows[:, :width], rows[0, width] = spans, 1
    return rows


def after_encoder(architecture: op.Architecture) -> op.Architecture:
    """The same model, for where it is given the last hidden states of another's encoder."""
    encoder = architecture.encoder
    assert encoder is not None
    rest = encoder.operations[encoder.blocks[-1].operations.stop :]
    return replace(
        architecture, encoder=op.Program([op.Load(encoder.hidden), *rest], encoder.hidden)
    )


class _Whisper(bart.Bart):
    positions_key = "max_target_positions"

    def architecture(self) -> op.Architecture:
        self.mel_bins = self.config.size("num_mel_bins", high=settings.MAX_EXTENT)
        self.sources = self.config.size("max_source_positions", high=settings.MAX_EXTENT)
        described = super().architecture()
        assert described.encoder is not None
        audio = op.AudioInput(self.mel_bins, self.sources, _fingerprint(described.encoder))
        return replace(described, audio=audio)

    def embed(self, module: str) -> Layers:
        name = f"model.{module}.embed_positions.weight"
        if module == "decoder":
            layers = Layers(self.table("model.decoder.embed_tokens"), self.heads)
            layers.add_positions(self.weights.tensor(name, self.positions, self.width))
            return layers
        layers = Layers(op.Buffer(self.width), self.heads)
        frames = op.Buffer(_SPAN * self.mel_bins + 1)
        layers.add(op.Load(frames))
        taps = layers.project(self._first_convolution(), frames)
        layers.add(op.Linear(self._second_convolution(), taps, layers.hidden))
        layers.add_positions(self.weights.tensor(name, self.sources, self.width))
        return layers

    def _first_convolution(self) -> op.Projection:
        """Its outputs at the three frames that the second reads. Before the first they are zero."""
        width, bins, name = self.width, self.mel_bins, "model.encoder.conv1"
        shape = _TAPS * width, _SPAN * bins + 1

        def banded(stored: Stored) -> Stored:
            matrix, band = np.zeros(shape, np.float32), _by_taps(widen(stored))
            for at in range(_TAPS):
                matrix[at * width : (at + 1) * width, at * bins : (at + _TAPS) * bins] = band
            matrix[:width, -1] = _SWITCHED_OFF
            return matrix

        stored = self.weights.tensor(f"{name}.weight", width, bins, _TAPS)
        bias = np.tile(self.weights.floats(f"{name}.bias", width), _TAPS)
        weights = (stored.derived(shape, banded, "F32"),)
        return op.Projection(weights, bias=bias, activation="gelu", quantizable=False)

    def _second_convolution(self) -> op.Projection:
        width, name = self.width, "model.encoder.conv2"
        stored = self.weights.tensor(f"{name}.weight", width, width, _TAPS)
        weights = (stored.derived((width, _TAPS * width), _by_taps),)
        bias = self.weights.floats(f"{name}.bias", width)
        return op.Projection(weights, bias=bias, activation="gelu")

    def table(self, name: str) -> Tensor:
        names = ["model.decoder.embed_tokens.weight", "proj_out.weight"]
        tied = names if self.config.flag("tie_word_embeddings", True) else []
        return self.weights.tied(names[name == "lm_head"], tied, self.vocabulary, self.width)

    def fused(self, name: str, parts: str, norm: op.Norm | None) -> op.Projection:
        """Keys have no bias."""
        weights, width = self.weights, self.width
        matrices = (weights.tensor(f"{name}.{part}_proj.weight", width, width) for part in parts)
        biases = [
            np.zeros(width, np.float32)
            if part == "k"
            else weights.floats(f"{name}.{part}_proj.bias", width)
            for part in parts
        ]
        return op.Projection(tuple(matrices), norm, np.concatenate(biases))


def _by_taps(stored: Stored) -> Stored:
    """From [outputs, inputs, taps] to [outputs, the inputs of each tap in turn]."""
    return stored.transpose(0, 2, 1).reshape(len(stored), -1)


def _fingerprint(encoder: op.Program) -> str:
    """Of its biases and norms, which any training of it would have changed."""
    digest = hashlib.sha256()
    for operation in encoder.operations[: encoder.blocks[-1].operations.stop]:
        if isinstance(operation, op.Linear):
            layer = operation.projection
            for floats in (layer.bias, layer.norm.weight if layer.norm else None):
                digest.update(b"" if floats is None else floats.tobytes())
    return digest.hexdigest()
