"""These tests run in Triton's interpreter, and under `make test-gpu` on the GPU."""

import functools
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from environment import ON_GPU

import headlong

collect_ignore_glob = [] if find_spec("triton") else ["*"]


@pytest.fixture(autouse=True)
def _strict():
    if ON_GPU:
        yield
        return
    from interpreter import strictly

    with strictly():
        yield


@pytest.fixture
def executor():
    from headlong.backends.triton.executor import TritonExecutor

    return TritonExecutor(torch.device("cuda:0" if ON_GPU else "cpu"))


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)


@pytest.fixture
def on_triton():
    return functools.partial(headlong.load, backend="triton", device="cuda" if ON_GPU else "cpu")
