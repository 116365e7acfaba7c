"""Where each workload's time goes under `auto`, and how far that is from the machine's limit."""

import argparse
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import headlong
from benchmarks.engine import bandwidth_meter
from benchmarks.workloads import WORKLOADS, add_row_arguments
from headlong.backends.machine import usable_cores
from headlong.backends.quantized import QuantizedDecoder
from headlong.backends.runner import LMHead, ProgramRunner
from headlong.bench.passes import time_passes

_PARTS = ("prefill", "verification", "drafting")
_PEAK_ROWS = 256


@dataclass(frozen=True)
class Machine:
    bytes_a_second: float
    products_a_second: float

    def seconds(self, weights: float, products: float) -> float:
        return max(weights / self.bytes_a_second, products / self.products_a_second)


def least_seconds(result: headlong.Result, backend: Any, machine: Machine, passes: int) -> float:
    """For the rows that the answer needs, in so many passes. Attention is counted as free."""
    stats, encoder, tokens = result.stats, backend.encoder, len(result.token_ids)
    encoding, body = 0.0, backend.row_products * (1 - backend.head_share)
    if encoder:
        encoding = machine.seconds(
            encoder.layer_bytes, encoder.layer_products * stats.prompt_tokens
        )
    prefilled = 0 if encoder else stats.prompt_tokens - stats.reused_tokens - 1
    each = backend.row_products * tokens / passes
    first = machine.seconds(backend.pass_bytes, each + body * prefilled)
    return encoding + first + (passes - 1) * machine.seconds(backend.pass_bytes, each)


@contextmanager
def engine_seconds(backend: Any) -> Iterator[Counter[str]]:
    """Adds up the time in the engine, by what it was asked for."""
    spent: Any = Counter()

    def timed(owner: type, name: str, part_of: Callable[..., str]) -> Any:
        method = getattr(owner, name)

        def call(*arguments: object) -> object:
            started = time.perf_counter()
            value = method(*arguments)
            spent[part_of(*arguments)] += time.perf_counter() - started
            return value

        return mock.patch.object(owner, name, call)

    def of_pass(runner: object, batch: Any, *_: object) -> str:
        if runner is not backend.decoder:
            return "prefill" if runner is backend.encoder else "drafting"
        return "prefill" if len(batch[0].tokens) > batch[0].outputs else "verification"

    def of_head(head: object, *_: object) -> str:
        return "verification" if head is backend.decoder.head else "drafting"

    with (
        timed(ProgramRunner, "run", of_pass),
        timed(LMHead, "project", of_head),
        timed(QuantizedDecoder, "build_some", lambda _: "drafting"),
    ):
        yield spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_arguments(parser)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    given = parser.parse_args()
    warnings.simplefilter("ignore", headlong.HeadlongWarning)
    bandwidth = bandwidth_meter(usable_cores())
    for name in given.workloads:
        workload = WORKLOADS[name]
        model = headlong.load(workload.model)
        scheduler = model._runner.scheduler
        backend = scheduler.backend
        peak = _PEAK_ROWS * backend.row_products / time_passes(scheduler, [_PEAK_ROWS])[_PEAK_ROWS]
        machine = Machine(max(map(bandwidth, [1, 2, 4, 8] * 3)), peak)
        options: dict[str, Any] = {"max_new_tokens": workload.max_new_tokens, "num_beams": 1}
        prompts = workload.prompts(workload.read(given.data, given.first, given.rows))
        with engine_seconds(backend) as spent:
            results = [model.generate(prompt, **options) for prompt in prompts]
        total = sum(result.stats.seconds for result in results)
        shares = [*(spent[part] for part in _PARTS), total - spent.total()]
        limits = [
            sum(least_seconds(r, backend, machine, r.stats.passes) for r in results),
            sum(least_seconds(r, backend, machine, 1) for r in results),
        ]
        cells = [f"{machine.bytes_a_second / 1e9:.0f}, {peak / 1e9:.0f}"]
        cells += [f"{seconds / total:.0%}" for seconds in shares]
        cells += [f"{total / seconds:.1f}x" for seconds in limits]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
