"""Serves an app from this process, until it is told to stop."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from headlong.core.errors import HeadlongError
from headlong.server import workers
from headlong.server.settings import CLIENT_TIMEOUT_SECONDS

# Longer than clients keep an idle connection, so that they never write to one as it closes.
_KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port that is taken is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "that is no host name"
        raise HeadlongError(f"Cannot listen on {host}, port {port}: {cause}.") from None
    return listener


class Connection(HttpToolsProtocol):
    """Drops a client that has stopped reading, or whose leaving could not be seen.

    uvicorn only closes a connection, which then waits without end to send what it has buffered.
    """

    _stall: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # So that writing is paused whenever anything is buffered.
        transport.set_write_buffer_limits(0)

    def on_message_begin(self) -> None:
        # uvicorn tells only a connection's newest request of a disconnect. For an exception here,
        # it answers 400 and closes. RFC 9112 advises clients against pipelining after a POST.
        if self.cycle and not self.cycle.response_complete and self.scope["method"] == "POST":
            raise ValueError("A request came before the answer to a POST.")
        super().on_message_begin()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_for_stall()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_waiting()

    def _watch_for_stall(self) -> None:
        unread = self.transport.get_write_buffer_size()

        def check() -> None:
            if self.transport.get_write_buffer_size() < unread:
                self._watch_for_stall()
            else:
                self.transport.abort()

        self._stall = self.loop.call_later(CLIENT_TIMEOUT_SECONDS, check)

    def _stop_waiting(self) -> None:
        if self._stall:
            self._stall.cancel()


def run(
    app: FastAPI, listener: socket.socket, announce: Callable[[], None], shutdown_timeout: int
) -> None:
    """After SIGTERM or Ctrl-C it takes no new request, and gives those that it has time to end."""
    config = uvicorn.Config(
        app,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        http=Connection,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=shutdown_timeout,
    )
    server = uvicorn.Server(config)
    # Once it has finished, uvicorn raises the signal again, for the handler that it found.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    announce()
    status = 128 + signal.SIGINT
    try:
        server.run([listener])
        status = 0
    finally:
        if workers.any_running():
            # Python would wait for a thread that cannot be stopped, such as a grammar's compiler.
            os._exit(status)
