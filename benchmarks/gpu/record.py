"""Records the acceptance patterns that `python -m benchmarks.gpu` replays."""

import argparse
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import headlong
from benchmarks.gpu.patterns import PATTERNS, Pass, Pattern, describe, write_patterns
from benchmarks.workloads import WORKLOADS
from headlong.api.model import runner_of
from headlong.core.batch import Steps
from headlong.core.costs import CostCurve
from headlong.core.draft import ROOT, Draft
from headlong.core.request import Request
from headlong.kvcache.sequence import CachedSequence
from headlong.speculative.drafter import DraftContext
from headlong.speculative.retrieval.proposer import RetrievalProposer
from headlong.speculative.target import Target

# With these, 64 rows cost 1.3 times one row, which is the bar. No timing changes the curve.
COSTS = CostCurve(bytes_per_weight=2, head_share=0.1, free_rows=77)


def record(
    request: Request, answer: Sequence[int], target: Target, sequence: CachedSequence
) -> Pattern:
    """Retrieval drafts for a known answer. It sees no scores, so it recycles no tokens."""
    passes, done, uncached = [], 0, request.prompt
    with closing(RetrievalProposer(request, target)) as proposer:
        while done < len(answer):
            context = DraftContext(request.max_new_tokens - done - 1, COSTS, sequence, uncached)
            proposer.estimate(context, ())
            draft, path = _finished(proposer.propose(context)), [ROOT]
            for token in answer[done:-1]:
                if (node := draft.child(path[-1], token)) is None:
                    break
                path.append(node)
            passes.append(Pass(list(draft.parents), path[1:]))
            added = answer[done : done + len(path)]
            proposer.update(added, None)
            done, uncached = done + len(added), added[-1:]
    return Pattern(len(request.input), passes)


def _finished(steps: Steps[Draft]) -> Draft:
    try:
        next(steps)
    except StopIteration as stop:
        draft: Draft = stop.value
        return draft
    raise RuntimeError("Retrieval asked for a pass of a model.")


def record_workload(name: str, data: Path) -> list[Pattern]:
    workload = WORKLOADS[name]
    model = headlong.load(workload.model, backend="native")
    builder, scheduler = runner_of(model).builder, runner_of(model).scheduler
    prompts = workload.prompts(workload.read(data, 0, None))
    limit = workload.max_new_tokens
    results = model.generate_batch(prompts, max_new_tokens=limit, num_beams=1)
    options = builder.options({"max_new_tokens": limit, "num_beams": 1})
    requests = [builder.build(prompt, options) for prompt in prompts]
    # The model's own target has seen the answers. This one meets each request once, in order.
    target = Target(scheduler.backend)
    with closing(scheduler.new_sequence()) as sequence:
        started = time.perf_counter()
        patterns = [
            record(request, result.token_ids, target, sequence)
            for request, result in zip(requests, results, strict=True)
        ]
        seconds = time.perf_counter() - started
    print(f"{name}: {describe(patterns, scheduler.backend.encoder is not None)}.")
    print(f"Retrieval, which a replay leaves out, took {seconds * 1e3:.0f} ms in all.", flush=True)
    return patterns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the workloads' JSON Lines files")
    parser.add_argument("--output", type=Path, default=PATTERNS)
    given = parser.parse_args()
    names = "near-copy", "code-edit"
    write_patterns({name: record_workload(name, given.data) for name in names}, given.output)


if __name__ == "__main__":
    main()
