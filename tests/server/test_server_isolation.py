"""One client cannot stall or observe another. The app is called directly, without a socket."""

import asyncio
import json
import threading
from types import SimpleNamespace

import pytest
from support import scheduler_of
from tiny import END

import headlong
from headlong.server import completions, exchange, replies, tenants
from headlong.server.app import build_app
from headlong.server.settings import Settings
from headlong.speculative.draft_models.assistants import Assistants
from headlong.speculative.retrieval.ngrams import NGrams
from headlong.speculative.retrieval.source import CopySource
from headlong.tokenizer import base as tokenizing

# Only a failing test waits so long.
DEADLINE = 30
SECRET = "the password of the safe is one two three four"


async def ask(app, body, headers=None, leaves=None, path="/v1/completions"):
    scope = {
        "type": "http",
        "method": "GET" if body is None else "POST",
        "path": path,
        "query_string": b"",
        "headers": [(name.encode(), value.encode()) for name, value in (headers or {}).items()],
    }
    unread, sent = [{"type": "http.request", "body": json.dumps(body).encode()}], []

    async def receive():
        if unread:
            return unread.pop()
        await (leaves or asyncio.Event()).wait()
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    await asyncio.wait_for(app(scope, receive, send), DEADLINE)
    text = b"".join(message["body"] for message in sent[1:]).decode()
    return SimpleNamespace(status=sent[0]["status"], text=text)


def threads_in(monkeypatch, owner, name):
    threads, original = set(), getattr(owner, name)

    def spied(*arguments, **keywords):
        threads.add(threading.current_thread().name.partition("_")[0])
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, spied)
    return threads


@pytest.mark.parametrize("stream", [False, True])
def test_the_event_loop_neither_parses_nor_tokenises_nor_formats(llama, monkeypatch, stream):
    app = build_app(llama, Settings(name="m"))
    places = [
        (exchange, "parse_body"),
        (completions, "parse_request"),
        (replies, "encode") if stream else (exchange, "encode_reply"),
        (tokenizing, "_encode"),
        (completions.TextReply, "usage"),
        (completions.TextReply, "_choices"),
    ]
    seen = [threads_in(monkeypatch, *place) for place in places]
    body = {"prompt": "the", "prediction": "cat", "logprobs": 2, "draft": "none", "stream": stream}
    assert asyncio.run(ask(app, body | {"stream_options": {"include_usage": True}})).status == 200
    assert seen == [{"headlong-request"}] * len(places)


@pytest.mark.parametrize("draft", ["auto", "copy", "anpd", "aded"])
def test_the_engine_does_not_index_a_prediction(llama, monkeypatch, draft):
    app = build_app(llama, Settings(name="m", options={"draft": draft}))
    indexed, start, count = [], CopySource.__init__, NGrams.count

    def note(tokens):
        indexed.extend([threading.current_thread().name == "headlong-engine"] * tokens)

    monkeypatch.setattr(CopySource, "__init__", lambda *a: note(len(a[2])) or start(*a))
    monkeypatch.setattr(NGrams, "count", lambda *a: note(1) or count(*a))
    body = {"prompt": "the", "prediction": "the cat sat " * 1000, "max_tokens": 2}
    assert asyncio.run(ask(app, body)).status == 200
    assert sum(indexed) < 20 < 1000 < len(indexed)


@pytest.mark.parametrize(
    "heavy",
    [
        {"prompt": "the cat sat " * 25_000, "truncate": True},
        {"prompt": "the cat sat " * 2_000, "truncate": True},
        {"prompt": ["the cat sat " * 100] * 30, "truncate": True},
    ],
    ids=["large", "small", "many"],
)
def test_clients_who_leave_hold_up_nobody_and_their_work_ends(checkpoint, monkeypatch, heavy):
    app = build_app(headlong.load(checkpoint(), context_length=128), Settings(name="m"))
    encode, calls, go_on = tokenizing._encode, [], threading.Event()
    entered = threading.Semaphore(0)

    def slow(tokenizer, text, special):
        if len(text) > 100:
            calls.append(text)
            entered.release()
            assert go_on.wait(DEADLINE)
        return encode(tokenizer, text, special)

    monkeypatch.setattr(tokenizing, "_encode", slow)
    # More than asyncio's own pool has threads for. Of the large bodies, most wait for their turn.
    clients = 40
    reading = 4 if len(json.dumps(heavy)) > 2**16 else clients

    async def scene():
        leaves = asyncio.Event()
        leavers = [asyncio.create_task(ask(app, heavy, leaves=leaves)) for _ in range(clients)]
        for _ in range(reading):
            assert await asyncio.to_thread(entered.acquire, timeout=DEADLINE)
        assert (await ask(app, None, path="/health")).status == 200
        leaves.set()
        assert (await ask(app, {"prompt": "the"})).status == 200
        go_on.set()
        assert {reply.status for reply in await asyncio.gather(*leavers)} == {499}

    try:
        asyncio.run(scene())
    finally:
        go_on.set()
    assert len(calls) == reading


def test_a_huge_prediction_is_counted_in_short_pieces(llama, monkeypatch):
    prediction, lengths, encode = "the cat sat on a mat. " * 86_000, [], tokenizing._encode
    tokens = len(llama._runner.builder.prompts.tokenizer.encode_answer(prediction))
    app = build_app(llama, Settings(name="m"))
    monkeypatch.setattr(
        tokenizing, "_encode", lambda *a, **k: lengths.append(len(a[1])) or encode(*a, **k)
    )
    reply = json.loads(asyncio.run(ask(app, {"prompt": "the", "prediction": prediction})).text)
    assert sum(reply["usage"]["completion_tokens_details"].values()) == tokens
    assert max(lengths) <= 2**15


def test_a_request_with_many_prompts_lets_others_in(llama):
    app = build_app(llama, Settings(name="m", batch_size=2))
    endless = {"max_tokens": 20, "logit_bias": {END: -100}}

    async def scene():
        many = asyncio.create_task(ask(app, {"prompt": ["the cat"] * 200, **endless}))
        while "headlong_running 0.0" in (await ask(app, None, path="/metrics")).text:
            pass
        assert (await ask(app, {"prompt": "the"})).status == 200
        assert not many.done()
        assert len(json.loads((await many).text)["choices"]) == 200

    asyncio.run(scene())


def test_long_prompts_do_not_keep_a_later_request_out_of_the_passes(checkpoint):
    model = headlong.load(checkpoint(), context_length=4096, reuse_prefixes=False)
    build_app(model, Settings(name="m"))
    scheduler, options = scheduler_of(model), {"max_new_tokens": 1, "draft": "none"}
    *long, short = [model._runner.prepare([7] * size, options) for size in [4000] * 17 + [3]]
    for task in (*long, short):
        scheduler.submit(task.job)
    scheduler.step()
    scheduler.step()
    assert short.answer.result


def overlap(app, *clients):
    """For each client in turn: how much of the secret it found cached, and its drafted tokens."""

    async def scene():
        found = []
        for fields, headers in clients:
            body = {"prompt": SECRET, "max_tokens": 30, "logit_bias": {END: -100}, "stream": True}
            body |= {"stream_options": {"include_usage": True, "include_drafts": True}, **fields}
            *lines, _, _ = (await ask(app, body, headers)).text.split("\n\n")
            *events, last = [json.loads(line.removeprefix("data: ")) for line in lines]
            marks = [event["headlong"] for event in events if "headlong" in event]
            drafted = sum(mark["tokens"] for mark in marks if mark["from_draft"])
            cached = last["usage"]["prompt_tokens_details"]["cached_tokens"]
            found.append((cached > 0, drafted > 0))
        return found

    return asyncio.run(scene())


APART, SHARED = (False, False), (True, True)
KEY = {"authorization": "Bearer k"}


def remembering(model, **settings):
    return build_app(model, Settings(name="m", options={"draft": "suffix"}, **settings))


@pytest.mark.parametrize(
    ("local", "fields", "headers", "second"),
    [
        (True, {}, {}, SHARED),
        (False, {}, {}, APART),
        (False, {"user": "ann"}, {}, APART),
        (True, {}, {"x-forwarded-for": "192.0.2.1"}, APART),
    ],
)
def test_without_a_key_only_this_machines_clients_share_text(llama, local, fields, headers, second):
    assert overlap(remembering(llama, local=local), *[(fields, headers)] * 2) == [APART, second]


@pytest.mark.parametrize("field", ["cache_salt", "prompt_cache_key", "safety_identifier", "user"])
def test_a_salt_keeps_the_clients_of_one_key_apart(llama, field):
    app = remembering(llama, local=False, keys=["k", "other"])
    ann, bob, plain = ({field: "ann"}, KEY), ({field: "bob"}, KEY), ({}, KEY)
    stranger = {field: "ann"}, {"authorization": "Bearer other"}
    assert overlap(app, ann, bob, plain, stranger, ann, plain) == [APART] * 4 + [SHARED] * 2


def test_a_salt_in_common_does_not_join_different_users(llama):
    clients = [({"prompt_cache_key": "app", "user": user}, KEY) for user in ("ann", "bob")]
    assert overlap(remembering(llama, keys=["k"]), *clients) == [APART, APART]


def test_many_salts_take_bounded_memory(checkpoint, weaker, monkeypatch):
    monkeypatch.setattr(tenants, "MAX_SALTS", 2)
    monkeypatch.setattr(tenants, "MAX_SEQUENCES", 32)
    model = headlong.load(checkpoint())
    settings = Settings(name="m", options={"draft": f"model:model={weaker}"})
    app, scheduler = build_app(model, settings), scheduler_of(model)
    second = scheduler.target.supplies.of(Assistants).get(str(weaker))

    def held(users):
        overlap(app, *[({"user": str(user), "max_tokens": 4}, {}) for user in users])
        return scheduler.slots.in_use, second.slots.in_use

    assert held(range(40)) == held(range(40, 50))
    recent, forgotten = overlap(app, ({"user": "49"}, {}), ({"user": "40"}, {}))
    assert (recent[0], forgotten[0]) == (True, False)


def test_the_choices_of_a_prompt_prefill_it_once(llama, monkeypatch):
    app = build_app(llama, Settings(name="m", options={"draft": "none"}))
    decoder, rows = scheduler_of(llama).backend.decoder, []
    run = decoder.run
    monkeypatch.setattr(
        decoder, "run", lambda batch: rows.extend(len(one.tokens) for one in batch) or run(batch)
    )
    body = {"prompt": [7] * 300, "n": 4, "temperature": 1, "max_tokens": 1}
    assert len(json.loads(asyncio.run(ask(app, body)).text)["choices"]) == 4
    assert sum(rows) == 300 + 3


def test_a_pass_that_fails_through_no_request_spares_the_queue(llama, monkeypatch):
    app, scheduler = build_app(llama, Settings(name="m", batch_size=1)), scheduler_of(llama)
    run, failed, queued = scheduler.backend.decoder.run, [], threading.Event()
    submit, jobs = scheduler.submit, []

    def counted(job):
        submit(job)
        jobs.append(job)
        if len(jobs) == 2:
            queued.set()

    def fail_once(batch):
        if not failed:
            failed.append(queued.wait(DEADLINE))
            raise RuntimeError
        return run(batch)

    monkeypatch.setattr(scheduler, "submit", counted)
    monkeypatch.setattr(scheduler.backend.decoder, "run", fail_once)

    async def scene():
        return await asyncio.gather(*(ask(app, {"prompt": "the"}) for _ in range(2)))

    assert sorted(reply.status for reply in asyncio.run(scene())) == [200, 500]
    assert failed == [True]
