"""A whole back end: the `Executor` protocol in plain NumPy, with no regard for speed."""

import copy
import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from headlong.backends.executor import NONE, ZEROS, DeviceTraits, Output
from headlong.checkpoint.tensors import widen
from headlong.core.batch import GIVEN
from headlong.models import operations as op

BITS = {"full": 32, "bfloat16": 16, "int8": 8, "int4": 4}
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "tanh": np.tanh,
}


class OnDevice:
    """Allows only what the protocol does, so NumPy cannot read it."""

    def __init__(self, values):
        self.values = values

    def __getitem__(self, rows):
        return OnDevice(self.values[rows])

    def reshape(self, *shape):
        return OnDevice(self.values.reshape(shape))


@dataclass(eq=False)
class Matrix:
    free_rows = 0

    weights: np.ndarray
    bits: int

    def __post_init__(self):
        self.rows, self.inputs = self.weights.shape
        self.bytes, self.exact = self.weights.size * self.bits // 8, self.bits == 32

    def read(self, rows):
        return self.weights[list(rows)]

    def select(self, rows, earlier):
        before = [earlier.weights] if earlier else []
        return Matrix(np.concatenate([*before, self.read(rows)]), self.bits)


class Cache:
    forget = None

    def __init__(self, layers, precision, states=(), options=None):
        self.shapes, self.entries = [(2, *layer) for layer in layers], {}
        self.slot_bytes = 4 * sum(map(math.prod, self.shapes))
        self.snapshots, self.records = {}, {}

    def read(self, layer, slots):
        return np.array([self.entries[layer, slot] for slot in slots])


class Head:
    def __init__(self, matrix, projection, screened=False):
        self.apply = lambda hidden: linear(matrix, projection, hidden.values)

    def prepare(self, hidden):
        self.kept = self.apply(hidden)
        return np.isfinite(self.kept).all(1).tolist()

    def best(self, row):
        return int(self.kept[row].argmax())

    def sample(self, *_):
        return -1

    def logits(self, row):
        return self.kept[row].copy()

    def top(self, row, count):
        tokens = np.argsort(-self.kept[row], kind="stable")[:count]
        return list(zip(tokens.tolist(), self.kept[row, tokens].tolist(), strict=True))

    def log_sum_exp(self, row):
        return float(np.logaddexp.reduce(self.kept[row]))

    def logits_of(self, hidden, row, tokens):
        return self.apply(hidden[row])[tokens].tolist()

    rough_top, rough_logits = top, logits


class NumpyExecutor:
    traits, kv_cache, lm_head = DeviceTraits(), Cache, Head

    def draft_loop(self, *_):
        return None

    trained_loop = distant_keys = draft_loop

    def extend_cache(self, cache, layers):
        extended = copy.copy(cache)
        extended.shapes = [*cache.shapes, *((2, *layer) for layer in layers)]
        return extended

    def pack(self, parts, gated, precision, smoothing):
        matrix = Matrix(np.concatenate([*map(widen, parts)]), 32)
        return matrix if smoothing is None else self.quantize(matrix, precision, smoothing)

    def quantize(self, matrix, precision, smoothing):
        smoothed, bits = matrix.weights * smoothing, BITS[precision]
        step = np.abs(smoothed).max(1, keepdims=True) / (2 ** (bits - 1) - 1) + 1e-30
        return Matrix(np.round(smoothed / step) * step / smoothing, bits)

    def compile(self, steps, cache):
        return lambda batch, vectors, walks=None: run(steps, cache, batch, vectors, walks)

    def to_host(self, array):
        return array.values.copy()

    def concatenate(self, arrays):
        return OnDevice(np.concatenate([array.values for array in arrays]))

    def usable_memory(self):
        return 2**30

    available_memory = usable_memory


def normalised(norm, x):
    if norm.bias is not None:
        x = x - x.mean(-1, keepdims=True)
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon) * norm.weight
    return x if norm.bias is None else x + norm.bias


def linear(matrix, projection, x):
    y = (normalised(projection.norm, x) if projection.norm else x) @ matrix.weights.T
    y = y if projection.bias is None else y + projection.bias
    gates, values = np.split(y, 2, -1) if projection.gated else (y, 1)
    if projection.activation == "clamped_swiglu":
        gates = np.minimum(gates, 7)
        y = gates * ACTIVATIONS["sigmoid"](1.702 * gates) * (values.clip(-7, 7) + 1)
    else:
        y = ACTIVATIONS[projection.activation](gates) * values
    return y * projection.scale


def route(operation, logits):
    chosen = np.argsort(-logits, 1, kind="stable")[:, : operation.out.width // 2]
    best = np.take_along_axis(logits, chosen, 1)
    total = np.logaddexp.reduce(best if operation.renormalise else logits, 1, keepdims=True)
    scales = 1 if operation.scales is None else operation.scales[chosen]
    return np.hstack([chosen, np.exp(best - total) * scales], dtype=np.float32)


def routed(matrix, projection, routing, x, routes):
    """One row."""
    chosen, weights = np.split(routes, 2)
    inputs = np.split(x, routing.active) if routing.sums else [x] * routing.active
    outputs = [
        np.split(linear(matrix, projection, one), routing.experts)[int(expert)]
        for expert, one in zip(chosen, inputs, strict=True)
    ]
    return weights @ outputs if routing.sums else np.concatenate(outputs)


def convolve(operation, state, x):
    window = np.vstack([state.reshape(-1, len(x)), x])
    y = (window * operation.weights).sum(0) + (0 if operation.bias is None else operation.bias)
    return window[1:].ravel(), ACTIVATIONS[operation.activation](y)


def scan(operation, state, queries, keys, values, time_steps, betas=None):
    heads, key_heads = np.arange(len(time_steps)), operation.key_heads
    shared = heads % key_heads if operation.tiled else heads // (len(heads) // key_heads)
    q, k = (one.reshape(key_heads, -1)[shared] for one in (queries, keys))
    v, dt = values.reshape(len(heads), -1), np.logaddexp(0, time_steps + operation.time_step_bias)
    state = state.reshape(*k.shape, -1) * np.exp(dt * operation.rates)[:, None, None]
    update = dt[:, None] * v
    if betas is not None:
        update = ACTIVATIONS["sigmoid"](betas)[:, None] * (v - np.einsum("hk,hkv->hv", k, state))
    state = state + k[:, :, None] * update[:, None, :]
    skipped = 0 if operation.skip is None else operation.skip[:, None] * v
    return state.ravel(), (np.einsum("hk,hkv->hv", q, state) + skipped).ravel()


def walk(operation, step, inputs, cache, walks):
    layer, forks, outputs = operation.state_layer, {}, {}
    state = zeros = np.zeros(operation.shape.state, np.float32)
    for row, record, load, save in walks.steps.tolist():
        if load != NONE:
            state = zeros if load == ZEROS else forks[load] if load < 0 else None
            state = cache.snapshots[layer, load] if state is None else state
        given = cache.records[layer, record] if row == NONE else [x[row].copy() for x in inputs]
        state, outputs[row] = step(operation, state, *given)
        if record != NONE:
            cache.records[layer, record] = given
        if save >= 0:
            cache.snapshots[layer, save] = state
        forks[save] = state
    return np.array([outputs[row] for row in range(len(inputs[0]))], np.float32)


def attend(attention, cache, sequence, row, query):
    """One row's result, and its heads' mean weight on each entry of its table."""
    table, position = sequence.table, sequence.positions[row]
    entries = np.array([*range(sequence.prefixes[row]), *sequence.extras[row]])
    if attention.cross:
        table, entries = sequence.source, np.arange(len(sequence.source))
    offsets = np.arange(len(entries)) - position
    near = abs(offsets) <= (attention.radius or math.inf)
    near[: -(attention.window or len(near))] = False
    stored = cache.read(attention.kv_layer, np.array(table)[entries[near]])
    keys, values = np.repeat(stored, attention.heads // stored.shape[2], 2).swapaxes(0, 1)
    query = query[: attention.out.width].reshape(attention.heads, -1)
    scores = np.einsum("hd,khd->hk", query, keys) * attention.scale
    if attention.softcap:
        scores = attention.softcap * np.tanh(scores / attention.softcap)
    if attention.distance_bias is not None:
        reach = attention.distance_bias.shape[1] // 2
        scores += attention.distance_bias[:, offsets[near].clip(-reach, reach) + reach]
    totals = np.logaddexp.reduce(scores, 1)
    if attention.sinks is not None:
        totals = np.logaddexp(totals, attention.sinks)
    weights, means = np.exp(scores - totals[:, None]), np.zeros(len(table))
    means[entries[near]] = weights.mean(0)
    return np.einsum("hk,khd->hd", weights, values).ravel(), means


def run(steps, cache, batch, vectors, walks=None):
    """It computes every row to the end, also after KeepOutputs."""
    rows = [(sequence, row) for sequence in batch for row in range(len(sequence.tokens))]
    tokens, positions, slots = (
        np.array([getattr(sequence, field)[row] for sequence, row in rows])
        for field in ("tokens", "positions", "slots")
    )
    scored = [row >= len(sequence.tokens) - sequence.outputs for sequence, row in rows]
    buffers, outputs = {}, defaultdict(list)

    def view(columns):
        blank = np.zeros((len(rows), columns.buffer.width), np.float32)
        return buffers.setdefault(columns.buffer, blank)[:, columns.offset :][:, : columns.width]

    for operation, matrix, attention_output in steps:
        match operation:
            case op.Embed(_, scale, out, takes_vectors):
                buffers[out] = matrix.read(tokens) * scale
                if (tokens == GIVEN).any():
                    buffers[out][tokens == GIVEN] = vectors if takes_vectors else 0
            case op.Load(out):
                buffers[out] = vectors.copy()
            case op.AddPositions(_, offset, out):
                buffers[out] += matrix.read(positions + offset)
            case op.Normalise(norm, source, out, add, offset, groups):
                columns = np.s_[:, offset : offset + groups * len(norm.weight)]
                runs = buffers[source][columns].reshape(len(rows), groups, -1)
                result = normalised(norm, runs).reshape(len(rows), -1)
                view(out.columns())[columns] = result + (buffers[out][columns] if add else 0)
            case op.Multiply(source, out, gate, activation, scale, add):
                result = view(source) * (ACTIVATIONS[activation](view(gate)) if gate else 1) * scale
                view(out)[:] = result + (view(out) if add else 0)
            case op.ScaleByPosition(columns, slope, period):
                view(columns)[:] *= 1 + slope * np.log1p(positions // period)[:, None]
            case op.Route(logits, out):
                buffers[out] = route(operation, buffers[logits])
            case op.Convolve(source, out):
                buffers[out] = walk(operation, convolve, [view(source)], cache, walks)
            case op.ConvolveBlock(source, out, weights, corrections, block, add):
                added = view(corrections).reshape(len(rows), len(weights), -1)
                factors = weights + np.repeat(added, source.width // added.shape[2], 2)
                result = buffers[out].copy() if add else np.zeros_like(buffers[source])
                for row, tap in np.ndindex(factors.shape[:2]):
                    if tap <= row % block:
                        result[row] += factors[row, tap] * buffers[source][row - tap]
                buffers[out] = result
            case op.Scan(queries, keys, values, time_steps, out, betas=betas):
                inputs = [view(one) for one in (queries, keys, values, time_steps, betas) if one]
                buffers[out] = walk(operation, scan, inputs, cache, walks)
            case op.Linear(projection, source, out, add, routing):
                if routing:
                    pairs = zip(buffers[source], buffers[routing.routes], strict=True)
                    result = np.array([routed(matrix, projection, routing, *one) for one in pairs])
                else:
                    result = linear(matrix, projection, buffers[source])
                buffers[out] = result + (buffers[out] if add else 0)
            case op.RopeTable(frequencies, out, scale):
                turned = positions[:, None].astype(np.float32) * frequencies
                buffers[out] = np.hstack([np.cos(turned), np.sin(turned)]) * scale
            case op.Rope(buffer, heads, angles, size):
                cos, sin = np.split(buffers[angles], 2, 1)
                for head in range(heads):
                    rotated = view(buffer.columns(head * (size or angles.width), angles.width))
                    x, y = np.split(rotated, 2, 1)
                    rotated[:] = np.hstack([x * cos - y * sin, y * cos + x * sin])
            case op.StoreKV(buffer, offset, layer):
                shape = cache.shapes[layer]
                stored = view(buffer.columns(offset, math.prod(shape)))
                for slot, values in zip(slots, stored, strict=True):
                    cache.entries[layer, slot] = values.reshape(shape).copy()
            case op.KeepOutputs(kept):
                # What other buffers hold has no meaning from here on.
                buffers = {buffer: buffers[buffer] for buffer in kept}
            case op.Attend(queries, out):
                asking = zip(rows, buffers[queries], strict=True)
                results = [attend(operation, cache, *row, query) for row, query in asking]
                buffers[out] = np.array([mixed for mixed, _ in results])
                if attention_output:
                    longest = max(len(means) for _, means in results)
                    padded = [np.pad(means, (0, longest - len(means))) for _, means in results]
                    outputs[attention_output].append(np.array(padded, np.float32)[scored])
            case Output(name, buffer, every_row):
                outputs[name].append(buffers[buffer][[every_row or one for one in scored]])
    return {name: OnDevice(np.concatenate(parts)) for name, parts in outputs.items()}
