"""`auto` against plain decoding, on a scripted clock."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import draft_context, finished, request_for, target_of

from headlong.core.costs import CostCurve
from headlong.core.draft import ROOT, Draft, Origin
from headlong.kvcache.token_tree import TokenTree
from headlong.search import proposer as search_proposer
from headlong.speculative import auto
from headlong.speculative.payoff import Payoff
from headlong.speculative.proposer import Estimate, Proposer
from headlong.speculative.proposer_stats import ProposerStats
from headlong.speculative.retrieval.proposer import RetrievalProposer
from headlong.speculative.retrieval.retriever import CombinedRetriever

pytestmark = pytest.mark.rests

LENGTH = 30
PASS = 1e-3


class Machine:
    """Its clock counts passes, which take a millisecond whatever their rows."""

    def __init__(self, llama, monkeypatch):
        self.now, self.target, self.llama = 0.0, target_of(), llama
        self.costs = CostCurve(1, 0.1, free_rows=1e4)
        self.costs.observe(1, 0, PASS)
        # What a pass takes more, if a draft model has run just before.
        self.eviction, self.evicted = 0.0, False
        self.rng = random.Random(0)
        monkeypatch.setattr(auto, "perf_counter", lambda: self.now * PASS)

    def text(self):
        return [self.rng.randrange(10, 300) for _ in range(LENGTH)]

    def answer(self, given, answer, predictions=()):
        """The speed-up over plain decoding."""
        request = request_for(self.llama, given, max_new_tokens=LENGTH)
        request = replace(request, predictions=predictions)
        state, started, done = auto.Auto("none").start(request, self.target), self.now, 0
        while done < len(answer):
            draft = finished(state.propose(draft_context(len(answer) - done - 1, self.costs)))
            self.now += 1 + self.eviction * self.evicted
            self.evicted, node, first = False, ROOT, done
            while node is not None:
                node, done = draft.child(node, answer[done]), done + 1
            state.advance(answer[first:done])
        state.close()
        return len(answer) / (self.now - started)

    def speed_up(self, requests, answer=None):
        """Over answers that copy nothing."""
        times = [1 / self.answer(self.text(), answer or self.text()) for _ in range(requests)]
        return requests / sum(times)


@pytest.fixture
def machine(llama, monkeypatch):
    return Machine(llama, monkeypatch)


@pytest.fixture
def slow_retrieval(machine, monkeypatch):
    """Following a token takes a seventh of a pass."""
    advance = CombinedRetriever.advance

    def slowly(self, token):
        machine.now += 1 / 7
        advance(self, token)

    monkeypatch.setattr(CombinedRetriever, "advance", slowly)
    monkeypatch.setattr(auto, "PROPOSERS", [RetrievalProposer])
    return machine


@pytest.fixture
def resting(slow_retrieval):
    assert slow_retrieval.speed_up(1) < 0.9
    slow_retrieval.speed_up(5)
    assert slow_retrieval.speed_up(1) == pytest.approx(1)
    return slow_retrieval


def test_retrieval_that_finds_nothing_costs_next_to_nothing(slow_retrieval):
    assert 0.99 < slow_retrieval.speed_up(200) < 1


def test_a_prediction_wakes_it(resting):
    answer = resting.text()
    assert resting.answer(resting.text(), answer, [answer]) > 3


def test_a_repeat_wakes_it_with_the_whole_of_an_answer_that_it_did_not_follow(resting):
    given, answer = resting.text(), resting.text()
    assert resting.answer(given, answer) == pytest.approx(1)
    assert resting.answer(given, answer) > 3


def test_copying_wakes_it_and_keeps_it_awake_in_a_mixed_workload(resting):
    speed_ups = []
    for _ in range(8):
        text = resting.text()
        speed_ups.append(resting.answer(text, text))
        resting.speed_up(1)
    assert speed_ups[0] > 1.5
    assert min(speed_ups[2:]) > 3


def test_a_copied_name_does_not_wake_it(resting):
    given, answer = resting.text(), resting.text()
    answer[5:8] = given[5:8]
    assert resting.answer(given, answer) == pytest.approx(1)


ZEROS = [0] * LENGTH


class Copy(Proposer):
    """A draft model whose two guesses are right, and which promises a sixth off the time."""

    def __init__(self, machine):
        self.stats, self.machine, self.work = ProposerStats(), machine, [(machine.costs, 1)]

    def estimate(self, context, rivals):
        return Estimate(PASS * 2.5 / 3, 3)

    def propose(self, context):
        yield from ()
        self.machine.now += 1.5
        self.machine.evicted = True
        return Draft.chain([0] * min(2, context.depth), Origin.MODEL)

    def update(self, tokens, verification):
        pass


@pytest.fixture
def with_copy(machine, monkeypatch):
    monkeypatch.setattr(auto, "PROPOSERS", [lambda *_: Copy(machine)])
    return machine


@pytest.mark.parametrize(("eviction", "best"), [(0, 1.2), (0.2, 3 / 2.7), (0.7, 1), (1.3, 1)])
def test_a_draft_model_runs_if_the_clock_bears_it_out(with_copy, eviction, best):
    with_copy.eviction = eviction
    # The curve has learned from passes that followed the draft model's.
    with_copy.costs = CostCurve(1, 0.1, free_rows=1e4)
    with_copy.costs.observe(1, 0, PASS * (1 + eviction))
    assert with_copy.speed_up(400, ZEROS) == pytest.approx(best, rel=0.015)


def test_it_follows_a_change_in_the_machine_either_way(with_copy):
    for eviction, best in (0, 1.2), (1.3, 1), (0, 1.2):
        with_copy.eviction = eviction
        with_copy.speed_up(250, ZEROS)
        assert with_copy.speed_up(100, ZEROS) == pytest.approx(best, rel=0.015)


@pytest.mark.parametrize(
    ("plain", "speed_up", "doubted"), [(PASS, 1.5, True), (PASS, 3, False), (30 * PASS, 1.5, False)]
)
def test_only_a_gain_in_doubt_takes_plain_passes(plain, speed_up, doubted):
    payoff = Payoff()
    for _ in range(100):
        payoff.time_round(3 * plain / speed_up, 3, plain)
    assert payoff.probing == doubted


def test_one_stall_does_not_end_drafting():
    payoff = Payoff()
    for number in range(200):
        payoff.time_round(1 if number == 3 else 2.4 * PASS, 3, PASS)
        while payoff.probing:
            payoff.time_plain(PASS)
        assert not payoff.resting


@pytest.mark.parametrize(("seconds", "rests"), [(0, False), (0.2, True)])
def test_drafting_for_beams_rests_if_it_only_takes_time(llama, monkeypatch, seconds, rests):
    clock, score = SimpleNamespace(now=0.0, asked=0), TokenTree.score

    def timed_score(tree, paths):
        clock.now += 1
        return score(tree, paths)

    def choose_nothing(*_):
        clock.now += seconds
        clock.asked += 1

    def times_asked(prompt, **options):
        clock.asked = 0
        llama.generate(prompt, num_beams=2, min_new_tokens=40, max_new_tokens=40, **options)
        return clock.asked

    monkeypatch.setattr(TokenTree, "score", timed_score)
    monkeypatch.setattr(search_proposer.SearchProposer, "_choose", choose_nothing)
    monkeypatch.setattr(search_proposer, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(CostCurve, "seconds", lambda *_: 1.0)
    asked = [times_asked([token], no_repeat_ngram_size=3) for token in range(5, 10)]
    assert asked[0] == 40
    assert (asked[-1] == 0) == rests
    assert times_asked([10], prediction="the cat") == 40
