"""A trained drafter's networks, which use the target's KV cache and some of its weights."""

from collections.abc import Sequence

from headlong.backends.packing import Packer
from headlong.backends.runner import LMHead, PackedDecoder, ProgramRunner
from headlong.core.batch import ForwardBatch, Scores
from headlong.core.precision import Precision
from headlong.models import operations as op
from headlong.models.designs import DrafterDesign, shared_names

# Its drafts are within a hundredth as long as in eight bits, and take a quarter less time.
_PRECISION: Precision = "int4"


class DraftHead:
    def __init__(self, runner: ProgramRunner, spread: int) -> None:
        self._runner, self._spread = runner, spread
        self.pass_bytes, self.row_products = runner.pass_bytes, runner.row_products

    def run(self, batch: ForwardBatch) -> Sequence[Scores]:
        return self._runner.run(batch, self._spread)


def build_draft_heads(
    decoder: PackedDecoder, design: DrafterDesign, precision: Precision = _PRECISION
) -> dict[str, DraftHead]:
    steps, size = decoder.program.steps, decoder.program.embedding[0].rows
    names = shared_names(step.operation for step in steps)
    packer = Packer(decoder.executor, precision, {names[at]: steps[at].matrix for at in names})
    tokens, heads = design.shortlist.tolist(), {}
    for name, network in design.networks.items():
        program = packer.program(op.Program(network.operations, network.result))
        layer = packer.head(network.head or design.head)
        if network.result.width != network.spread * layer.matrix.inputs:
            raise ValueError(f"the network {name} does not fit its head")
        if network.head is None and (
            len(tokens) != layer.matrix.rows or not 0 <= min(tokens) <= max(tokens) < size
        ):
            raise ValueError("the shortlist does not fit the head")
        head = LMHead(decoder.executor, layer, None if network.head else tokens, size)
        heads[name] = DraftHead(decoder.runner(program, head), network.spread)
    return heads
