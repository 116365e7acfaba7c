"""Beam search with drafts, against the same without them and against CTranslate2."""

import argparse
from pathlib import Path

from benchmarks.contenders import ours
from benchmarks.peer_programs import ctranslate2
from benchmarks.race import race
from benchmarks.workloads import WORKLOADS, add_row_arguments
from headlong.backends.machine import usable_cores

_BEAMS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_arguments(parser)
    parser.add_argument("--workloads", nargs="+", default=["summarise", "translate", "near-copy"])
    parser.add_argument("--drafts", nargs="+", default=["auto"])
    parser.add_argument("--precision", default="full")
    parser.add_argument("--peer", action="store_true", help="also run CTranslate2")
    parser.add_argument("--converted", type=Path, default=Path("build/peers"))
    given = parser.parse_args()
    for name in given.workloads:
        workload, threads = WORKLOADS[name], usable_cores()
        prompts = workload.prompts(workload.read(given.data, given.first, given.rows))
        contenders = {
            draft: ours(
                workload.model,
                threads,
                {"draft": draft, "num_beams": _BEAMS},
                precision=given.precision,
            )
            for draft in ("none", *given.drafts)
        }
        if given.peer:
            given.converted.mkdir(parents=True, exist_ok=True)
            contenders["peer"] = ctranslate2(
                workload.model, threads, "float32", given.converted, _BEAMS
            )
        laps = race(contenders, prompts, workload.max_new_tokens)
        plain, peer = laps["none"], laps.get("peer")
        for draft in given.drafts:
            lap = laps[draft]
            cells = [name, len(prompts), draft, f"{plain.rate:.1f}", f"{lap.rate:.1f}"]
            cells += [
                f"{lap.tokens_a_pass:.2f}",
                f"{lap.rate / plain.rate:.2f}x",
                lap.equal_to(plain),
            ]
            if peer:
                cells += [f"{peer.rate:.1f}", f"{lap.rate / peer.rate:.2f}x", peer.equal_to(lap)]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
