"""Clients that stop reading, and the end of the process."""

import asyncio
import json
import signal
import socket

import pytest
import uvicorn
from servers import serving
from tiny import END

from headlong.server import process


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_the_server_ends_although_clients_neither_read_nor_send(checkpoint, stop):
    endless = {"prompt": "the", "max_tokens": 10**5, "logit_bias": {END: -100}, "logprobs": 20}
    flags = ["--context-length", 200_000, "--token-limit", 10**5, "--shutdown-timeout", 1]
    with serving(checkpoint(), *flags) as server:
        bodies = [endless | {"stream": True, "n": 16}] * 2 + [endless]
        *stalled, waiting = [server.begin("/v1/completions", json.dumps(body)) for body in bodies]
        unsent = server.begin("/v1/completions", b"{", {"Content-Length": "100"})
        server.await_metric("running", 3)
        server.process.send_signal(stop)
        assert server.process.wait(60) == (0 if stop == signal.SIGTERM else 130)
        assert "Traceback" not in server.process.stderr.read()
        response = waiting.getresponse()
        assert response.status == 503
        assert "was stopped" in json.load(response)["error"]["message"]
        for client in (*stalled, waiting, unsent):
            client.close()


def test_a_second_request_on_the_connection_does_not_hide_that_the_client_left(checkpoint):
    endless = {"prompt": "the", "max_tokens": 10**5, "logit_bias": {END: -100}}
    with serving(checkpoint(), "--context-length", 200_000, "--token-limit", 10**5) as server:
        client = server.begin("/v1/completions", json.dumps(endless))
        server.await_metric("running", 1)
        client.sock.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        client.close()
        server.await_metric("running", 0)
        assert server.metric("generated_tokens_total") == 0


def test_a_connection_that_is_not_read_is_dropped(monkeypatch):
    monkeypatch.setattr(process, "CLIENT_TIMEOUT_SECONDS", 0.05)

    async def scene(listener, client):
        answered = asyncio.Event()

        async def app(scope, receive, send):
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": bytes(2**25)})
            answered.set()

        config = uvicorn.Config(app, http=process.Connection, lifespan="off", log_config=None)
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await answered.wait()
        # It has no limit of its own, so it ends only once the connection has gone.
        server.should_exit = True
        await serving

    with (
        process.bind("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()) as client,
    ):
        asyncio.run(asyncio.wait_for(scene(listener, client), 60))
