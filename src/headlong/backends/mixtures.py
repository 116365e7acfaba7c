"""Which experts a mixture's rows choose: for the price of a pass, and for drafts from a few."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import numpy.typing as npt

from headlong.backends.aux_outputs import AuxProgram
from headlong.backends.executor import (
    CompiledProgram,
    DeviceArray,
    Executor,
    Output,
    Step,
    Walks,
)
from headlong.backends.packing import PackedProgram
from headlong.backends.runner import LMHead, PackedDecoder, ProgramRunner
from headlong.core.batch import Floats, SequenceRows
from headlong.core.costs import ExpertCosts
from headlong.models import operations as op

ROUTES = "routes"
# On a GPU, each layer that is watched costs a launch, and each look a transfer.
_WATCHED_LAYERS, _WATCHED_PASSES = 3, 4
# More rows touch nearly all experts, whatever they have in common.
_WATCHED_ROWS = 8
# Far below any logit, and finite in every precision.
_SHUT_OUT = -1e30


def routes_of(program: PackedProgram) -> dict[int, op.Route]:
    """By the number of their step."""
    steps = enumerate(program.steps)
    return {at: step.operation for at, step in steps if isinstance(step.operation, op.Route)}


def with_routes(program: PackedProgram, numbers: Sequence[int]) -> PackedProgram:
    """The output ROUTES gets the output rows' routes at these steps, one step after another."""
    steps, routes = list(program.steps), routes_of(program)
    for at in reversed(numbers):
        steps.insert(at + 1, Step(Output(ROUTES, routes[at].out)))

    def moved(at: int) -> int:
        return at + sum(number < at for number in numbers)

    blocks = [
        op.Block(block.layer, range(moved(block.operations.start), moved(block.operations.stop)))
        for block in program.blocks
    ]
    return PackedProgram(steps, program.hidden, blocks)


def chosen_experts(routes: Floats, layers: int) -> npt.NDArray[np.intp]:
    """[layers, rows, active]"""
    width = routes.shape[1]
    return routes.reshape(layers, -1, width)[..., : width // 2].astype(np.intp)


def restricted(program: PackedProgram, allowed: npt.NDArray[np.bool_]) -> PackedProgram:
    """Each router chooses only among its row of `allowed`."""
    steps = list(program.steps)
    for (at, route), kept in zip(routes_of(program).items(), allowed, strict=True):
        number, router = next(
            (number, one)
            for number in reversed(range(at))
            if isinstance(one := steps[number].operation, op.Linear) and one.out is route.logits
        )
        own = router.projection.bias
        bias = np.where(kept, 0 if own is None else own, _SHUT_OUT).astype(np.float32)
        biased = replace(router, projection=replace(router.projection, bias=bias))
        steps[number] = steps[number]._replace(operation=biased)
    return replace(program, steps=steps)


def priced_runner(decoder: PackedDecoder, head: LMHead) -> tuple[ProgramRunner, ExpertCosts | None]:
    """The decoder and, for a mixture, costs that learn from the experts that its passes touch."""
    program = decoder.program
    if not (routes := routes_of(program)):
        return decoder.runner(program, head, partial(AuxProgram, decoder, program)), None
    watched = list(routes)[:: -(len(routes) // -_WATCHED_LAYERS)]
    program = with_routes(program, watched)
    runner = decoder.runner(program, head, partial(AuxProgram, decoder, program))
    route = routes[watched[0]]
    experts, active = route.logits.width, route.out.width // 2
    stacked = (m for one, m, _ in program.steps if isinstance(one, op.Linear) and one.routing)
    share = sum(matrix.bytes for matrix in stacked) * active / experts / runner.pass_bytes
    costs = ExpertCosts(experts, active, share)
    watching = _Watching(runner.program, decoder.executor, costs, len(watched), experts)
    return replace(runner, program=watching), costs


@dataclass
class _Watching:
    program: CompiledProgram
    executor: Executor
    costs: ExpertCosts
    layers: int
    experts: int
    passes: int = 0

    def __call__(
        self, batch: Sequence[SequenceRows], vectors: Floats | None, walks: Walks | None = None
    ) -> Mapping[str, DeviceArray]:
        outputs = self.program(batch, vectors, walks)
        if (rows := min(sum(one.outputs for one in batch), _WATCHED_ROWS)) > 1:
            if self.passes % _WATCHED_PASSES == 0:
                chosen = chosen_experts(self.executor.to_host(outputs[ROUTES]), self.layers)
                touched = sum(len(set(layer[:rows].flat)) for layer in chosen)
                self.costs.observe(rows, touched / (self.layers * self.experts))
            self.passes += 1
        return outputs
