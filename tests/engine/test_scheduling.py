"""Batches, prefix reuse, threads, forks and interruptions."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import answer_of, scheduler_of
from tiny import VOCABULARY

import headlong

OPTIONS = {"max_new_tokens": 20, "min_new_tokens": 20, "logprobs": 1}
PROMPTS = [f"the cat sat on the mat {'one two ' * count}{count}" for count in range(12)]


@pytest.fixture
def alone(checkpoint):
    model = headlong.load(checkpoint(), reuse_prefixes=False)
    return lambda prompt: answer_of(model.generate(prompt, draft="none", **OPTIONS))


def spy_on_passes(model, monkeypatch, before=lambda passes: None):
    decoder, passes = scheduler_of(model).backend.decoder, []
    run = decoder.run

    def spied(batch):
        passes.append([len(rows.tokens) for rows in batch])
        before(passes)
        return run(batch)

    monkeypatch.setattr(decoder, "run", spied)
    return passes


@pytest.mark.parametrize("batch_size", [1, 5, 32])
def test_a_batch_shares_passes_and_keeps_its_order(llama, alone, batch_size, monkeypatch):
    passes = spy_on_passes(llama, monkeypatch)
    results = llama.generate_batch(iter(PROMPTS), batch_size=batch_size, **OPTIONS)
    assert [answer_of(result) for result in results] == [alone(prompt) for prompt in PROMPTS]
    assert max(map(len, passes)) == min(batch_size, len(PROMPTS))
    assert llama.generate_batch([]) == []


def test_each_prompt_can_have_its_own_prediction(t5):
    prompts = [
        f"translate English to German: {text}"
        for text in ("Good morning, my dear friend.", "Thank you.")
    ]
    plain = t5.generate_batch(prompts, draft="none")
    first, second = t5.generate_batch(prompts, predictions=[plain[0].text, None], draft="iad")
    assert (first.text, first.stats.passes) == (plain[0].text, 1)
    assert (second.text, second.stats.accepted_prediction_tokens) == (plain[1].text, 0)


def test_requests_wait_for_memory(llama, alone, monkeypatch):
    scheduler_of(llama).slot_budget = 70
    passes = spy_on_passes(llama, monkeypatch)
    results = llama.generate_batch(PROMPTS, **OPTIONS)
    assert [answer_of(result) for result in results] == [alone(prompt) for prompt in PROMPTS]
    assert max(map(len, passes)) == 2


def test_a_prefix_is_reused_and_changes_nothing(llama, alone):
    first = list(range(10, 60))
    answer = llama.generate(first, **OPTIONS).token_ids
    for prompt, reused in [
        (first, 49),
        ([*first[:30], 7], 30),
        ([*first, *answer, 9], 69),
        ([3], 0),
    ]:
        result = llama.generate(prompt, **OPTIONS)
        assert (answer_of(result), result.stats.reused_tokens) == (alone(prompt), reused)


def test_a_long_prompt_is_read_in_pieces(llama, monkeypatch):
    from support import chain_logits

    prompt = [token * 7 % VOCABULARY for token in range(1300)]
    expected = chain_logits(llama, [], prompt)[-1].argmax()
    passes = spy_on_passes(llama, monkeypatch)
    result = llama.generate(prompt, max_new_tokens=1)
    assert (result.token_ids, result.stats.passes) == ([expected], 3)
    assert passes == [[512], [512], [276]]


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_every_slot_is_given_back(checkpoint, kind):
    model = headlong.load(checkpoint(kind), reuse_prefixes=False)
    stream = model.stream(PROMPTS[3], max_new_tokens=500, min_new_tokens=500)
    next(stream)
    assert scheduler_of(model).slots.in_use > 0
    del stream
    model.generate_batch(PROMPTS, draft="copy", **OPTIONS)
    assert scheduler_of(model).slots.in_use == 0


def test_kept_prefixes_are_bounded(llama):
    for first in range(2, 200):
        llama.generate([first] * 10, max_new_tokens=1)
    assert scheduler_of(llama).slots.in_use == 32 * 10


def test_streams_may_be_interleaved(llama, alone):
    paused = llama.stream(PROMPTS[0], **OPTIONS)
    chunks = [next(paused)]
    assert answer_of(llama.generate(PROMPTS[1], **OPTIONS)) == alone(PROMPTS[1])
    chunks += paused
    assert answer_of(chunks[-1].result) == alone(PROMPTS[0])
    assert "".join(chunk.text for chunk in chunks) == chunks[-1].result.text
    assert all(chunk.result is None for chunk in chunks[:-1])


def test_threads_share_one_model(llama, alone):
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda prompt: llama.generate(prompt, **OPTIONS), PROMPTS * 3))
    assert [answer_of(result) for result in results] == [alone(prompt) for prompt in PROMPTS] * 3


def test_one_request_s_failure_spares_the_others(llama, alone):
    healthy = llama.stream(PROMPTS[0], **OPTIONS)
    next(healthy)
    with pytest.raises(headlong.HeadlongError, match="ban every token"):
        llama.generate("the", suppress_tokens=list(range(VOCABULARY)))
    assert answer_of(list(healthy)[-1].result) == alone(PROMPTS[0])


@pytest.mark.parametrize(
    ("fault", "seen"),
    [(KeyboardInterrupt, KeyboardInterrupt), (MemoryError, headlong.HeadlongError)],
)
def test_a_model_works_on_after_a_broken_pass(llama, alone, monkeypatch, fault, seen):
    def fail_once(passes):
        if len(passes) == 3:
            raise fault

    spy_on_passes(llama, monkeypatch, fail_once)
    with pytest.raises(seen):
        llama.generate_batch(PROMPTS, **OPTIONS)
    assert answer_of(llama.generate(PROMPTS[2], **OPTIONS)) == alone(PROMPTS[2])


def test_a_pass_that_runs_out_of_memory_fails_only_its_largest_request(llama, alone, monkeypatch):
    def fail_once(passes):
        if len(passes) == 1:
            raise MemoryError

    spy_on_passes(llama, monkeypatch, fail_once)
    tasks = [llama._runner.prepare(prompt, OPTIONS) for prompt in ([5] * 200, PROMPTS[0])]
    large, small = llama._runner.in_order(tasks, 2)
    assert "Out of memory" in str(large)
    assert answer_of(small) == alone(PROMPTS[0])


def test_an_interrupted_call_spares_an_open_stream(llama, alone, monkeypatch):
    def interrupt(passes):
        if len(passes) == 3:
            raise TimeoutError

    spy_on_passes(llama, monkeypatch, interrupt)
    paused = llama.stream(PROMPTS[0], draft="none", **OPTIONS)
    next(paused)
    with pytest.raises(TimeoutError):
        llama.generate(PROMPTS[1], **OPTIONS)
    assert answer_of(list(paused)[-1].result) == alone(PROMPTS[0])


def test_the_interpreter_exits_while_a_daemon_thread_generates(checkpoint):
    program = """if True:
        import sys, threading, time, headlong
        model = headlong.load(sys.argv[1])
        def work():
            while True:
                model.generate([5] * 400, max_new_tokens=500)
        threading.Thread(target=work, daemon=True).start()
        time.sleep(0.3)
    """
    done = subprocess.run([sys.executable, "-c", program, checkpoint()], check=False, timeout=60)
    assert done.returncode == 0


def in_a_child(work):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=lambda: sender.send(work()))
    child.start()
    try:
        assert receiver.poll(60), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux")  # noqa: PTH112
def test_a_forked_child_starts_threads_of_its_own(checkpoint, alone):
    model, stop = headlong.load(checkpoint(), threads=3), threading.Event()

    def keep_busy():
        while not stop.is_set():
            model.generate(PROMPTS[5], **OPTIONS)

    def work():
        answer = answer_of(model.generate(PROMPTS[0], **OPTIONS))
        return answer, len(os.listdir("/proc/self/task"))  # noqa: PTH208

    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        for _ in range(4):
            answer, threads = in_a_child(work)
            assert answer == alone(PROMPTS[0])
            assert threads >= 3
    finally:
        stop.set()
        busy.join()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_many_threads_on_one_core(checkpoint, alone):
    def work():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        return answer_of(headlong.load(checkpoint(), threads=16).generate(PROMPTS[9], **OPTIONS))

    assert in_a_child(work) == alone(PROMPTS[9])


def submitted(model, *lengths):
    options = [{"max_new_tokens": n, "min_new_tokens": n, "draft": "none"} for n in lengths]
    jobs = [model._runner.prepare([7], one).job for one in options]
    for job in jobs:
        scheduler_of(model).submit(job)
    return jobs


def test_the_queue_fills_the_batch_in_order_and_drops_the_cancelled(llama):
    scheduler = scheduler_of(llama)
    scheduler.max_requests = 2
    short, long, third, gone, last = submitted(llama, 2, 9, 9, 9, 9)
    gone.cancelled = True
    scheduler.step()
    assert (scheduler.running, list(scheduler.waiting)) == ([short, long], [third, last])
    assert gone.done
    scheduler.step()
    scheduler.step()
    assert (scheduler.running, list(scheduler.waiting)) == ([long, third], [last])


def test_a_job_that_may_not_start_holds_up_nobody(llama):
    scheduler = scheduler_of(llama)
    scheduler.max_requests = 1
    held, other = submitted(llama, 1, 3)
    held.may_start = lambda: other.done
    scheduler.step()
    assert scheduler.running == [other]
    scheduler.run_until(lambda: held.done)
    assert held.error is None


def test_only_so_many_small_requests_overtake_one_that_waits_for_slots(llama):
    scheduler = scheduler_of(llama)
    scheduler.slot_budget = 100
    first, large, *small = submitted(llama, 50, 90, *[1] * 70)
    scheduler.run_until(lambda: first.done)
    assert list(scheduler.waiting) == [large, *small[64:]]
    scheduler.run_until(lambda: large.done and small[-1].done)


def test_a_request_that_waits_for_slots_keeps_its_place_in_the_batch(llama):
    scheduler = scheduler_of(llama)
    scheduler.slot_budget, scheduler.max_requests = 100, 2
    first, large, *small = submitted(llama, 50, 90, *[1] * 5)
    scheduler.run_until(lambda: first.done)
    assert list(scheduler.waiting) == [large, *small]
    scheduler.run_until(lambda: large.done and small[-1].done)
