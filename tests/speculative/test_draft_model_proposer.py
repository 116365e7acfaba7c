"""How `auto` grows a tree with a draft model, which here is scripted."""

import pytest
from support import draft_context, finished, request_for, target_of

from headlong.core.costs import CostCurve
from headlong.core.draft import ROOT, Origin
from headlong.kvcache.prefix_cache import PrefixCache
from headlong.kvcache.sequence import CachedSequence
from headlong.kvcache.slots import SlotAllocator
from headlong.speculative.draft_models.base import DraftModel, RoundStart
from headlong.speculative.draft_models.proposer import DraftModelProposer, margin_acceptance
from headlong.speculative.proposer_stats import ProposerStats
from headlong.speculative.retrieval.proposer import RetrievalProposer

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

    def resume(self, context, answer):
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


@pytest.fixture
def grow(chat):
    def grow(share=0.2, leads=(), depth=12, prediction=None, acceptance=None):
        request = request_for(chat, "Go.", prediction=prediction)
        text = [*chat._runner.builder.prompts.tokenizer.encode(TEXT, special=False), 2]
        model = Reciting(text, share, dict(leads))
        acceptance = acceptance or margin_acceptance()
        proposer = DraftModelProposer(request, model, acceptance, ProposerStats())
        proposer.estimate(draft_context(depth), [RetrievalProposer(request, target_of())])
        draft = finished(proposer.propose(draft_context(depth)))
        assert model.slots.in_use == 0
        assert all(ROOT <= parent < node for node, parent in enumerate(draft.parents))
        return draft, model, proposer

    return grow


def test_a_sure_model_drafts_to_the_limit_or_the_end_token(grow):
    draft, model, _ = grow()
    assert list(draft.tokens) == model.text[:12]
    draft, model, _ = grow(depth=99)
    assert list(draft.tokens) == model.text[:-1]


def test_a_near_tie_ends_the_trunk_and_offers_both(grow):
    draft, model, _ = grow(share=0.35, leads={2: 0.01})
    nodes = zip(draft.tokens, draft.parents, draft.origins, strict=True)
    from_model = [(token, parent) for token, parent, origin in nodes if origin is Origin.MODEL]
    assert from_model == [*zip(model.text[:3], [ROOT, 0, 1], strict=True), (RUNNER_UP, 1)]


def test_retrieval_drafts_for_the_model(grow):
    alone, unaided, _ = grow()
    staged, aided, _ = grow(prediction=TEXT)
    assert staged.tokens == alone.tokens
    assert aided.passes <= 3 < 10 <= unaided.passes


def test_retrieval_goes_on_from_the_tip(grow):
    draft, model, _ = grow(share=0.9, prediction=TEXT, depth=99)
    assert list(draft.tokens) == model.text[: len(draft)]
    assert (draft.origins[0], draft.origins[-1]) == (Origin.MODEL, Origin.PREDICTION)


def test_a_dear_model_or_a_full_batch_promises_no_gain(grow):
    def gain(share, requests=1):
        context = draft_context(12, requests=requests)
        return context.costs.seconds(requests) / grow(share)[2].estimate(context, []).tpot

    assert gain(0.2) > 1.5
    assert gain(0.9) < 1.01
    assert gain(0.2, requests=64) < 1


def test_only_tokens_that_the_answer_reached_are_judged(grow):
    acceptance = margin_acceptance()
    _, model, proposer = grow(share=0.01, acceptance=acceptance, leads={0: 0.6, 1: 0.3, 2: 1.5})
    before, after = dict(acceptance.estimates), acceptance.estimates
    proposer.update([model.text[0], RUNNER_UP, model.text[2]], None)
    # The first of each bucket's three rates.
    slight, clear = 2 * 3, 3 * 3
    assert after[clear] > before[clear]
    assert after[slight] < before[slight]
    assert after[slight + 1] > before[slight + 1]
    assert all(after[kind] == before[kind] for kind in range(clear + 3, len(before) - 1))
