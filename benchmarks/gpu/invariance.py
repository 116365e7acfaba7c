"""Compares the logits of random drafts and batches, bit for bit, with those of one-row passes.

One-row passes for every draft would take minutes. So they score two random texts with side
branches once, and every draft is a random part of those trees.
"""

import random
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from headlong.core.batch import Floats, Scores, SequenceRows
from headlong.core.draft import ROOT, Draft, Origin
from headlong.engine.scheduler import Scheduler
from headlong.kvcache.sequence import PREFILL_ROWS

_BRANCH_CHANCE = 0.25
_MAX_BRANCH_LENGTH = 3
_CHAIN_CHANCE = 0.4
_BATCH_SIZES = (1, 1, 2, 3, 4)


@dataclass(eq=False)
class _Node:
    token: int
    position: int
    logits: Floats
    children: list["_Node"] = field(default_factory=list)


@dataclass(frozen=True)
class _Text:
    # The encoder's input.
    source: list[int]
    trunk: list[_Node]


@dataclass
class Comparison:
    rows: int = 0
    longest_prefix: int = 0
    # A description of each pass that changed a bit.
    changed: list[str] = field(default_factory=list)


def _score_text(scheduler: Scheduler, length: int, source: int, rng: random.Random) -> _Text:
    backend = scheduler.backend
    text = _Text(rng.choices(range(backend.vocabulary_size), k=source), [])
    with closing(scheduler.new_sequence()) as sequence:

        def extend(parent: _Node | None) -> _Node:
            token = rng.randrange(backend.vocabulary_size)
            (scores,) = backend.decoder.run([sequence.rows([token])])
            node = _Node(token, len(sequence.tokens), scores.logits(0))
            sequence.accept()
            if parent:
                parent.children.append(node)
            return node

        if backend.encoder:
            backend.encoder.run([sequence.encoder_rows(backend.encoder, text.source)])
        while len(text.trunk) < length:
            text.trunk.append(tip := extend(text.trunk[-1] if text.trunk else None))
            if rng.random() < _BRANCH_CHANCE:
                for _ in range(rng.randint(1, _MAX_BRANCH_LENGTH)):
                    tip = extend(tip)
                sequence.roll_back(len(text.trunk))
    return text


class _Reader:
    """A sequence that goes through a text by drafts, so its cache holds keys that drafts wrote."""

    def __init__(self, scheduler: Scheduler, text: _Text, rng: random.Random) -> None:
        self.sequence, self.text = scheduler.new_sequence(), text
        self._scheduler, self._rng = scheduler, rng
        # Of the last pass's scored rows: the root, then the draft.
        self.nodes: list[_Node] = []

    def rows(self, max_nodes: int) -> SequenceRows:
        """The first pass of a sequence also prefills a random part of the text."""
        rng, trunk, done = self._rng, self.text.trunk, len(self.sequence.tokens)
        uncached = trunk[done : done + 1 if done else rng.randint(1, min(len(trunk), PREFILL_ROWS))]
        # Log-uniform, so that small row counts come up as often as large ones.
        size = int((max_nodes + 2) ** rng.random()) - 1
        if rng.random() < _CHAIN_CHANCE:
            self.nodes = trunk[uncached[-1].position :][: size + 1]
            parents = list(range(ROOT, len(self.nodes) - 2))
        else:
            self.nodes, parents = uncached[-1:], []
            frontier = [(ROOT, child) for child in uncached[-1].children]
            while frontier and len(parents) < size:
                parent, node = frontier.pop(rng.randrange(len(frontier)))
                frontier += [(len(parents), child) for child in node.children]
                parents.append(parent)
                self.nodes.append(node)
        tokens = [node.token for node in self.nodes[1:]]
        draft = Draft(tokens, parents, [Origin.INPUT] * len(tokens))
        return self.sequence.rows([node.token for node in uncached], draft)

    def difference(self, scores: Scores) -> str | None:
        for row, node in enumerate(self.nodes):
            logits = scores.logits(row)
            if not np.array_equal(logits.view(np.uint32), node.logits.view(np.uint32)):
                by = np.abs(logits - node.logits).max()
                return f"row {row} of {len(self.nodes)}, at position {node.position}, by {by:.1e}"
        return None

    def advance(self) -> None:
        """Accepts some of the nodes that follow the text. At its end, it starts again."""
        trunk = self.text.trunk
        right = [at for at, node in enumerate(self.nodes[1:]) if node in trunk[node.position :][:1]]
        self.sequence.accept(right[: self._rng.randint(0, len(right))])
        if len(self.sequence.tokens) == len(trunk):
            self.sequence.close()
            self.sequence = self._scheduler.new_sequence()


def compare_passes(
    scheduler: Scheduler, passes: int, length: int, max_nodes: int, seed: int = 0
) -> Comparison:
    """The longer text has `length` tokens, and the other half as many."""
    rng, half = random.Random(seed), (length + 1) // 2
    texts = [
        _score_text(scheduler, length, length // 16 + 1, rng),
        _score_text(scheduler, half, half, rng),
    ]
    readers = [_Reader(scheduler, text, rng) for text in texts * 2]
    comparison = Comparison()
    try:
        for number in range(passes):
            chosen = rng.sample(readers, rng.choice(_BATCH_SIZES))
            _encode_new(scheduler, chosen)
            batch = [reader.rows(max_nodes) for reader in chosen]
            pairs = zip(chosen, scheduler.backend.decoder.run(batch), strict=True)
            if found := [text for reader, scores in pairs if (text := reader.difference(scores))]:
                sizes = [len(rows.tokens) for rows in batch]
                comparison.changed.append(f"pass {number}, with rows {sizes}: {found[0]}")
            for reader in chosen:
                comparison.rows += len(reader.nodes)
                comparison.longest_prefix = max(comparison.longest_prefix, reader.nodes[0].position)
                reader.advance()
    finally:
        for reader in readers:
            reader.sequence.close()
    return comparison


def _encode_new(scheduler: Scheduler, readers: Sequence[_Reader]) -> None:
    new = [reader for reader in readers if not reader.sequence.tokens]
    if new and (encoder := scheduler.backend.encoder):
        encoder.run([one.sequence.encoder_rows(encoder, one.text.source) for one in new])
