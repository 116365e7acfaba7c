"""The decoder with its feed-forward blocks' small inputs pruned, as in SCAP."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from headlong.backends.executor import Prune, Step
from headlong.backends.packing import PackedProgram
from headlong.backends.pieces import Carried, ProgramPiece
from headlong.backends.runner import PackedDecoder
from headlong.core.batch import SequenceRows, Steps
from headlong.models import operations as op

# After these, without a gate, the inputs of the next layer peak below zero.
_OFF_CENTRE = ("gelu", "gelu_tanh")


def feed_forward_layers(program: PackedProgram) -> list[tuple[int, int]]:
    """The steps of each dense feed-forward block's two linear layers."""
    pairs = []
    for block in program.blocks:
        operations = {at: program.steps[at].operation for at in block.operations}
        linear = [at for at, one in operations.items() if isinstance(one, op.Linear)]
        others = (type(one) for at, one in operations.items() if at not in linear)
        if len(linear) == 2 and set(others) <= {op.Normalise}:
            pairs.append((linear[0], linear[1]))
    return pairs


def calibrate(
    decoder: PackedDecoder, texts: Sequence[SequenceRows], up: float, down: float
) -> Steps[PackedProgram]:
    """Each threshold zeroes that share of the texts' inputs, with the earlier layers pruned.

    The texts may have the same slots, since a piece writes all keys that it reads.
    """
    steps, shares = _with_pruning(decoder.program, up, down)
    # All rows count, and a piece can only go on with all.
    kept = {at: step for at, step in enumerate(steps) if isinstance(step.operation, op.KeepOutputs)}
    for at in kept:
        steps[at] = _idle(decoder.program.hidden)
    carried, first = [Carried() for _ in texts], 0
    for at, (share, centred) in shares.items():
        piece, prune, first = ProgramPiece(decoder, steps, first, at), steps[at].operation, at
        assert isinstance(prune, Prune)
        for rows, buffers in zip(texts, carried, strict=True):
            yield from piece.apply(rows, buffers)
        inputs = np.concatenate([buffers[prune.source] for buffers in carried])
        centre = float(np.median(inputs)) if centred else 0.0
        threshold = float(np.quantile(np.abs(inputs - centre), share)) if share else 0.0
        steps[at] = Step(replace(prune, centre=centre, threshold=threshold))
        if centre:
            steps[at + 1] = _shifted(steps[at + 1], centre)
    return PackedProgram(
        [kept.get(at, step) for at, step in enumerate(steps)], decoder.program.hidden
    )


def _with_pruning(
    program: PackedProgram, up: float, down: float
) -> tuple[list[Step], dict[int, tuple[float, bool]]]:
    """And by the step of each Prune, its share and whether it is centred."""
    wanted: dict[int, tuple[float, bool]] = {}
    for first, second in feed_forward_layers(program):
        layer = program.steps[first].operation
        assert isinstance(layer, op.Linear)
        centred = layer.projection.activation in _OFF_CENTRE and not layer.projection.gated
        wanted |= {first: (up, False), second: (down, centred)}
    steps, shares = list[Step](), {}
    buffer = cache(lambda _role, width: op.Buffer(width))
    for at, step in enumerate(program.steps):
        if at in wanted and isinstance(layer := step.operation, op.Linear):
            source, pruned = layer.source, buffer("pruned", layer.source.width)
            if norm := layer.projection.norm:
                source = buffer("normalised", source.width)
                steps.append(Step(op.Normalise(norm, layer.source, source)))
            shares[len(steps)] = wanted[at]
            steps.append(Step(Prune(source, pruned)))
            unnormed = replace(
                layer, source=pruned, projection=replace(layer.projection, norm=None)
            )
            steps.append(step._replace(operation=unnormed))
        else:
            steps.append(step)
    return steps, shares


def _idle(buffer: op.Buffer) -> Step:
    return Step(op.Multiply(buffer.columns(), buffer.columns()))


def _shifted(step: Step, centre: float) -> Step:
    """Its bias gives back what centring took from its inputs."""
    layer = step.operation
    assert isinstance(layer, op.Linear)
    bias = np.float32(centre) * step.matrix.read(range(step.matrix.rows)).sum(axis=1)
    bias = bias if layer.projection.bias is None else bias + layer.projection.bias
    return step._replace(operation=replace(layer, projection=replace(layer.projection, bias=bias)))
