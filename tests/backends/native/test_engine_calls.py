"""Random calls of the engine, some of them wrong. `make test-sanitized` watches its memory."""

import random
from contextlib import suppress

import numpy as np
from seeds import over_seeds
from selection import processors_with

from headlong.core import _native

SIZES = [1, 2, 3, 7, 16, 17, 31, 32, 33, 64, 65, 100, 129, 260]
# None is large and yet allowed, which would only take memory.
WILD = [-(2**31), -2, -1, 0, 1, 2, 63, 64, 500, _native.MAX_SIZE + 1, 2**31 - 1, 2**40]
REFUSALS = ValueError, TypeError


class Caller:
    """Two callers with one seed make the same calls, and keep all that they were given."""

    def __init__(self, seed, threads):
        self.rng, self.noise = random.Random(seed), np.random.default_rng(seed)
        self.engine = _native.Engine(self.rng.choice(_native.kernel_sets()), threads)
        self.outputs = []

    def off(self, right):
        """Usually the right number."""
        if self.rng.random() > 0.02:
            return right
        return self.rng.choice([*WILD, right - 1, right + 1])

    def floats(self, *shape):
        sizes = [self.rng.choice(SIZES) if self.rng.random() < 0.02 else size for size in shape]
        values = self.noise.standard_normal(sizes, np.float32)
        if values.size and self.rng.random() < 0.02:
            values.flat[self.rng.randrange(values.size)] = self.rng.choice([np.nan, np.inf, 3e38])
        return values

    def ids(self, count, limit):
        ids = [self.rng.randrange(max(limit, 1)) for _ in range(count)]
        return [*ids[:-1], *map(self.off, ids[-1:])]

    def keep(self, call, *arguments):
        with suppress(*REFUSALS):
            self.outputs.append(np.array(call(*arguments), np.float32).tobytes())

    def matrix(self, outputs, inputs, exact=False):
        rng, gated = self.rng, self.rng.random() < (0.02 if exact else 0.3)
        kind = rng.choice([np.float32, np.float16, np.uint16])
        parts = [self.floats(outputs, inputs) for _ in range(1 + gated)]
        with np.errstate(over="ignore"):
            parts = [
                (part.view(np.uint32) >> 16 if kind is np.uint16 else part).astype(kind)
                for part in parts
            ]
        precisions = list(_native.Precision)
        precision = precisions[0] if exact and rng.random() < 0.95 else rng.choice(precisions)
        matrix = self.engine.pack(parts, gated, precision)
        if not exact and rng.random() < 0.3:
            matrix = self.engine.quantize(matrix, rng.choice(precisions[2:]), self.floats(inputs))
        self.keep(matrix.read, self.ids(3, matrix.rows))
        return matrix

    def norm(self, size):
        return _native.NativeNorm(self.floats(size), self.floats(self.rng.choice([0, size])), 1e-6)

    def projection(self, matrix):
        norm = self.norm(matrix.inputs) if self.rng.random() < 0.5 else None
        bias = self.floats(matrix.rows) if self.rng.random() < 0.5 else None
        return _native.NativeProjection(
            matrix, norm, bias, self.rng.choice(list(_native.Activation))
        )

    def selection(self, size):
        rng = self.rng
        filters = self.off(rng.choice([0, 3])), rng.choice([1, 0.5, 0]), rng.choice([0, 0.1, 1])
        processors = processors_with(
            prompt=self.ids(9, size),
            repetition_penalty=rng.choice([1, 1.2, 1e-60, 1e60]),
            no_repeat_ngram_size=self.off(rng.randrange(3)),
            bad_words_ids=[self.ids(rng.randrange(3), size)],
            suppress_tokens=self.ids(rng.randrange(3), size),
        )
        return _native.NativeSampler(rng.choice([0, 1e-320, 1]), *filters, 7), processors

    def use_a_draft_loop(self, program, width):
        rng = self.rng
        heads = (self.linear(size, width) for size in (20, 50))
        head, original = (_native.LMHeadKernel(self.engine, one) for one in heads)
        original, first = rng.choice([(original, None), (None, program)])
        loop = _native.DraftLoop(
            program,
            head,
            np.array(self.ids(self.off(20) % 99, 50)).astype(np.int32),
            original,
            first,
        )
        free, batch = rng.sample(range(400), 400), []
        for _ in range(rng.randint(0, 3)):
            slot, slots = free.pop(), [free.pop() for _ in range(rng.choice([0, 3, 12]))]
            root = self.ids(1, 50), self.ids(1, 300), [slot], [slot], [1], [()], [slot], self.off(1)
            costs = ([rng.choice([0, 0.1])], rng.choice([0, 0.05])), ([1, 1.2], 0.1)
            rates = [1, 1, 0.9] if first else [0.5, 0.3, 0.1] * 2 + [0.9]
            tree = _native.DraftTree([0.1], rates, [3], self.off(6), 9, *costs, bool(first))
            batch.append((root, slots, self.ids(3, 50), *self.selection(50), tree))
        self.outputs.append(loop.grow(batch))
        for *_, tree in batch:
            self.outputs += [tree.follow(self.ids(3, 50)), tree.likeliest(len(tree.chances()))]
            self.keep(tree.expand, self.off(len(tree) - 1), [(1, 0.5)])

    def use_a_head(self):
        rng, (outputs, inputs) = self.rng, self.rng.choices(SIZES, k=2)
        matrix = whole = self.matrix(outputs, inputs)
        with suppress(*REFUSALS):
            earlier = None
            for _ in range(rng.randint(0, 4)):
                matrix = whole.select(self.ids(rng.randint(0, outputs // 2), outputs), earlier)
                earlier = rng.choice([matrix, matrix, earlier, whole])
        head = _native.LMHeadKernel(self.engine, self.projection(matrix))
        if rng.random() < 0.5:
            head.allow_screening(self.norm(inputs), rng.choice([None, self.floats(outputs)]))
        for rows in rng.choices([0, 1, 2, 5, 13, 40, 200], k=2):
            self.keep(head.prepare, hidden := self.floats(rows, inputs))
            for row in self.ids(2, rows):
                self.keep(head.best, row)
                self.keep(head.rough_top, row, self.off(5))
                self.keep(head.sample, row, *self.selection(outputs), self.ids(5, outputs))
                self.keep(head.logits, row)
                self.keep(head.log_sum_exp, row)
                self.keep(head.top, row, self.off(5))
                self.keep(head.logits_of, hidden, row, self.ids(4, matrix.rows))

    def use_a_program(self):
        rng, off = self.rng, self.off
        width, size, key_heads = rng.choice(SIZES), rng.choice(SIZES[1:-2]), rng.randint(1, 3)
        heads = key_heads * rng.choice([1, 1, 2, 5])
        cache = _native.KVCache(self.engine, [(key_heads, size)] * (layers := rng.randint(1, 2)))
        cache = cache if layers == 2 else _native.KVCache(cache, [(key_heads, size)])
        program, widths = _native.NativeProgram(cache), [width, (heads + 2 * key_heads) * size]
        hidden, qkv, mixed, angles = (
            program.add_buffer(off(one)) for one in (*widths, heads * size, size - size % 2)
        )
        window, kv_layer = rng.choice([1, 5, 40, _native.MAX_SIZE]), rng.randint(0, 1)
        bias = self.floats(heads * rng.choice([0, 0, 1, 7, 201]))
        cross, ahead = rng.random() < 0.2, min(rng.choice([0, 0, 0, 3, 99]), window - 1)
        mask = off(kv_layer), off(heads), 0.3, off(window), cross, bias, off(ahead * (not cross))

        def name():
            return rng.choice([None, "hidden", *"abcdef"])

        steps = [
            (program.add_embed, lambda: self.matrix(50, width, exact=True), 1.0, hidden),
            (program.add_positions, lambda: self.matrix(400, width, exact=True), 2, hidden),
            (program.add_linear, lambda: self.linear(widths[1], width), hidden, qkv, False),
            (program.add_normalise, lambda: self.norm(size), qkv, qkv, size, heads, cross),
            (program.add_rope_table, lambda: self.floats(size // 2).tolist(), angles),
            (program.add_rope, qkv, heads + key_heads, angles, size),
            (program.add_store, qkv, heads * size, kv_layer),
            (program.add_output, name, rng.choice([hidden, qkv])),
            (program.add_output, rng.choice(["feedback", "other"]), hidden),
            (program.add_keep_outputs, lambda: [off(hidden), off(qkv)]),
            (program.add_attend, lambda: _native.Attender(*mask), qkv, mixed, name),
            (program.add_linear, lambda: self.linear(width, heads * size), mixed, hidden, True),
            (program.add_output, "hidden", hidden),
        ]
        for add, *arguments in [*steps, *rng.choices(steps, k=rng.randint(0, 3))]:
            with suppress(*REFUSALS):
                add(*(a() if callable(a) else off(a) if type(a) is int else a for a in arguments))
        for _ in range(4):
            free = rng.sample(range(400), 400)
            segments = [self.segment(free) for _ in range(rng.randint(0, 3))]
            with suppress(*REFUSALS):
                outputs = program.run(segments, self.floats(rng.choice([0, 9]), width))
                self.outputs += [(key, rows.shape, rows.tobytes()) for key, rows in outputs.items()]
            self.keep(cache.read, off(kv_layer), self.ids(3, 64))
        self.use_a_draft_loop(program, width)

    def use_experts_and_states(self):
        rng, off = self.rng, self.off
        width, inner, size = (rng.choice(SIZES[1:-2]) for _ in range(3))
        experts, heads, taps = rng.randint(2, 5), rng.choice([1, 2]), rng.randint(1, 3)
        states, records = (
            [(taps - 1) * width, 2 * size * inner],
            [width, heads * size + 2 * inner + 4],
        )
        cache = _native.KVCache(self.engine, [(1, 1)], [*map(off, states)], [*map(off, records)])
        program, widths = _native.NativeProgram(cache), [width, width, experts, 4, 2 * inner, 300]
        hidden, mixed, logits, routes, wide, table = map(program.add_buffer, widths)
        activation = rng.choice(list(_native.Activation))

        def part(buffer, count, offset=0):
            return lambda: _native.NativeColumns(buffer, off(offset), off(count))

        def stack(outputs, inputs, sums):
            return lambda: _native.NativeExperts(
                self.linear(experts * outputs, inputs), off(experts), off(2), sums
            )

        def convolution():
            weights, bias = self.floats(taps, width), self.floats(width)
            return _native.NativeConvolution(off(0), off(taps), weights, bias, activation)

        def scan():
            numbers = off(1), off(heads), off(size), off(inner), *(self.floats(2) for _ in range(3))
            return _native.NativeScan(*numbers, rng.random() < 0.5, rng.random() < 0.5)

        keys, own, pair = part(table, heads * size, 3), part(hidden, width), part(table, 2)
        for add, *arguments in [
            (program.add_embed, lambda: self.matrix(50, width, exact=True), 1.0, hidden),
            (program.add_embed, lambda: self.matrix(50, 300, exact=True), 1.0, table, False),
            (program.add_convolve, convolution, own, mixed),
            (program.add_scan, scan, keys, keys, part(table, 2 * inner), pair, pair, wide),
            (program.add_output, "scanned", wide),
            (program.add_multiply, own, own, part(mixed, 1), activation, 0.5, True),
            (
                program.add_convolve_block,
                lambda: self.floats(taps * width).tolist(),
                3,
                hidden,
                part(table, taps),
                mixed,
                True,
            ),
            (program.add_output, "every row", mixed, True),
            (program.add_scale_by_position, own, 0.1, 7),
            (program.add_linear, lambda: self.linear(experts, width), hidden, logits, False),
            (program.add_route, logits, routes, True, lambda: self.floats(experts).tolist()),
            (program.add_experts, stack(inner, width, False), hidden, routes, wide, False),
            (program.add_experts, stack(width, inner, True), wide, routes, hidden, True),
            (program.add_output, "hidden", hidden),
        ]:
            add(*(a() if callable(a) else off(a) if type(a) is int else a for a in arguments))
        for turn in range(3):
            segment = self.segment(rng.sample(range(400), 400))
            # Each turn replays the last one's record, from the snapshot before that.
            steps = [[-1, turn - 1, turn - 1, -3]] if turn else []
            steps += [[row, -1, rng.choice([-1, -2]), -1] for row in range(len(segment[0]))]
            if segment[0]:
                steps[-1][1:] = turn, -2, turn
                steps[0][3] = rng.choice([-3, -3, -3, -4, -2]) if len(steps) > 1 else turn
            with suppress(*REFUSALS):
                walks = np.int32(steps).reshape(-1, 4), [0, off(len(steps))], off(1)
                outputs = program.run([segment], self.floats(9, width), walks)
                self.outputs += [rows.tobytes() for rows in outputs.values()]

    def linear(self, outputs, inputs):
        return self.projection(self.matrix(outputs, inputs))

    def segment(self, free):
        """Two rows that wrote one slot would race, so each takes its own from `free`."""
        rng, count = self.rng, self.rng.choice([0, 1, 1, 2, 5, 20, 100])
        slots = [free.pop() for _ in range(count)]
        table = self.ids(rng.choice([1, 15, 16, 70, 300]), max(slots, default=1))
        prefixes = [rng.randint(1, len(table)) for _ in range(count)]
        extras = [
            sorted(rng.sample(range(prefix, len(table)), min(rng.randint(0, 2) ** 4, room)))
            for prefix in prefixes
            for room in [len(table) - prefix]
        ]
        if count:
            prefixes[0], extras[-1] = self.off(prefixes[0]), list(map(self.off, extras[-1]))
        tokens = [token - 1 for token in self.ids(count, 51)]
        source, outputs = table[: self.off(40)], self.off(rng.randint(0, count))
        return tokens, self.ids(count, 398), slots, table, prefixes, extras, source, outputs


@over_seeds(10)
def test_calls_are_refused_or_give_the_same_bits_on_any_thread_count(seed):
    one, three = Caller(seed, 1), Caller(seed, 3)
    for caller in (one, three):
        for _ in range(30):
            for use in (caller.use_a_head, caller.use_a_program, caller.use_experts_and_states):
                with suppress(*REFUSALS):
                    use()
    assert len(one.outputs) > 300
    assert one.outputs == three.outputs
