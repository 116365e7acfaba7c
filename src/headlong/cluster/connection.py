"""Joins a Ray cluster, or starts one that only this machine can reach."""

import ipaddress
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

from headlong.api.loading import load
from headlong.api.model import Model
from headlong.backends.machine import usable_cores
from headlong.cluster.patching import patchable, unsafe_ray
from headlong.core.errors import HeadlongError, first_line, missing_extra

LOCAL = "local"

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray tries an address that does not answer for a quarter of an hour.
    "RAY_NUM_REDIS_GET_RETRIES": "2",
    "RAY_py_gcs_connect_timeout_s": "5",
}
_LOOPBACK = {
    # Despite its name, this makes Ray listen on loopback alone, on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # With these, Ray Serve opens further ports, whatever host it was given.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
}
_NODE = "ray._private.node.Node"
# More threads than this gain less than another worker does.
_MAX_THREADS = 16


@contextmanager
def connected(address: str) -> Iterator[None]:
    if find_spec("ray") is None:
        raise missing_extra("ray", "--ray")
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if address == LOCAL:
        os.environ.update(_LOOPBACK)
    import ray

    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == LOCAL:
            own = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
            if not ipaddress.ip_address(own).is_loopback:
                raise unsafe_ray("keep a local cluster on loopback")
            # Even with the dashboard and the statistics off, this process would ask the clouds'
            # metadata services where it runs. It has no other job.
            start = f"{_NODE}.start_api_server"
            patchable(start, f"{_NODE}.start_head_processes", "turn off the dashboard's process")
            with mock.patch(start):
                ray.init(LOCAL, num_cpus=usable_cores(), include_dashboard=False, **quiet)
        else:
            ray.init(address, **quiet)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise HeadlongError(f"Cannot use Ray at {address}: {first_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


@dataclass(frozen=True)
class WorkerResources:
    """How many workers the cluster has room for, and what each of them takes and loads."""

    size: int
    cpus: int
    gpus: int
    model: str
    loading: dict[str, Any]
    # The command's working directory, for relative paths.
    folder: Path

    def load(self) -> Model:
        """This runs in a worker."""
        with suppress(OSError):
            os.chdir(self.folder)
        # Ray counts hyperthreads as CPUs.
        keywords: dict[str, Any] = {"threads": min(self.cpus, usable_cores())}
        keywords |= self.loading
        # A GPU that Ray has not set aside for this worker is somebody else's.
        if not self.gpus and keywords.get("device", "auto") == "auto":
            keywords["device"] = "cpu"
        return load(self.model, **keywords)


def plan_workers(model: str, loading: dict[str, Any], size: int | None = None) -> WorkerResources:
    """By default a worker takes a whole machine, so that each holds the model only once."""
    import ray

    gpus = int(str(loading.get("device")).startswith("cuda") or loading.get("backend") == "triton")
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    # For each machine that can run a worker: its CPUs, and how many workers it has GPUs for.
    capacities = [
        (int(node["CPU"]), int(node.get("GPU", 0) if gpus else node["CPU"]))
        for node in nodes
        if node.get("CPU", 0) >= 1 and node.get("GPU", 0) >= gpus
    ]
    if not capacities:
        raise HeadlongError(f"The Ray cluster has no machine with {'a GPU' if gpus else 'a CPU'}.")
    sharing = -(-size // len(capacities)) if size else 1
    share = min(count // max(sharing, most * gpus) for count, most in capacities)
    cpus = loading.get("threads") or max(1, min(share, _MAX_THREADS))
    fitting = sum(min(count // cpus, most) for count, most in capacities)
    if fitting < (size or 1):
        raise HeadlongError(
            f"The Ray cluster has room for {fitting} workers with {cpus} threads, not {size or 1}."
        )
    return WorkerResources(size or fitting, cpus, gpus, model, loading, Path.cwd())
