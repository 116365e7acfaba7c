"""The server's app on Ray Serve, once in each replica."""

import signal
import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve

from headlong.cluster.connection import WorkerResources
from headlong.cluster.patching import patchable
from headlong.core.errors import HeadlongError
from headlong.server.app import build_app
from headlong.server.rates import TokenBuckets
from headlong.server.settings import Settings

APPLICATION = "headlong"
_REPLICA = "ray.serve._private.replica"


def serve_on_ray(
    workers: WorkerResources, settings: Settings, host: str, port: int, announce: Callable[[], None]
) -> None:
    """Until SIGTERM or Ctrl-C. The replicas then get time to finish their requests."""
    # Each replica checks its own Ray again, but by then the deployment has begun.
    _replicas_add_port()

    # The replicas share one count, so that a key's rate does not grow with their number.
    buckets: Any = settings.rate_limit and ray.remote(num_cpus=0)(TokenBuckets).remote(
        settings.rate_limit
    )

    def build() -> FastAPI:
        _listen_where_the_node_does()
        return build_app(workers.load(), settings, buckets.take.remote if buckets else None)

    quiet: dict[str, Any] = {"log_level": "ERROR", "enable_access_log": False}
    deployment = serve.deployment(
        serve.ingress(build)(),
        name=APPLICATION,
        num_replicas=workers.size,
        ray_actor_options={"num_cpus": workers.cpus, "num_gpus": workers.gpus},
        # More than a replica takes, so that overload meets its 429 and not a queue of Ray's.
        max_ongoing_requests=4 * (settings.batch_size + settings.queue_size),
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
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
        # Ray's own wait would fail after a minute, whatever time the replicas were given.
        serve.delete(APPLICATION, _blocking=False)
        while APPLICATION in serve.status().applications:
            time.sleep(0.1)


def _listen_where_the_node_does() -> None:
    """A replica opens a port for other replicas on every interface, even in a local cluster.

    That port asks for no key, and Ray has no setting for it.
    """
    add_port = _replicas_add_port()
    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    own = f"[{host}]" if ":" in host else host
    replica: Any = import_module(_REPLICA)
    replica.add_port_to_grpc_server = lambda server, address: add_port(
        server, f"{own}:{address.rpartition(':')[2]}"
    )


def _replicas_add_port() -> Any:
    return patchable(
        f"{_REPLICA}.add_port_to_grpc_server",
        f"{_REPLICA}.Replica._on_initialized",
        "keep the replicas from listening on every interface",
    )
