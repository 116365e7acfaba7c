"""A trained drafter's networks, which use the target's KV cache and some of its weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from headlong.backends.executor import CompiledProgram, Output, Step, TreeGrower
from headlong.backends.packing import (
    BITS_PER_WEIGHT,
    FEEDBACK,
    HIDDEN,
    PackedLayer,
    PackedProgram,
    Packer,
)
from headlong.backends.quantized import smoothing_of
from headlong.backends.runner import LMHead, PackedDecoder, ProgramRunner, ProgramScores
from headlong.checkpoint.tensors import Deferred, Tensor
from headlong.core.batch import Floats, ForwardBatch, Scores
from headlong.core.precision import Precision
from headlong.models import operations as op
from headlong.models.designs import DrafterDesign, DraftNetwork, DraftNetworks, shared_names
from headlong.models.drafters.design import CONTEXT, HEAD, STEP, DraftTarget, FeatureDesign

# Its drafts are within a hundredth as long as in eight bits, and take a quarter less time.
PRECISION: Precision = "int4"
# An LM head with more weights would take longer in eight bits than its better drafts save.
_MAX_PRECISE_HEAD = 2**24
_NO_SCORES = cast("Scores", None)


class DraftHead:
    def __init__(self, runner: ProgramRunner, spread: int, to_host: Callable[..., Floats]) -> None:
        self.runner, self._spread, self._to_host = runner, spread, to_host
        self.pass_bytes, self.row_products = runner.pass_bytes, runner.row_products
        self.grow: TreeGrower | None = None

    def run(self, batch: ForwardBatch) -> Sequence[Scores]:
        stepping = [rows for rows in batch if rows.growth is None]
        if self.grow and len(stepping) < len(batch):
            self.runner.head.forget()
            self.grow(batch)
        stepped = iter(self.runner.run(stepping, self._spread) if stepping else ())
        return [_NO_SCORES if rows.growth else next(stepped) for rows in batch]

    def hidden_states(self, scores: Scores, name: str = HIDDEN) -> Floats:
        own = cast("ProgramScores", scores)
        return self._to_host(own.outputs[name][own.rows.start : own.rows.stop])

    def feedback(self, scores: Scores) -> Floats | None:
        """For each scored row, the vector of the next step, if that takes one."""
        has_any = FEEDBACK in cast("ProgramScores", scores).outputs
        return self.hidden_states(scores, FEEDBACK) if has_any else None


def draft_target(decoder: PackedDecoder, name: str) -> DraftTarget:
    """`name` is the drafter's."""
    program, (table, _) = decoder.program, decoder.program.embedding
    shape = table.rows, table.inputs

    def shared(name: str) -> Tensor:
        return Tensor(name, "F32", Deferred(shape, lambda: np.empty(0)))

    return DraftTarget(
        name,
        [step.operation for step in program.steps],
        program.blocks[-1].layer + 1,
        table.inputs,
        decoder.head.matrix.rows,
        decoder.kv_shapes,
        decoder.head.projection,
        shared,
        table.read,
    )


def build_draft_heads(
    decoder: PackedDecoder, design: DrafterDesign, precision: Precision = PRECISION
) -> dict[str, DraftHead]:
    heads = _DraftPacker(decoder, design, precision, decoder.cache.compile).heads()
    if STEP in heads and decoder.cache.direct:
        _add_loop(decoder, heads[STEP], heads[STEP])
    return heads


def build_feature_heads(
    decoder: PackedDecoder, design: FeatureDesign, precision: Precision = PRECISION
) -> dict[str, DraftHead]:
    """Their KV cache has the target's layers, and then their own."""
    executor, cache = decoder.executor, decoder.cache.storage
    if design.kv_shapes:
        cache = executor.extend_cache(cache, design.kv_shapes)
    packer = _DraftPacker(decoder, design, precision, lambda steps: executor.compile(steps, cache))
    heads = packer.heads()
    if STEP in heads and design.kv_shapes:
        _add_loop(decoder, heads[CONTEXT], heads[STEP])
    return heads


def _add_loop(decoder: PackedDecoder, first: DraftHead, step: DraftHead) -> None:
    head, programs = first.runner.head, (first.runner.program, step.runner.program)
    first.grow = decoder.executor.trained_loop(*programs, head.kernel, head.shortlist or ())


class _DraftPacker(Packer):
    def __init__(
        self,
        decoder: PackedDecoder,
        design: DraftNetworks,
        precision: Precision,
        compile_steps: Callable[[Sequence[Step]], CompiledProgram],
    ) -> None:
        steps = decoder.program.steps
        names = shared_names(step.operation for step in steps)
        super().__init__(decoder.executor, precision, {names[at]: steps[at].matrix for at in names})
        self._decoder, self._design, self._compile = decoder, design, compile_steps
        self._head = self._lm_head(design.head)

    def heads(self) -> dict[str, DraftHead]:
        return {name: self._built(name, one) for name, one in self._design.networks.items()}

    def _lm_head(self, projection: op.Projection) -> PackedLayer:
        rows, inputs = projection.weights[0].shape
        narrow = self._precision == "int4" and rows * inputs > _MAX_PRECISE_HEAD
        if projection.weights[0].name != HEAD:
            return self._layer(projection, "int4") if narrow else self.head(projection)
        matrix = self._decoder.head.matrix
        if narrow and matrix.bytes > rows * inputs * BITS_PER_WEIGHT["int8"] / 8 * 0.9:
            matrix = self._executor.quantize(matrix, "int4", smoothing_of(matrix))
        return PackedLayer(matrix, replace(projection, weights=()))

    def _built(self, name: str, network: DraftNetwork) -> DraftHead:
        program = self.program(op.Program(network.operations, network.result))
        layer = self.head(network.head) if network.head else self._head
        tokens = None if network.head else self._design.shortlist.tolist() or None
        size = self._decoder.program.embedding[0].rows
        if network.result.width != network.spread * layer.matrix.inputs:
            raise ValueError(f"the network {name} does not fit its head")
        if tokens and (
            len(tokens) != layer.matrix.rows or not 0 <= min(tokens) <= max(tokens) < size
        ):
            raise ValueError("the shortlist does not fit the head")
        if network.feedback:
            steps = [*program.steps, Step(Output(FEEDBACK, network.feedback))]
            program = PackedProgram(steps, program.hidden)
        head = LMHead(self._executor, layer, tokens, size)
        runner = self._decoder.runner(program, head, self._compile)
        return DraftHead(runner, network.spread, self._executor.to_host)
