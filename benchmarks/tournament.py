"""Trains kinds of drafter on the same answers for the same time, and races them."""

import argparse
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.contenders import ours
from benchmarks.race import race
from benchmarks.workloads import WORKLOADS, add_row_arguments
from headlong.backends.machine import usable_cores
from headlong.training.budget import Budget
from headlong.training.builder import NetworkBuilder
from headlong.training.folder import RunFolder
from headlong.training.kinds import parse_kind
from headlong.training.recording import PromptRow, Recorded
from headlong.training.run import TrainingRun, shuffled, start_accelerator
from headlong.training.teacher import load_teacher


def train_all(arguments: argparse.Namespace, model: str) -> None:
    """The answers, and the drafters that are finished, are kept for a later call."""
    workload, threads = WORKLOADS[arguments.workload], usable_cores()
    teacher = load_teacher(model, {"precision": arguments.answering_precision})
    kinds = {spec: parse_kind(spec) for spec in arguments.kinds}
    wanted = {spec: kind.recorded(NetworkBuilder(teacher)) for spec, kind in kinds.items()}

    def run_in(name: str, spec: str, seconds: float) -> TrainingRun:
        (arguments.folder / name / "training").mkdir(parents=True, exist_ok=True)
        budget, folder = Budget(seconds, None, time.monotonic()), RunFolder(arguments.folder / name)
        accelerator = start_accelerator("cpu", threads, budget)
        say = partial(print, name, file=sys.stderr)
        return TrainingRun(kinds[spec], teacher, folder, budget, accelerator, say)

    if not (arguments.folder / "answers").exists():
        rows = None
        if arguments.inputs:
            inputs = replace(workload, data=arguments.inputs).read(arguments.data, 0, sys.maxsize)
            rows = shuffled([PromptRow(0, prompt) for prompt in workload.prompts(inputs)])
        everything = Recorded(
            {layer for one in wanted.values() for layer in one.kv_layers},
            tuple({layer for one in wanted.values() for layer in one.aux_layers}),
            max(one.window for one in wanted.values()),
        )
        spec = arguments.kinds[0]
        seconds = 60 * arguments.answering_minutes / kinds[spec].answering_share
        options = {"max_new_tokens": workload.max_new_tokens, "num_beams": 1}
        run_in("answers", spec, seconds).answer(rows, options, everything)
    teacher.unload()
    for spec in (spec for spec in kinds if not (arguments.folder / spec).exists()):
        run = run_in(spec, spec, 60 * arguments.minutes)
        for shard in (arguments.folder / "answers/training").iterdir():
            (arguments.folder / spec / "training" / shard.name).hardlink_to(shard)
        run.train(wanted[spec])
        run.folder.drop_state()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_arguments(parser)
    parser.add_argument("folder", type=Path, help="for the answers and the drafters")
    parser.add_argument("--workload", choices=WORKLOADS, required=True)
    parser.add_argument("--kinds", nargs="+", required=True)
    parser.add_argument("--model", help="in place of the workload's own")
    parser.add_argument("--inputs", help="a data set to train on; else the model writes prompts")
    parser.add_argument("--minutes", type=float, default=1.0, help="of steps, for each kind")
    parser.add_argument("--answering-minutes", type=float, default=2.0)
    parser.add_argument("--answering-precision", default="full")
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.workload]
    model = arguments.model or workload.model
    train_all(arguments, model)

    drafts = {"none": "none", "auto": "auto"}
    drafts |= {spec: f'trained:model="{arguments.folder / spec}"' for spec in arguments.kinds}
    contenders = {
        name: ours(model, usable_cores(), {"draft": draft}) for name, draft in drafts.items()
    }
    rows = workload.read(arguments.data, arguments.first, arguments.rows)
    laps = race(contenders, workload.prompts(rows), workload.max_new_tokens, 1)
    print(
        "| kind | tokens/s | over plain | tokens a pass | equal to plain |\n|---|---|---|---|---|"
    )
    for name, lap in laps.items():
        print(
            f"| {name} | {lap.rate:.0f} | {lap.rate / laps['none'].rate:.2f} "
            f"| {lap.tokens_a_pass:.2f} | {lap.equal_to(laps['none'])} |"
        )


if __name__ == "__main__":
    main()
