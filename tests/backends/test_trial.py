"""A sound back end passes the trial, whatever the model. `triton/test_choosing.py` fails it."""

import masked
import pytest
import tiny
from backends.numpy_executor import NumpyExecutor

from headlong.backends import trial
from headlong.backends.assembly import assemble
from headlong.backends.native.executor import NativeExecutor
from headlong.checkpoint.files import locate, model_config
from headlong.checkpoint.weights import Weights
from headlong.models import find_architecture

DIFFUSION = ["llada", "dream", "block"]


@pytest.mark.parametrize("kind", [*tiny.KINDS, *masked.GAP_KINDS, *DIFFUSION])
def test_the_native_engine_passes(kind, checkpoint, tmp_path):
    if kind in masked.GAP_KINDS:
        masked.save_gap_filler(tmp_path, kind)
    elif kind in DIFFUSION:
        masked.save_masked(tmp_path, kind)
    files = locate(checkpoint(kind) if kind in tiny.KINDS else tmp_path, None)
    config, native = model_config(files), NativeExecutor(1)
    architecture = find_architecture(config)(config, Weights.read(files))
    backend = assemble(native, architecture, "full")
    assert trial.computes_alike([native, NumpyExecutor()], architecture, "full")
    assert trial.is_batch_invariant(backend, architecture.context_length)
    assert trial.selects_as_the_host(backend)
