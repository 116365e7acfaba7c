"""Capturing, on a driver that only keeps the books."""

import gc

import pytest

from headlong.backends.triton import graphs

STREAM, GRAPH, EXECUTABLE = (2**40 + number for number in range(3))


class Driver:
    def __init__(self):
        self.calls, self.failing = [], {}

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append((name, *(getattr(one, "value", None) for one in arguments)))
            if isinstance(fault := self.failing.get(name, 0), BaseException):
                raise fault
            results = {
                "cuStreamEndCapture": (1, GRAPH),
                "cuGraphInstantiateWithFlags": (0, EXECUTABLE),
                "cuGetErrorString": (1, b"out of memory"),
            }
            if name in results and not fault:
                arguments[results[name][0]]._obj.value = results[name][1]
            return fault

        return call


@pytest.fixture
def driver(monkeypatch):
    gc.collect()
    monkeypatch.setattr(graphs, "_driver", lambda driver=Driver(): driver)  # noqa: B008
    return graphs._driver()


def test_a_graph_is_recorded_replayed_and_freed(driver):
    graph = graphs.CudaGraph(STREAM, lambda: driver.calls.append("kernels"))
    graph.replay()
    del graph
    assert driver.calls == [
        ("cuStreamBeginCapture_v2", STREAM, 2),
        "kernels",
        ("cuStreamEndCapture", STREAM, None),
        ("cuGraphInstantiateWithFlags", None, GRAPH, 0),
        ("cuGraphDestroy", GRAPH),
        ("cuGraphLaunch", EXECUTABLE, STREAM),
        ("cuGraphExecDestroy", EXECUTABLE),
    ]


@pytest.mark.parametrize("name", ["cuStreamBeginCapture_v2", "kernels"])
def test_an_interrupt_leaves_no_stream_capturing(driver, name):
    driver.failing[name] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        graphs.CudaGraph(STREAM, driver.kernels)
    assert [call[0] for call in driver.calls[-2:]] == ["cuStreamEndCapture", "cuGraphDestroy"]


@pytest.mark.parametrize("name", ["cuStreamEndCapture", "cuGraphInstantiateWithFlags"])
def test_the_drivers_error_is_told(driver, name):
    driver.failing[name] = 2
    with pytest.raises(RuntimeError, match="CUDA error 2: out of memory"):
        graphs.CudaGraph(STREAM, driver.kernels)
