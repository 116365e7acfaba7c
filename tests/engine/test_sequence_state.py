"""A back end with a running state for each sequence is told of every change to it."""

import threading
from dataclasses import dataclass

import numpy as np
import pytest
from support import ListScores, finished, scheduler_of
from tiny import VOCABULARY

import headlong
from headlong.api.runner import RequestRunner
from headlong.backends.base import Backend
from headlong.core.batch import SequenceState
from headlong.engine.scheduler import Scheduler
from headlong.speculative.draft_models.base import SelfDraftModel
from headlong.speculative.draft_models.fixed_shape import FixedShapeState
from headlong.speculative.drafter import DraftMethod

PROMPTS = [[5 + (first + at) % 4 for at in range(3 + 4 * first)] for first in range(4)]
OPTIONS = {"max_new_tokens": 12, "draft": "none"}
LIVE = set()


class HashChain(SequenceState):
    """A row's hash comes from its parent's, as a recurrent state would, and from no slot."""

    def __init__(self, committed=((None, 0),)):
        # (slot, hash) of each token, after one for the empty text.
        self.committed = list(committed)
        # By slot: the parent's slot, and the hash.
        self.pending = {}
        LIVE.add(self)

    def run(self, rows):
        assert self in LIVE
        last, tip = self.committed[-1]
        for token, slot, prefix, extras in zip(
            rows.tokens, rows.slots, rows.prefixes, rows.extras, strict=True
        ):
            assert slot not in self.pending, "A row was run twice."
            seen = [None, *rows.table[:prefix], *(rows.table[entry] for entry in extras)]
            parent = seen[-2]
            before = tip if parent == last else self.pending[parent][1]
            self.pending[slot] = parent, hash((before, token))
            yield self.pending[slot][1]

    def commit(self, slots):
        for slot in slots:
            parent, value = self.pending.pop(slot)
            assert parent == self.committed[-1][0]
            self.committed.append((slot, value))

    def discard(self, slots):
        for slot in slots:
            self.pending.pop(slot, None)

    def roll_back(self, length):
        assert not self.pending
        del self.committed[length + 1 :]

    def branch(self, length):
        assert self in LIVE
        assert length < len(self.committed)
        return HashChain(self.committed[: length + 1])

    def release(self):
        LIVE.remove(self)


def logits_for(value):
    """Only four tokens are likely, so that drafts are often accepted."""
    logits = np.full(VOCABULARY, -30, np.float32)
    logits[5:9] = np.random.default_rng(value % 2**32).normal(size=4)
    return logits


def text_logits(tokens):
    value = 0
    for token in tokens:
        value = hash((value, token))
    return logits_for(value)


def expected(prompt):
    text = list(prompt)
    for _ in range(OPTIONS["max_new_tokens"]):
        text.append(int(text_logits(text).argmax()))
    return text[len(prompt) :]


class HashRunner:
    def __init__(self, on_row=lambda token: None, noise=0):
        self.on_row, self.noise = on_row, noise

    def run(self, batch):
        return [self._scores(rows) for rows in batch]

    def _scores(self, rows):
        logits = []
        for token, value in zip(rows.tokens, rows.states.of(HashChain).run(rows), strict=True):
            self.on_row(token)
            logits.append(logits_for(value) + self.noise * logits_for(value + 1))
        return ListScores(logits[len(logits) - rows.outputs :])


class NoisyModel(SelfDraftModel):
    runner = None

    def __init__(self, target, on_row):
        super().__init__(target, NoisyModel, 0.1, 0.1)
        self.runner = HashRunner(on_row, noise=0.7)


@dataclass(frozen=True)
class SelfDraft(DraftMethod):
    width: int = 1
    on_row: object = lambda token: None

    def start(self, request, target):
        return FixedShapeState(request, NoisyModel(target, self.on_row), 3, self.width)


@pytest.fixture(autouse=True)
def _no_states():
    LIVE.clear()


@pytest.fixture
def hashing(llama):
    def make(on_row=lambda token: None, reuse_prefixes=False):
        backend = Backend(HashRunner(on_row), None, VOCABULARY, 1, 9999, 2, 1, 0.1)
        scheduler = Scheduler(backend, None if reuse_prefixes else 0)
        scheduler.prefill_rows = 4, 4
        return RequestRunner(llama._runner.builder, scheduler)

    return make


def assert_nothing_is_left(runner):
    assert (LIVE, runner.scheduler.slots.in_use) == (set(), 0)


@pytest.mark.parametrize("draft", ["copy", "auto", SelfDraft(1), SelfDraft(3)])
def test_drafts_in_a_batch_leave_the_state_of_plain_decoding(hashing, draft):
    runner = hashing()
    named, own = (draft, None) if isinstance(draft, str) else ("none", draft)
    options = OPTIONS | {"draft": named}
    tasks = [runner.prepare(prompt, options, own) for prompt in PROMPTS]
    results = list(runner.in_order(tasks, 3))
    assert [result.token_ids for result in results] == [expected(prompt) for prompt in PROMPTS]
    accepted = sum(result.stats.accepted for result in results)
    assert 0 < accepted < sum(result.stats.drafted for result in results)
    assert_nothing_is_left(runner)


def test_the_beams_of_a_search_have_the_states_of_their_paths(hashing):
    runner, prompt = hashing(), PROMPTS[2]
    options = OPTIONS | {"draft": "auto", "num_beams": 3, "num_return_sequences": 3, "logprobs": 0}
    (result,) = runner.in_order([runner.prepare(prompt, options)], 1)
    assert len(result.sequences) == 3
    for beam in result.sequences:
        for at, entry in enumerate(beam.logprobs):
            logits = text_logits(prompt + beam.token_ids[:at])
            logprob = logits[entry.token_id] - np.logaddexp.reduce(logits)
            assert entry.logprob == pytest.approx(logprob, abs=1e-5)
    assert_nothing_is_left(runner)


def test_a_cached_prefix_brings_its_state_and_an_evicted_one_releases_it(hashing):
    runner, long = hashing(reuse_prefixes=True), PROMPTS[3]
    for prompt, reused in [(long, 0), (long, len(long) - 1), ([*long[:6], 20, 21], 6)]:
        (result,) = runner.in_order([runner.prepare(prompt, OPTIONS)], 1)
        assert (result.token_ids, result.stats.reused_tokens) == (expected(prompt), reused)
    list(runner.in_order((runner.prepare([token], OPTIONS) for token in range(30, 80)), 4))
    assert len(LIVE) == 32


def test_rows_that_fail_end_only_their_own_request(hashing):
    def refuse(token):
        if token == 99:
            raise ValueError("bad row")

    runner = hashing(refuse)
    tasks = [runner.prepare(prompt, OPTIONS) for prompt in (PROMPTS[0], [5, 99], PROMPTS[1])]
    with pytest.raises(ValueError, match="bad row"):
        runner.scheduler.run_all([task.job for task in tasks])
    assert [tasks[at].result().token_ids for at in (0, 2)] == list(map(expected, PROMPTS[:2]))
    assert_nothing_is_left(runner)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, TimeoutError])
def test_an_interrupt_at_any_row_spares_another_threads_request(hashing, fault):
    for broken in range(40):
        rows = iter(range(9999))

        def interrupt(token, rows=rows, broken=broken):
            if next(rows) == broken:
                raise fault

        runner, drafter = hashing(interrupt), SelfDraft(2, interrupt)
        theirs, ours = (runner.prepare(prompt, OPTIONS, drafter) for prompt in PROMPTS[:2])
        runner.scheduler.submit(theirs.job)
        with pytest.raises(fault):
            runner.scheduler.run_all([ours.job])
        other = threading.Thread(
            target=runner.scheduler.run_until, args=[lambda job=theirs.job: job.done]
        )
        other.start()
        other.join()
        assert theirs.result().token_ids == expected(PROMPTS[0])
        assert_nothing_is_left(runner)


def test_rows_whose_scores_were_never_handed_over_are_discarded(hashing, monkeypatch):
    runner = hashing()
    first, second = (runner.prepare(PROMPTS[0], OPTIONS) for _ in range(2))

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(first.answer, "choose", interrupt)
    runner.scheduler.submit(first.job)
    runner.scheduler.submit(second.job)
    with pytest.raises(KeyboardInterrupt):
        runner.scheduler.step()
    runner.scheduler.run_until(lambda: second.job.done)
    assert second.result().token_ids == expected(PROMPTS[0])
    assert_nothing_is_left(runner)


def test_the_strict_back_end_refuses_a_pass_that_is_run_twice(hashing):
    rows = hashing().scheduler.new_sequence().rows([5, 6])
    rows.runner.run([rows])
    with pytest.raises(AssertionError, match="run twice"):
        rows.runner.run([rows])


@pytest.mark.parametrize(
    ("tokens", "leave_last", "left"), [(8, False, 0), (9, False, 0), (8, True, 4), (9, True, 1)]
)
def test_a_prefill_may_leave_its_last_chunk(hashing, tokens, leave_last, left):
    sequence, prompt = hashing().scheduler.new_sequence(), list(range(tokens))
    rest = finished(sequence.prefill(prompt, [4] * 9, leave_last))
    assert (len(rest), sequence.tokens + rest) == (left, prompt)


@pytest.mark.parametrize(
    "options",
    [
        {"draft": "model:model=int8"},
        {"draft": "model:model=SECOND"},
        {"draft": "model:model=SECOND,width=3"},
        {"draft": "auto:model=SECOND"},
        {"draft": "model:model=int8", "num_beams": 3, "logprobs": 1},
        {"draft": "copy", "guides": ["contrastive:model=SECOND"]},
    ],
    ids=str,
)
def test_methods_on_a_real_model_keep_to_the_calls(checkpoint, weaker, monkeypatch, options):
    """Second models and their wrappers get their states through the rows too."""
    model = headlong.load(checkpoint(), reuse_prefixes=False)
    scheduler, runners = scheduler_of(model), set()
    forward = scheduler._forward

    def audited(batch):
        scores = forward(batch)
        for _, rows in batch:
            runners.add(rows.runner)
            list(rows.states.of(HashChain).run(rows))
        return scores

    def named(value):
        if isinstance(value, list):
            return list(map(named, value))
        return value.replace("SECOND", str(weaker)) if isinstance(value, str) else value

    monkeypatch.setattr(scheduler, "_forward", audited)
    options = {name: named(value) for name, value in options.items()}
    results = model.generate_batch(PROMPTS, max_new_tokens=12, min_new_tokens=12, **options)
    assert [len(result.token_ids) for result in results] == [12] * len(PROMPTS)
    assert len(runners) > 1
    assert not LIVE
