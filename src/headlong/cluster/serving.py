"""The server's app on Ray Serve, once in each replica."""

import signal
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve

from headlong.cluster.connection import Crew
from headlong.core.errors import HeadlongError
from headlong.server.app import build_app
from headlong.server.settings import Settings

APPLICATION = "headlong"
_FINISHING_SECONDS = 600


def serve_on_ray(
    crew: Crew, settings: Settings, host: str, port: int, announce: Callable[[], None]
) -> None:
    """Until SIGTERM or Ctrl-C. The replicas then finish their requests."""

    def build() -> FastAPI:
        _listen_where_the_node_does()
        return build_app(crew.load(), settings)

    quiet: dict[str, Any] = {"log_level": "ERROR", "enable_access_log": False}
    deployment = serve.deployment(
        serve.ingress(build)(),
        name=APPLICATION,
        num_replicas=crew.size,
        ray_actor_options={"num_cpus": crew.cpus, "num_gpus": crew.gpus},
        # More than a replica takes, so that overload meets its 429 and not a queue of Ray's.
        max_ongoing_requests=4 * (settings.batch_size + settings.queue_size),
        graceful_shutdown_timeout_s=_FINISHING_SECONDS,
        max_constructor_retry_count=1,
        logging_config=quiet,
    )
    stopped = threading.Event()
    serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
    if APPLICATION in serve.status().applications:
        raise HeadlongError(f"This cluster already serves an application named {APPLICATION}.")
    try:
        try:
            serve.run(deployment.bind(), name=APPLICATION, route_prefix="/", logging_config=quiet)
        except (RuntimeError, serve.exceptions.RayServeException) as error:
            cause = str(error).strip().splitlines()[-1].rpartition("HeadlongError: ")[2]
            raise HeadlongError(f"The replicas did not start: {cause}") from None
        signal.signal(signal.SIGTERM, lambda *_: stopped.set())
        announce()
        stopped.wait()
    finally:
        serve.delete(APPLICATION)


def _listen_where_the_node_does() -> None:
    """A replica opens a port for other replicas on every interface, even in a local cluster.

    That port asks for no key, and Ray has no setting for it.
    """
    replica: Any = import_module("ray.serve._private.replica")
    if add_port := getattr(replica, "add_port_to_grpc_server", None):
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        own = f"[{host}]" if ":" in host else host
        replica.add_port_to_grpc_server = lambda server, address: add_port(
            server, address.replace("[::]", own)
        )
