"""Serves an app from this process, until it is told to stop."""

import signal
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from headlong.core.errors import HeadlongError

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


def run(app: FastAPI, listener: socket.socket, announce: Callable[[], None]) -> None:
    """After SIGTERM or Ctrl-C it takes no new request, and finishes those that it has."""
    config = uvicorn.Config(
        app,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = uvicorn.Server(config)
    # Once it has finished, uvicorn raises the signal again, for the handler that it found.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    announce()
    server.run([listener])
