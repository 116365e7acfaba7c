"""The parts of the report. Each prints its figures, and raises if a check fails."""

import random
import time
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
import transformers

import headlong
from benchmarks.gpu.bandwidth import read_bandwidth
from benchmarks.gpu.invariance import compare_passes
from benchmarks.gpu.passes import random_tree, time_drafts
from benchmarks.gpu.patterns import describe, read_patterns
from benchmarks.gpu.peer import load_peer
from benchmarks.gpu.replay import drafts_for, replay
from benchmarks.gpu.settings import Settings
from headlong.api.model import runner_of
from headlong.core.draft import NO_DRAFT, Draft, Origin
from headlong.engine.scheduler import Scheduler

Value = TypeVar("Value")

_SHOWN_DIFFERENCES = 5


@cache
def _model(settings: Settings) -> headlong.Model:
    """Without prefix reuse, a prompt that comes again is prefilled again."""
    options: dict[str, Any] = {
        name: getattr(settings, name) for name in ("backend", "device", "precision")
    }
    return headlong.load(settings.folder, reuse_prefixes=False, **options)


def _scheduler(settings: Settings) -> Scheduler:
    return runner_of(_model(settings)).scheduler


def _random_tokens(settings: Settings, count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(_scheduler(settings).backend.vocabulary_size), k=count)


def _decode(settings: Settings, prompt: list[int], tokens: int) -> list[int]:
    return _model(settings).generate(prompt, max_new_tokens=tokens, draft="none").token_ids


def _timed(function: Callable[..., Value], *arguments: object) -> tuple[float, Value]:
    started = time.perf_counter()
    value = function(*arguments)
    return time.perf_counter() - started, value


def _rate(function: Callable[..., list[int]], *arguments: object) -> float:
    seconds, answer = _timed(function, *arguments)
    return len(answer) / seconds


def _report(settings: Settings, figure: str, bar: str = "") -> None:
    """The bars are for bfloat16 on an H100."""
    shown = f" [bar: {bar}]" if bar and settings.precision == "bfloat16" else ""
    print(figure + shown, flush=True)


def load(settings: Settings) -> None:
    model = _model(settings)
    on_gpu = model.device.startswith("cuda")
    _report(
        settings,
        f"{model.backend} on {torch.cuda.get_device_name(model.device) if on_gpu else model.device}"
        f", PyTorch {torch.__version__}, transformers {transformers.__version__}; a pass reads "
        f"{_scheduler(settings).backend.pass_bytes / 1e9:.2f} GB",
    )


def plain(settings: Settings) -> None:
    counts = settings.counts
    bandwidth = read_bandwidth(settings.device, counts.read_mib, counts.turns)
    _report(settings, f"read bandwidth: {bandwidth / 1e9:.0f} GB/s")
    prompt = _random_tokens(settings, counts.prompt)
    rate = max(_rate(_decode, settings, prompt, counts.tokens) for _ in range(counts.turns))
    share = rate * _scheduler(settings).backend.pass_bytes / bandwidth
    _report(settings, f"plain decoding: {rate:.1f} tokens/s, {share:.0%} of the bandwidth", "65%")


def passes(settings: Settings) -> None:
    counts, scheduler = settings.counts, _scheduler(settings)
    tokens = _random_tokens(settings, counts.rows - 1, seed=1)
    drafts = {
        "one row": NO_DRAFT,
        "chain": Draft.chain(tokens, Origin.INPUT),
        "tree": random_tree(tokens, random.Random(0)),
    }
    seconds = time_drafts(
        scheduler,
        _random_tokens(settings, counts.prefix),
        {name: (scheduler.backend.decoder, draft) for name, draft in drafts.items()},
        counts.pass_turns,
    )
    one = seconds.pop("one row")
    _report(settings, f"one row after {counts.prefix} tokens: {one * 1e3:.2f} ms")
    for name, many in seconds.items():
        figure = f"a {name} of {counts.rows} rows: {many * 1e3:.2f} ms, {many / one:.2f}x one row"
        _report(settings, figure, "at most 1.3x for 64 rows")


def patterns(settings: Settings) -> None:
    """Each model replays the workload that was recorded with a model of its kind."""
    counts, backend = settings.counts, _scheduler(settings).backend
    name = "near-copy" if backend.encoder else "code-edit"
    chosen = [pattern.cut(counts.cut) for pattern in read_patterns()[name][: counts.requests]]
    _report(settings, f"{name}: {describe(chosen, backend.encoder is not None)}")
    plain_seconds = replay_seconds = 0.0
    identical = as_recorded = 0
    for number, pattern in enumerate(chosen):
        prompt = _random_tokens(settings, pattern.prompt_tokens, seed=number)
        recorded = sum(len(one.parents) for one in pattern.passes), len(pattern.passes)
        plains, replays, answers, counted = [], [], set(), set()
        for _ in range(counts.turns):
            seconds, answer = _timed(_decode, settings, prompt, pattern.tokens)
            plains.append(seconds)
            drafts = drafts_for(pattern, answer, backend.vocabulary_size)
            seconds, (again, stats) = _timed(replay, _model(settings), prompt, drafts, len(answer))
            replays.append(seconds)
            answers |= {tuple(answer), tuple(again)}
            counted.add((stats.drafted, stats.passes))
        plain_seconds += min(plains)
        replay_seconds += min(replays)
        identical += len(answers) == 1
        as_recorded += counted == {recorded}
    _report(
        settings,
        f"{name} replayed, without retrieval's own time: {replay_seconds * 1e3:.0f} ms against "
        f"{plain_seconds * 1e3:.0f} ms, {plain_seconds / replay_seconds:.1f}x plain decoding",
        "9x",
    )
    _report(settings, f"identical ids: {identical} of {len(chosen)}")
    if identical < len(chosen):
        raise AssertionError("Drafts changed an answer.")
    if as_recorded < len(chosen):
        raise AssertionError("The replay's passes or rows were not those of the pattern.")


def bits(settings: Settings) -> None:
    counts = settings.counts
    found = compare_passes(_scheduler(settings), counts.cases, counts.length, 2 * counts.rows)
    _report(
        settings,
        f"random drafts and batches that changed a bit: {len(found.changed)} of {counts.cases} "
        f"({found.rows} rows compared, prefixes of up to {found.longest_prefix} tokens)",
        "0",
    )
    if found.changed:
        raise AssertionError("\n".join(["The first of them:", *found.changed[:_SHOWN_DIFFERENCES]]))


def int4(settings: Settings) -> None:
    """A step by itself, with the whole vocabulary: no shortlist, and no drafting loop."""
    counts, scheduler = settings.counts, _scheduler(settings)
    variants = scheduler.backend.variants
    if (copy := variants.quantized(4) if variants else None) is None:
        _report(settings, "int4 copy: this model has none")
        return
    started = time.perf_counter()
    while copy.runner is None:
        copy.build_some()
    built = time.perf_counter() - started
    _report(settings, f"int4 copy: {copy.runner.pass_bytes / 1e9:.2f} GB, built in {built:.1f} s")
    seconds = time_drafts(
        scheduler,
        _random_tokens(settings, counts.prefix),
        {"copy": (copy.runner, NO_DRAFT), "model": (scheduler.backend.decoder, NO_DRAFT)},
        counts.pass_turns,
    )
    step, share = seconds["copy"], seconds["copy"] / seconds["model"]
    _report(settings, f"a step of the int4 copy: {step * 1e3:.2f} ms, {share:.2f}x the model's")


def peer(settings: Settings) -> None:
    _race(settings, "transformers", "3x")


def compiled(settings: Settings) -> None:
    """On a GPU, a static cache makes `generate` compile the model and use CUDA graphs."""
    _race(settings, "transformers with a static cache", "", cache_implementation="static")


def _race(settings: Settings, name: str, bar: str, **options: Any) -> None:
    counts, dtype = settings.counts, "float32" if settings.precision == "full" else "bfloat16"
    generate = load_peer(settings.folder, settings.device, dtype, **options)
    request = _random_tokens(settings, counts.prompt), counts.tokens
    # Every turn has the same lengths, so only the first pays for kernels that are built by shape.
    turns = [
        (_rate(generate, *request), _rate(_decode, settings, *request)) for _ in range(counts.turns)
    ]
    theirs, ours = map(max, zip(*turns, strict=True))
    figure = f"{name} in {dtype}: {theirs:.1f} tokens/s; plain decoding is {ours / theirs:.2f}x"
    _report(settings, figure, bar)


SECTIONS = {one.__name__: one for one in (plain, passes, patterns, bits, int4, peer, compiled)}
