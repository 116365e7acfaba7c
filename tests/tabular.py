"""Models that are tables, run through the real loop, and every way that their dice can fall."""

import functools
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from support import ListScores, finished

from headlong.backends.base import Backend
from headlong.core.costs import CostCurve
from headlong.core.draft import DraftShape
from headlong.core.options import Options
from headlong.core.request import Request
from headlong.engine.answer import Answer
from headlong.engine.registry import parse_drafter, parse_verifier
from headlong.engine.scheduler import Scheduler
from headlong.engine.speculate import speculate
from headlong.sampling.distributions import Rng
from headlong.sampling.sampler import Sampler
from headlong.speculative.draft_models.base import SelfDraftModel
from headlong.speculative.draft_models.fixed_shape import FixedShapeState
from headlong.speculative.drafter import DraftMethod

SIZE = 3
PROMPT = (0,)
# With some tables block verification never leaves a path half-way, and a wrong rule would pass.
DRAFTING_TABLE = 5


@functools.cache
def table_logits(model, text):
    return np.random.default_rng([model, len(text), *text]).normal(0, 1, SIZE).astype(np.float32)


class _Table:
    """Its logits are a random function of the tokens that a row sees. Its cache holds tokens."""

    def __init__(self, model, cache):
        self.model, self.cache = model, cache

    def run(self, batch):
        (rows,) = batch
        self.cache.update(zip(rows.slots, rows.tokens, strict=True))
        texts = [
            tuple(self.cache[rows.table[entry]] for entry in (*range(prefix), *extras))
            for prefix, extras in zip(rows.prefixes, rows.extras, strict=True)
        ]
        return [ListScores(table_logits(self.model, text) for text in texts[-rows.outputs :])]


class _OtherTable(SelfDraftModel):
    costs = CostCurve(1, 0.1)
    runner, _timed = None, ()

    def __init__(self, runner):
        self.runner = runner


@dataclass(frozen=True)
class TableDrafter(DraftMethod):
    """The drafter `model`, with a table that has nothing to do with the target's."""

    length: int = 2
    width: int = 1

    def start(self, request, target):
        model = _OtherTable(_Table(DRAFTING_TABLE, target.backend.decoder.cache))
        return FixedShapeState(request, model, self.length, self.width)


class _NoText:
    stopped = False

    def push(self, token):
        return ""

    def finish(self):
        return ""


def answering(drafter, verifier, drafts=DraftShape.TREE, **options):
    """A function from a seed to the result of table 0."""
    drafter = parse_drafter(drafter) if isinstance(drafter, str) else drafter
    verifier = parse_verifier(verifier) if isinstance(verifier, str) else verifier
    options = Options().updated({"temperature": 1, "max_new_tokens": 3} | options)
    backend = Backend(_Table(0, {}), None, SIZE, 1, 99, 2, 1, 0.1, drafts, shares_slots=False)
    scheduler = Scheduler(backend)

    def run(seed=0):
        request = Request(
            options=options,
            vocabulary=None,
            input=PROMPT,
            prompt=PROMPT,
            max_new_tokens=options.max_new_tokens,
            seed=seed,
        )
        answer = Answer(request, _NoText())
        finished(speculate(scheduler, request, drafter, verifier, answer))
        assert scheduler.slots.in_use == 0
        return answer.result

    return run


def every_outcome(run):
    """Each result with its probability, by running again for every way that the draws can go."""
    outcomes, unexplored = [], [()]

    def fork(weights):
        nonlocal probability
        possible = [place for place, weight in enumerate(weights) if weight > 0]
        if len(taken) < len(script):
            place = script[len(taken)]
        else:
            place = possible[0]
            unexplored.extend((*taken, other) for other in possible[1:])
        taken.append(place)
        probability *= weights[place] / sum(weights)
        return place

    def sample(sampler, logits, position):
        tokens, scaled = sampler.candidates(logits)
        return int(tokens[fork(np.exp(scaled).tolist())])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rng, "__init__", lambda *_: None)
        patch.setattr(Rng, "happens", lambda _, p: bool(fork([max(1 - p, 0), min(p, 1)])))
        patch.setattr(Rng, "draw", lambda _, weights: fork(weights.tolist()))
        patch.setattr(Sampler, "sample", sample)
        while unexplored:
            script, taken, probability = unexplored.pop(), [], 1.0
            result = run()
            outcomes.append((result, probability))
    return outcomes


def law_of(outcomes):
    law = Counter()
    for result, probability in outcomes:
        law[tuple(result.token_ids)] += probability
    return law
