"""An encoder of audio, and what its decoder's cross-attention does with it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import cast

import numpy as np

from headlong.backends.executor import Output, Step
from headlong.backends.packing import PackedProgram
from headlong.backends.pieces import Carried, ProgramPiece
from headlong.backends.runner import PackedDecoder, ProgramRunner, ProgramScores
from headlong.core.batch import Floats, SequenceRows, Steps
from headlong.models import operations as op

# A piece of so many weights takes a second on two cores, for which other requests and Ctrl-C wait.
_PIECE_WEIGHTS = 24 * 2**20
# Neighbouring positions, 20 ms apart, are much alike. With every fourth, the decoder reads a
# quarter of the keys and still chooses 96% of its tokens.
DRAFT_STRIDE = 4


class AudioEncoder:
    """Its layers end in hidden states, from which the decoder's keys and values are projected.

    A draft model may have only that last part, and take the hidden states from its target.
    """

    def __init__(self, decoder: PackedDecoder, program: PackedProgram, kind: op.AudioInput) -> None:
        self._decoder, self._program, self.input = decoder, program, kind
        self.width = cast("op.Load", program.steps[0].operation).out.width
        self._layers_end = program.blocks[-1].operations.stop if program.blocks else 1
        # Cross-attention knows no order, so the keys that a draft attends to come first.
        self._order = np.argsort(np.arange(kind.positions) % DRAFT_STRIDE, kind="stable")
        self._with_outputs: dict[tuple[int, ...], ProgramRunner] = {}

    def encode(self, rows: SequenceRows, frames: Floats) -> Steps[Floats]:
        """Fills the slots of these rows, and returns the hidden states."""
        carried = Carried()
        for piece in self._layers:
            yield from piece.apply(replace(rows, vectors=frames), carried)
        yield from self.project(rows, states := carried[self._program.hidden])
        return states

    def project(self, rows: SequenceRows, states: Floats) -> Steps[None]:
        yield from self._projections.apply(rows, {self._program.hidden: states[self._order]})

    def products(self, only_projections: bool) -> int:
        """The multiply-adds of its linear layers, for one window."""
        return self.input.positions * self._weights(self._layers_end * only_projections, None)

    def cross_attention(
        self, rows: SequenceRows, heads: Sequence[tuple[int, int]], positions: int
    ) -> Steps[tuple[ProgramScores, Floats]]:
        """Runs a decoder's rows. Returns their scores, and [heads, rows, positions] of logits.

        A head is its layer and its number there.
        """
        layers = tuple(sorted({layer for layer, _ in heads}))
        if layers not in self._with_outputs:
            self._with_outputs[layers] = self._decoder.runner(self._with_queries(layers))
        scores = cast("ProgramScores", (yield replace(rows, runner=self._with_outputs[layers])))
        own, found = slice(scores.rows.start, scores.rows.stop), dict[tuple[int, int], Floats]()
        slots = [rows.source[entry] for entry in np.argsort(self._order)[:positions].tolist()]
        for layer in layers:
            keys = self._decoder.cache.read(layer, slots)[:, 0]
            queries = self._decoder.executor.to_host(scores.outputs[str(layer)][own])
            queries = queries.reshape(len(queries), *keys.shape[1:]) * keys.shape[2] ** -0.5
            found |= {
                one: queries[:, one[1]] @ keys[:, one[1]].T for one in heads if one[0] == layer
            }
        return scores, np.stack([found[one] for one in heads])

    def _with_queries(self, layers: Sequence[int]) -> PackedProgram:
        program, steps = self._decoder.program, []
        for step in program.steps:
            match step.operation:
                case op.Attend(queries, cross=True, kv_layer=layer) if layer in layers:
                    steps.append(Step(Output(str(layer), queries)))
            steps.append(step)
        return PackedProgram(steps, program.hidden)

    @cached_property
    def _layers(self) -> list[ProgramPiece]:
        cuts = [0]
        for block in self._program.blocks if self._decoder.executor.traits.cuts_passes else ():
            if self._weights(cuts[-1], block.operations.stop) > _PIECE_WEIGHTS:
                cuts.append(block.operations.start)
        ends = pairwise([*cuts, self._layers_end])
        return [ProgramPiece(self._decoder, self._program.steps, *pair) for pair in ends]

    @cached_property
    def _projections(self) -> ProgramPiece:
        steps = self._program.steps
        return ProgramPiece(self._decoder, steps, self._layers_end, len(steps))

    def _weights(self, first: int, last: int | None) -> int:
        steps = self._program.steps[first:last]
        linear = [step.matrix for step in steps if isinstance(step.operation, op.Linear)]
        return sum(matrix.rows * matrix.inputs for matrix in linear)
