"""Each key's share of the queue, the batch and the passes; its rate; and other sites' pages."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from servers import serving
from support import scheduler_of
from test_server_guards import COMPLETE, ENDLESS, ROOMY

import headlong
from headlong import HeadlongError
from headlong.server import rates
from headlong.server.app import build_app
from headlong.server.settings import Settings

SITE = "http://localhost:5173"


def test_a_key_that_fills_the_server_keeps_no_other_out(checkpoint):
    with serving(checkpoint(), *ROOMY, "--batch-size", 2, "--queue-size", 2, keys="ab") as server:
        held = [server.begin(COMPLETE, json.dumps(ENDLESS)) for _ in range(4)]
        server.await_metric("queue_length", 2)
        server.await_metric("running", 2)
        short = json.dumps({"prompt": "the"})
        assert server.ask(COMPLETE, short)[0] == 429
        assert server.ask(COMPLETE, short, {"Authorization": "Bearer b"})[0] == 200
        for connection in held:
            connection.close()


def passes_of(checkpoint, batch_size, *owners):
    """The rows that each owner had in each of 20 passes. An owner is a list of prompts' sizes."""
    model = headlong.load(checkpoint(), context_length=4096, reuse_prefixes=False)
    build_app(model, Settings(name="m", batch_size=batch_size))
    scheduler, passes = scheduler_of(model), []
    options = {"max_new_tokens": 99, "min_new_tokens": 99, "draft": "none"}
    for owner, sizes in enumerate(owners):
        for size in sizes:
            job = model._runner.prepare([7] * size, options).job
            job.owner = owner
            scheduler.submit(job)
    run = scheduler._run

    def counted(batch):
        passes.append(
            [sum(len(r.tokens) for job, r in batch if job.owner == at) for at in range(len(owners))]
        )
        run(batch)

    scheduler._run = counted
    for _ in range(20):
        scheduler.step()
    return passes


def test_one_keys_prefills_do_not_lengthen_anothers_passes(checkpoint):
    assert passes_of(checkpoint, 32, [4000] * 20, [1]) == [[64, 1]] * 20
    assert passes_of(checkpoint, 32, [4000] * 20) == [[1024]] * 20


def test_keys_divide_the_batch_and_leave_no_place_empty(checkpoint):
    assert passes_of(checkpoint, 6, [1] * 30, [1] * 30) == [[3, 3]] * 20
    assert passes_of(checkpoint, 6, [1] * 30, [1]) == [[5, 1]] * 20


def test_a_bucket_refills_steadily(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(rates, "time", clock)
    buckets = rates.TokenBuckets(3)

    def waits(now, key, count):
        clock.monotonic = lambda: now
        return [asyncio.run(buckets.take(key)) for _ in range(count)]

    assert waits(0, 0, 5) == [0, 0, 0, 20, 20]
    assert waits(0, 1, 1) == [0]
    assert waits(25, 0, 2) == [0, 15]
    assert waits(9999, 0, 4) == [0, 0, 0, 20]


def test_the_rate_limit_and_cors(checkpoint):
    with serving(checkpoint(), "--rate-limit", 2, "--cors-origin", SITE, keys="ab") as server:
        page, body = {"Origin": SITE, "Content-Type": "application/json"}, '{"prompt": "a"}'
        replies = [server.ask(COMPLETE, body, page) for _ in range(3)]
        assert [status for status, _, _ in replies] == [200, 200, 429]
        assert {headers["Access-Control-Allow-Origin"] for _, headers, _ in replies} == {SITE}
        assert 0 < int(replies[-1][1]["Retry-After"]) <= 30
        assert server.ask("/v1/models")[0] == 200
        status, headers, _ = server.ask(
            COMPLETE, body, page | {"Origin": "http://localhost:1", "Authorization": "Bearer b"}
        )
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, None)
        for origin, expected in ((SITE, 200), ("http://localhost:1", 400)):
            asked = {
                "Access-Control-Request-Method": "POST",
                "Access-Control-Request-Headers": "x-api-key",
            }
            connection = server.begin("/health")
            connection.getresponse().read()
            connection.request("OPTIONS", COMPLETE, headers=asked | {"Origin": origin})
            assert connection.getresponse().status == expected
            connection.close()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"cors_origins": ["*"]}, "needs --api-key"),
        ({"cors_origins": [f"{SITE}/"]}, "no path"),
        ({"cors_origins": ["null"]}, "like https"),
        ({"rate_limit": 0}, "at least 1"),
    ],
)
def test_unsafe_settings_are_refused(fields, cause):
    with pytest.raises(HeadlongError, match=cause):
        Settings(name="m", **fields)
