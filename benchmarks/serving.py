"""The server's throughput, against llama.cpp's server, plain decoding and the library."""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.contenders import Contender, Output, from_clients, ours
from benchmarks.peer_programs import ask, llama_cpp
from benchmarks.peers import LLAMA_SETTINGS
from benchmarks.race import race
from benchmarks.workloads import WORKLOADS, add_row_arguments
from headlong.backends.machine import usable_cores

THEIR_PRECISIONS = {"bfloat16": "bf16", "int8": "q8_0"}
# In one turn, each client sends this many requests.
_ROUNDS = {"proofread": 4, "code-edit": 1}


@contextmanager
def server(model: str, *flags: object) -> Iterator[tuple[str, int]]:
    """Its address and its process's id."""
    command = [
        sys.executable,
        "-m",
        "headlong",
        "serve",
        model,
        "--port",
        0,
        "--device",
        "cpu",
        *flags,
    ]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr or ():
                if found := re.search(r"(http://\S+)/v1", line):
                    yield found[1], process.pid
                    return
            raise SystemExit(f"The server did not start: {command}")
        finally:
            process.terminate()


def served(address: str, clients: int) -> Contender:
    def answer(prompt: str, limit: int) -> Output:
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": limit}
        reply = ask(f"{address}/v1/chat/completions", body)
        # The protocol tells how many tokens there were, but not which.
        unknown = [0] * reply["usage"]["completion_tokens"]
        return Output(reply["choices"][0]["message"]["content"], unknown, 1)

    return from_clients(answer, clients)


def play(name: str, clients: int, given: argparse.Namespace) -> str:
    workload, threads = WORKLOADS[name], usable_cores()
    turn = 1 if clients == 1 else clients * _ROUNDS[name]
    count = given.rows or (workload.rows if clients == 1 else 3 * turn)
    prompts = workload.prompts(workload.read(given.data, given.first, count))
    with ExitStack() as stack:
        contenders = {}
        for draft in ("auto", "none"):
            flags = "--precision", given.precision, "--draft", draft
            address, _ = stack.enter_context(server(workload.model, *flags))
            contenders[draft] = served(address, clients)
        if clients == 1:
            contenders["library"] = ours(workload.model, threads, {}, precision=given.precision)
        kind, places = THEIR_PRECISIONS[given.precision], (given.llama_cpp, given.converted)
        settings = {**LLAMA_SETTINGS[name], "plain": []} if clients > 1 else LLAMA_SETTINGS[name]
        for setting, options in settings.items():
            peer = llama_cpp(workload.model, threads, kind, options, *places, clients)
            contenders[setting] = stack.enter_context(peer)
        laps = race(contenders, prompts, workload.max_new_tokens, turn)
    auto, plain, library = laps["auto"], laps["none"], laps.get("library")
    best = max(settings, key=lambda setting: laps[setting].rate)
    same = sum(a.text == b.text for a, b in zip(auto.outputs, plain.outputs, strict=True))
    cells = [name, clients, count, f"`{given.precision}`", f"{auto.rate:.1f}"]
    cells += [f"{auto.rate / plain.rate:.2f}x", f"{laps[best].rate:.1f}, {best}"]
    cells += [f"{auto.rate / laps[best].rate:.2f}x"]
    cells += [f"{library.rate / auto.rate - 1:+.1%}" if library else "", f"{same} of {count}"]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_arguments(parser)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its folder")
    parser.add_argument("--converted", type=Path, default=Path("build/peers"))
    parser.add_argument("--precision", choices=list(THEIR_PRECISIONS), default="bfloat16")
    parser.add_argument("--workloads", nargs="+", choices=list(_ROUNDS), default=list(_ROUNDS))
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 8])
    given = parser.parse_args()
    given.converted.mkdir(parents=True, exist_ok=True)
    for name in given.workloads:
        for clients in given.clients:
            print(play(name, clients, given), flush=True)


if __name__ == "__main__":
    main()
