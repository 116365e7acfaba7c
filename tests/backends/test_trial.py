"""A sound back end passes the trial, whatever the model. `triton/test_choosing.py` fails it."""

from dataclasses import replace

import masked
import numpy as np
import pytest
import tiny
from backends import numpy_executor
from backends.numpy_executor import NumpyExecutor

from headlong.backends import trial
from headlong.backends.abridged import abridged
from headlong.backends.assembly import assemble
from headlong.backends.native.executor import NativeExecutor
from headlong.checkpoint.files import locate, model_config
from headlong.checkpoint.weights import Weights
from headlong.models import find_architecture
from headlong.models import operations as op

DIFFUSION = ["llada", "dream", "block"]


def architecture_of(folder):
    config = model_config(files := locate(folder, None))
    return find_architecture(config)(config, Weights.read(files))


@pytest.mark.parametrize("kind", [*tiny.KINDS, *masked.GAP_KINDS, *DIFFUSION])
def test_the_native_engine_passes(kind, checkpoint, tmp_path):
    if kind in masked.GAP_KINDS:
        masked.save_gap_filler(tmp_path, kind)
    elif kind in DIFFUSION:
        masked.save_masked(tmp_path, kind)
    architecture = architecture_of(checkpoint(kind) if kind in tiny.KINDS else tmp_path)
    native = NativeExecutor(1)
    backend = assemble(native, architecture, "full")
    assert trial.computes_alike([native, NumpyExecutor()], architecture, "full")
    assert trial.is_batch_invariant(backend, architecture.context_length)
    assert trial.selects_as_the_host(backend)


def test_the_trial_has_one_block_of_each_kind(tmp_path):
    settings = {"num_hidden_layers": 8, "full_attention_interval": 4}
    cut = abridged(
        architecture_of(tiny.save_checkpoint(tmp_path, "qwen3.5-moe", settings=settings))
    )
    kinds = [type(one) for one in cut.decoder.operations]
    # The first block comes with the embedding, and so is of a kind of its own.
    assert [kinds.count(kind) for kind in (op.Scan, op.Attend, op.Route)] == [2, 1, 1]
    assert [one.state_layer for one in cut.decoder.operations if type(one) is op.Scan] == [1, 3]


@pytest.mark.parametrize(
    ("kind", "function", "is_wrong", "change"),
    [
        ("lfm2", "attend", lambda attend: True, {"scale": 1}),
        ("gemma4", "attend", lambda attend: attend.window is None, {"scale": 0.5}),
        ("granite-mamba", "scan", lambda scan: True, {"skip": None}),
        ("qwen3-moe", "route", lambda route: True, {"scales": np.arange(7)}),
    ],
)
def test_a_fault_in_any_kind_of_block_is_found(
    checkpoint, monkeypatch, kind, function, is_wrong, change
):
    right = getattr(numpy_executor, function)

    def faulty(operation, *more):
        return right(replace(operation, **change) if is_wrong(operation) else operation, *more)

    monkeypatch.setattr(numpy_executor, function, faulty)
    executors = NativeExecutor(1), NumpyExecutor()
    assert not trial.computes_alike(executors, architecture_of(checkpoint(kind)), "full")
