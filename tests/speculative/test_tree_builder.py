"""How `auto` grows a tree with a drafting model, which here is scripted."""

from itertools import pairwise

import pytest
from support import draft_context, finished, request_for, target_of

from headlong.core.costs import CostCurve
from headlong.core.draft import ROOT, Origin
from headlong.kvcache.prefix_cache import PrefixCache
from headlong.kvcache.sequence import CachedSequence
from headlong.kvcache.slots import SlotAllocator
from headlong.speculative.auto.tree_builder import TreeBuilder
from headlong.speculative.draft_models.agreement import Agreement
from headlong.speculative.draft_models.base import DraftModel, RoundStart
from headlong.speculative.proposer_stats import ProposerStats
from headlong.speculative.retrieval.combined import start_retrieval

TEXT = "The ferry leaves the harbour long before the bakery opens, and most passengers sleep."
RUNNER_UP = 9


class Reciting(DraftModel):
    """Knows a text, and leads its runner-up by `leads[position]`, or else by far."""

    def __init__(self, text, share, leads):
        self.text, self.leads, self.passes, self.slots = text, leads, 0, SlotAllocator()
        self._costs = CostCurve(2, 0.1).scaled(share, share)

    @property
    def costs(self):
        return self._costs

    def resume(self, room, answer):
        yield from ()
        self._sequence = CachedSequence(self, self.slots, PrefixCache(self.slots, 0))
        return RoundStart(self._sequence, [0, *answer])

    def run(self, batch):
        (self._rows,) = batch
        self.passes += 1
        return [self]

    def top(self, row, count):
        position = self._rows.positions[row - self._rows.outputs]
        return [(self.text[position], self.leads.get(position, 9.0)), (RUNNER_UP, 0.0)]

    def pause(self):
        self._sequence.close()

    def fork(self):
        raise NotImplementedError


@pytest.fixture
def grow(chat):
    def grow(share=0.2, leads=(), depth=12, prediction=None, agreement=None, **room):
        request = request_for(chat, "Go.", prediction=prediction)
        text = [*chat._runner.builder.prompts.tokenizer.encode(TEXT, special=False), 2]
        model = Reciting(text, share, dict(leads))
        builder = TreeBuilder(request, model, agreement or Agreement(), ProposerStats())
        room = draft_context(depth, **room)
        cheap = start_retrieval(request, target_of())
        guesses = finished(builder.grow(room, cheap, builder.expected_pace(room)))
        assert model.slots.in_use == 0
        assert all(ROOT <= guess.parent < node for node, guess in enumerate(guesses))
        assert all(first.chance >= second.chance for first, second in pairwise(guesses))
        return guesses, model, builder

    return grow


def test_a_sure_model_drafts_to_the_limit_or_the_end_token(grow):
    guesses, model, _ = grow()
    assert [guess.token for guess in guesses] == model.text[:12]
    guesses, model, _ = grow(depth=99)
    assert [guess.token for guess in guesses] == model.text[:-1]


def test_a_near_tie_ends_the_trunk_and_offers_both(grow):
    guesses, model, _ = grow(share=0.35, leads={2: 0.01})
    from_model = [(guess.token, guess.parent) for guess in guesses if guess.origin is Origin.MODEL]
    assert from_model == [*zip(model.text[:3], [ROOT, 0, 1], strict=True), (RUNNER_UP, 1)]


def test_the_cheap_sources_draft_for_the_model(grow):
    alone, unaided, _ = grow()
    staged, aided, _ = grow(prediction=TEXT)
    assert [guess.token for guess in staged] == [guess.token for guess in alone]
    assert aided.passes <= 3 < 10 <= unaided.passes


def test_a_dear_model_or_a_full_batch_promises_no_gain(grow):
    def gain(share, requests=1):
        room = draft_context(12, requests=requests)
        return room.costs.seconds(requests) / grow(share)[2].expected_pace(room)

    assert gain(0.2) > 1.5
    assert gain(0.9) < 1.01
    assert gain(0.2, requests=64) < 1


def test_only_guesses_that_the_answer_reached_are_judged(grow):
    agreement = Agreement()
    _, model, builder = grow(share=0.01, agreement=agreement, leads={0: 0.6, 1: 0.3, 2: 1.5})
    before = [list(chances) for chances in agreement.chances]
    builder.advance([model.text[0], RUNNER_UP, model.text[2]])
    _, _, slight, clear, *untouched = agreement.chances
    assert clear[0] > before[3][0]
    assert slight[0] < before[2][0]
    assert slight[1] > before[2][1]
    assert untouched == before[4:]
