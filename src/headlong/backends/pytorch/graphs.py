"""Calls that are recorded as CUDA graphs, and replayed.

transformers takes several times as long to launch a pass's kernels as a GPU takes to run them. A
graph launches them all at once, but only on tensors of the same shapes at the same addresses.
"""

import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from headlong.backends.pytorch.devices import is_out_of_memory
from headlong.backends.pytorch.network import Network
from headlong.backends.pytorch.objects import fingerprint, is_stock

# Calls of further shapes run without a graph.
_MOST_GRAPHS = 96
# CUDA's random generator serves one recording at a time.
_recording = threading.Lock()


def can_record(network: Network) -> bool:
    return network.device.type == "cuda" and os.environ.get("HEADLONG_CUDA_GRAPHS") != "0"


class Recorder:
    """Its graphs share their working memory, so they must run one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """The default stream cannot be recorded."""
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        try:
            with _recording, torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        return graph.replay

    @contextmanager
    def refusing_waits(self) -> Iterator[None]:
        """A model that asks the GPU for a value, as to choose its experts, raises an error."""
        usual = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # PyTorch calls this a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(usual)


class _Graph(NamedTuple):
    inputs: list[torch.Tensor]
    replay: Callable[[], object]
    output: torch.Tensor


class Graphs:
    def __init__(self, network: Network) -> None:
        # Until the trial at load is over, a model is checked before it is recorded.
        self.on_trial = True
        self._network = network
        self._graphs: dict[Hashable, _Graph] = {}
        self._marks: Hashable = None
        self._recordable = False
        self._weights: list[torch.Tensor] = []
        self._addresses: list[int] = []
        self._read_model()

    def __len__(self) -> int:
        return len(self._graphs)

    def forget(self) -> None:
        self._graphs.clear()
        self._outputs: dict[Hashable, torch.Tensor] = {}
        self._recorder = Recorder(self._network.device)

    def notice_changes(self) -> None:
        """For the start of a request: a graph knows nothing of new hooks or layers."""
        if self._network.is_borrowed:
            self._read_model()

    def replay(
        self, name: Hashable, function: Callable[..., torch.Tensor], *inputs: torch.Tensor
    ) -> torch.Tensor | None:
        """`function(*inputs)`, which the next replay overwrites; or None if it has no graph.

        `name` and the shapes of the inputs must settle all that the function does in Python.
        """
        if [tensor.data_ptr() for tensor in self._weights] != self._addresses:
            self._read_model()
        if not self._recordable or torch.is_autocast_enabled(self._network.device.type):
            return None
        key = name, *(tensor.shape for tensor in inputs)
        if (graph := self._graphs.get(key)) is None:
            if len(self._graphs) >= _MOST_GRAPHS:
                return None
            try:
                graph = self._graphs[key] = self._record(function, inputs)
            except RuntimeError as error:
                if self.on_trial or is_out_of_memory(error):
                    raise
                # The model does something else at this size. Without a graph it may still work.
                self._recordable = False
                return None
        for fixed, tensor in zip(graph.inputs, inputs, strict=True):
            fixed.copy_(tensor)
        graph.replay()
        return graph.output

    def _read_model(self) -> None:
        model = self._network.model
        if (marks := fingerprint(model, with_values=False)) != self._marks:
            self._marks, self._recordable = marks, is_stock(model)
            self._weights = [*model.parameters(), *model.buffers()] if self._recordable else []
            self._addresses = [tensor.data_ptr() for tensor in self._weights]
            self.forget()

    def _record(
        self, function: Callable[..., torch.Tensor], inputs: tuple[torch.Tensor, ...]
    ) -> _Graph:
        recorder = self._recorder
        # Tensors from a caller's inference mode could not be written outside of it.
        with torch.inference_mode(False), torch.no_grad():
            fixed = [tensor.to(self._network.device, copy=True) for tensor in inputs]
            with recorder.aside():
                # The first call loads kernels and sets up libraries, which cannot be recorded.
                first = function(*fixed)
                if self.on_trial:
                    with recorder.refusing_waits():
                        function(*fixed)
                output = self._outputs.setdefault((first.shape, first.dtype), first)
                replay = recorder.record(lambda: output.copy_(function(*fixed)))
        return _Graph(fixed, replay, output)
