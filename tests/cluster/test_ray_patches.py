"""A Ray that we cannot keep on loopback is refused. No test here starts a cluster."""

import os
import tomllib
from importlib.metadata import version
from pathlib import Path
from unittest.mock import Mock

import pytest
import ray
from ray import serve
from ray._private.node import Node
from ray.serve._private import replica

from headlong import HeadlongError
from headlong.cluster import serving
from headlong.cluster.connection import connected
from headlong.cluster.patching import TESTED_RAY


@pytest.fixture(autouse=True)
def _no_cluster(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(ray, "init", Mock())
    monkeypatch.setattr(serve, "start", Mock())
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")


def test_the_lowest_ray_that_we_allow_is_the_one_tested():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["ray"] == [f"ray[data,serve]>={TESTED_RAY}"]
    assert version("ray") == f"{TESTED_RAY}.0"


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.delattr(replica, "add_port_to_grpc_server"),
        lambda patch: patch.delattr(replica, "Replica"),
        lambda patch: patch.setattr(replica.Replica, "_on_initialized", lambda self: None),
    ],
    ids=["gone", "moved", "unused"],
)
def test_replicas_do_not_start_without_the_function_that_we_patch(monkeypatch, change):
    change(monkeypatch)
    with pytest.raises(HeadlongError, match=f"every interface.*Install Ray {TESTED_RAY}"):
        serving.serve_on_ray(Mock(), Mock(), "127.0.0.1", 0, Mock())
    serve.start.assert_not_called()
    with pytest.raises(HeadlongError, match="every interface"):
        serving._listen_where_the_node_does()


@pytest.mark.parametrize("address", ["[::]:0", "0.0.0.0:0", ":0"])
def test_a_replica_listens_on_its_nodes_address_whichever_ray_asks_for(monkeypatch, address):
    monkeypatch.setattr(replica, "add_port_to_grpc_server", lambda server, address: address)
    serving._listen_where_the_node_does()
    assert replica.add_port_to_grpc_server(None, address) == "127.0.0.1:0"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda patch: patch.delattr(Node, "start_api_server"), "dashboard"),
        (lambda patch: patch.setattr(Node, "start_head_processes", lambda _: None), "dashboard"),
        (
            lambda patch: patch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1"),
            "on loopback",
        ),
    ],
    ids=["gone", "unused", "elsewhere"],
)
def test_a_local_cluster_does_not_start_unless_it_stays_local(monkeypatch, change, cause):
    change(monkeypatch)
    with pytest.raises(HeadlongError, match=cause), connected("local"):
        pass
    ray.init.assert_not_called()


@pytest.mark.parametrize("name", ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_SERVE_ENABLE_HA_PROXY"])
def test_the_environment_cannot_open_a_local_cluster(name):
    os.environ[name] = "1"
    with connected("local"):
        assert os.environ[name] == "0"
