"""Triton's interpreter, made quicker, and strict about what only a GPU would punish.

A launch fails if it touches memory outside its arguments, or if one of its programs touches what
another writes. New buffers are small and full of NaN, so they move often and hide no stray read.
"""

import dataclasses
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from headlong.backends.triton import cache, plans

_BUILDER = interpreter.interpreter_builder


class Accesses:
    def __init__(self, arguments):
        tensors = [one for one in arguments.values() if torch.is_tensor(one) and one.numel()]
        self.extents = [(one.data_ptr(), _end_of(one)) for one in tensors]
        self.loads, self.stores = [], []

    def note(self, accesses, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        if not any(start <= low and high < end for start, end in self.extents):
            inside = [(start <= addresses) & (addresses < end) for start, end in self.extents]
            assert np.any(inside, axis=0).all(), "out of bounds"
        x, y, z = _BUILDER.grid_idx
        accesses.append((x << 32 | y << 16 | z, addresses, low, high))

    def check_races(self):
        if len({program for program, *_ in self.loads + self.stores}) < 2 or not self.stores:
            return
        written = np.concatenate([addresses for _, addresses, _, _ in self.stores])
        writers = np.repeat([one[0] for one in self.stores], [len(one[1]) for one in self.stores])
        order = written.argsort()
        written, writers = written[order], writers[order]
        assert ((written[1:] != written[:-1]) | (writers[1:] == writers[:-1])).all(), "a race"
        for program, addresses, low, high in self.loads:
            if np.diff(written.searchsorted(np.array([low, high + 1], np.uint64))):
                at = written.searchsorted(addresses).clip(0, len(written) - 1)
                assert ((written[at] != addresses) | (writers[at] == program)).all(), "a race"


def _end_of(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _checked(run):
    load, store = _BUILDER.create_masked_load, _BUILDER.create_masked_store

    def run_checked(launch):
        accesses = Accesses(launch.arguments)

        def checked_load(pointers, mask, *rest):
            accesses.note(accesses.loads, pointers, mask)
            return load(pointers, mask, *rest)

        def checked_store(pointers, value, mask, *rest):
            accesses.note(accesses.stores, pointers, mask)
            return store(pointers, value, mask, *rest)

        hooks = {"create_masked_load": checked_load, "create_masked_store": checked_store}
        with mock.patch.multiple(_BUILDER, **hooks):
            run(launch)
        accesses.check_races()

    return run_checked


def _poisoned(flat):
    def poisoned(workspace, name, dtype, least=0):
        before = workspace._buffers.get((name, dtype))
        if (buffer := flat(workspace, name, dtype, least)) is not before:
            buffer.fill_(torch.nan if dtype.is_floating_point else 2**30)
        return buffer

    return poisoned


def _widening(convert):
    def widen(data, source, target, rounding):
        if (source, target) == (tl.bfloat16, tl.float32):
            return data.astype(np.uint32) << 16
        return convert(data, source, target, rounding)

    return widen


def _calling(call):
    """The interpreter patches the language again for each function that a kernel calls."""

    def call_patched(function, *arguments, **keywords):
        if function.fn.__module__.startswith("headlong"):
            return function.rewrite()(*arguments, **keywords)
        return call(function, *arguments, **keywords)

    return call_patched


@contextmanager
def strictly():
    function, patch = interpreter.InterpretedFunction, mock.patch.object
    with (
        patch(plans.Launch, "run", _checked(plans.Launch.run)),
        patch(plans.Workspace, "flat", _poisoned(plans.Workspace.flat)),
        patch(plans, "_MIN_BUFFER_BYTES", 16),
        patch(cache, "_MIN_SLOTS", 16),
        patch(cache, "_MIN_TABLE_ENTRIES", 16),
        patch(function, "__call__", _calling(function.__call__)),
        patch(interpreter, "_convert_float", _widening(interpreter._convert_float)),
        patch(_BUILDER, "options", dataclasses.replace(_BUILDER.options, sanitize_overflow=False)),
    ):
        yield
