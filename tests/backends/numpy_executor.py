"""A whole back end: the `Executor` protocol in plain NumPy, with no regard for speed."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from headlong.backends.executor import DeviceTraits, Output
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
    def __init__(self, layers, heads, head_size, precision):
        self.shape, self.entries = (2, heads, head_size), {}
        self.slot_bytes = 4 * layers * math.prod(self.shape)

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

    def pack(self, parts, gated, precision, smoothing):
        matrix = Matrix(widen(np.concatenate(parts)), 32)
        return matrix if smoothing is None else self.quantize(matrix, precision, smoothing)

    def quantize(self, matrix, precision, smoothing):
        smoothed, bits = matrix.weights * smoothing, BITS[precision]
        step = np.abs(smoothed).max(1, keepdims=True) / (2 ** (bits - 1) - 1) + 1e-30
        return Matrix(np.round(smoothed / step) * step / smoothing, bits)

    def compile(self, steps, cache):
        return lambda batch, vectors: run(steps, cache, batch, vectors)

    def to_host(self, array):
        return array.values.copy()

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
    return ACTIVATIONS[projection.activation](gates) * values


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
    keys, values = np.repeat(stored, attention.heads // cache.shape[1], 2).swapaxes(0, 1)
    query = query[: attention.out.width].reshape(attention.heads, -1)
    scores = np.einsum("hd,khd->hk", query, keys) * attention.scale
    if attention.distance_bias is not None:
        reach = attention.distance_bias.shape[1] // 2
        scores += attention.distance_bias[:, offsets[near].clip(-reach, reach) + reach]
    weights, means = np.exp(scores - np.logaddexp.reduce(scores, 1)[:, None]), np.zeros(len(table))
    means[entries[near]] = weights.mean(0)
    return np.einsum("hk,khd->hd", weights, values).ravel(), means


def run(steps, cache, batch, vectors):
    """It computes every row to the end, so KeepOutputs has nothing to do."""
    rows = [(sequence, row) for sequence in batch for row in range(len(sequence.tokens))]
    tokens, positions, slots = (
        np.array([getattr(sequence, field)[row] for sequence, row in rows])
        for field in ("tokens", "positions", "slots")
    )
    scored = [row >= len(sequence.tokens) - sequence.outputs for sequence, row in rows]
    buffers, outputs = {}, defaultdict(list)
    for operation, matrix, attention_output in steps:
        match operation:
            case op.Embed(_, scale, out):
                buffers[out] = matrix.read(tokens) * scale
                if (tokens == GIVEN).any():
                    buffers[out][tokens == GIVEN] = vectors
            case op.Load(out):
                buffers[out] = vectors.copy()
            case op.AddPositions(_, offset, out):
                buffers[out] += matrix.read(positions + offset)
            case op.Normalise(norm, source, out, add, offset, groups):
                columns = np.s_[:, offset : offset + groups * len(norm.weight)]
                runs = buffers[source][columns].reshape(len(rows), groups, -1)
                result = normalised(norm, runs).reshape(len(rows), -1)
                buffers[out][columns] = result + (buffers[out][columns] if add else 0)
            case op.Linear(projection, source, out, add):
                result = linear(matrix, projection, buffers[source])
                buffers[out] = result + (buffers[out] if add else 0)
            case op.RopeTable(frequencies, out):
                buffers[out] = positions[:, None, None].astype(np.float32) * frequencies
            case op.Rope(buffer, heads, angles):
                rotated = buffers[buffer][:, : heads * angles.width]
                cos, sin = np.cos(buffers[angles]), np.sin(buffers[angles])
                x, y = np.split(rotated.reshape(len(rows), heads, -1), 2, -1)
                rotated[:] = np.dstack([x * cos - y * sin, y * cos + x * sin]).reshape(
                    len(rows), -1
                )
            case op.StoreKV(buffer, offset, layer):
                for slot, values in zip(slots, buffers[buffer], strict=True):
                    cache.entries[layer, slot] = values[offset:].reshape(cache.shape).copy()
            case op.Attend(queries, out):
                asking = zip(rows, buffers[queries], strict=True)
                results = [attend(operation, cache, *row, query) for row, query in asking]
                buffers[out] = np.array([mixed for mixed, _ in results])
                if attention_output:
                    longest = max(len(means) for _, means in results)
                    padded = [np.pad(means, (0, longest - len(means))) for _, means in results]
                    outputs[attention_output].append(np.array(padded, np.float32)[scored])
            case Output(name, buffer):
                outputs[name].append(buffers[buffer][scored])
    return {name: OnDevice(np.concatenate(parts)) for name, parts in outputs.items()}
