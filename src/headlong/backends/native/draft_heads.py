"""A trained drafter's networks, built on the target's cache and sharing some of its weights."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headlong.backends.native.assembler import Assembler
from headlong.backends.native.runner import NativeRunner, NativeScores, PackedDecoder
from headlong.core.batch import Floats, Scores, SequenceRows
from headlong.core.precision import Precision
from headlong.models import operations as op
from headlong.models.designs import SHARED, DrafterDesign, shared_names

# Its drafts are within a hundredth as long as in eight bits, and take a quarter less time.
_PRECISION: Precision = "int4"
_SAMPLED_EMBEDDINGS = 256


def fingerprint(decoder: PackedDecoder) -> str:
    """Tells models apart by the weights that no precision rounds further than to bfloat16."""
    steps = decoder.plan.steps
    tokens = next(step.layer.matrix for step in steps if step.layer)
    rows = range(0, tokens.rows, max(1, tokens.rows // _SAMPLED_EMBEDDINGS))
    layers = decoder.plan.linear_layers()
    shapes = [(layer.matrix.rows, layer.matrix.inputs) for layer in (*layers, decoder.head)]
    digest = hashlib.sha256(np.array(shapes, "<i8").tobytes())
    norms = [layer.described.norm for layer in layers]
    norms += [s.operation.norm for s in steps if isinstance(s.operation, op.Normalise)]
    floats = [tokens.read(rows).ravel(), *(norm.weight for norm in norms if norm)]
    bits = np.concatenate(floats).view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    digest.update(nearest_even.astype("<u2").tobytes())
    return digest.hexdigest()[:32]


def build_draft_heads(
    decoder: PackedDecoder, design: DrafterDesign, precision: Precision = _PRECISION
) -> dict[str, "DraftHead"]:
    steps = decoder.plan.steps
    names = shared_names(step.operation for step in steps)
    shared = {names[n]: step.layer.matrix for n, step in enumerate(steps) if step.layer}
    assembler = Assembler(decoder.engine, precision, shared)
    size = shared[f"{SHARED}tokens"].rows
    tokens = design.shortlist.tolist()
    grafts = {}
    for name, network in design.networks.items():
        plan = assembler.plan(op.Program(network.operations, network.result))
        head = assembler.head(network.head or design.head)
        if network.result.width != network.spread * head.matrix.inputs:
            raise ValueError(f"the network {name} does not fit its head")
        if network.head is None and (
            len(tokens) != head.matrix.rows or not 0 <= min(tokens) <= max(tokens) < size
        ):
            raise ValueError("the shortlist does not fit the head")
        runner = PackedDecoder(decoder.engine, decoder.cache, plan, head).runner()
        grafts[name] = DraftHead(runner, network.spread, None if network.head else tokens, size)
    return grafts


class DraftHead:
    """Where a row gives several hidden states, each counts as a row of the scores."""

    def __init__(
        self, runner: NativeRunner, spread: int, tokens: Sequence[int] | None, vocabulary_size: int
    ) -> None:
        self._runner, self._spread = runner, spread
        self.tokens, self.vocabulary_size = tokens, vocabulary_size
        self.pass_bytes, self.row_products = runner.pass_bytes, runner.row_products

    def run(self, batch: Sequence[SequenceRows]) -> Sequence[Scores]:
        scores = self._runner.score(batch, self._runner.head)
        if (spread := self._spread) > 1:
            whole = scores[0].hidden
            hidden = whole.reshape(len(whole) * spread, -1)
            for one in scores:
                one.hidden, one.rows = (
                    hidden,
                    range(one.rows.start * spread, one.rows.stop * spread),
                )
        if self.tokens is None:
            return scores
        return [ListedScores(one, self.tokens, self.vocabulary_size) for one in scores]


@dataclass(slots=True)
class ListedScores:
    """Of a head that has rows for only some tokens. The others' logits are minus infinity."""

    listed: NativeScores
    tokens: Sequence[int]
    vocabulary_size: int

    def best(self, row: int) -> int:
        return self.tokens[self.listed.best(row)]

    def top(self, row: int, count: int) -> list[tuple[int, float]]:
        tokens = self.tokens
        return [(tokens[place], logit) for place, logit in self.listed.top(row, count)]

    def logits(self, row: int) -> Floats:
        logits = np.full(self.vocabulary_size, -np.inf, np.float32)
        logits[self.tokens] = self.listed.logits(row)
        return logits

    def log_sum_exp(self, row: int) -> float:
        return self.listed.log_sum_exp(row)

    def state(self, row: int) -> Floats:
        return self.listed.state(row)
