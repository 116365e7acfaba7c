"""What a command costs besides decoding: the wait for its first token, and its peak memory."""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.workloads import WORKLOADS
from headlong.backends.machine import usable_cores

_TURNS = 7
_GREETING = "Say hello."


def _command(model: str, prompt: str, *flags: str) -> list[str]:
    return [sys.executable, "-m", "headlong", "generate", *flags, "--", model, prompt]


def first_token_seconds(model: str, threads: int) -> float:
    """The whole of a command that generates one token, as a median."""
    command = _command(model, _GREETING, "--max-new-tokens=1", f"--threads={threads}")
    seconds = []
    for _ in range(_TURNS):
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def peak_bytes(model: str, *flags: str, prompt: str = _GREETING) -> int:
    # Run under a small parent of its own, since a child starts with its parent's peak.
    watch = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", watch, *_command(model, prompt, *flags)]
    return int(subprocess.check_output(command)) * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the workloads' JSON Lines files")
    parser.add_argument("files", type=Path, nargs="+", help="models in GGUF")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    chat = WORKLOADS["chat"]
    (prompt,) = chat.prompts(chat.read(arguments.data, 0, 1))
    flags = [f"--max-new-tokens={chat.max_new_tokens}", f"--threads={arguments.threads}"]

    print("| file | MB | first token | peak MB without a copy | with the defaults |")
    print("|---|---|---|---|---|")
    for file in arguments.files:
        seconds = first_token_seconds(str(file), arguments.threads)
        sizes = [
            peak_bytes(str(file), *flags, f"--draft={draft}", prompt=prompt) / 1e6
            for draft in ("auto:model=none", "auto")
        ]
        cells = [file.stem, f"{file.stat().st_size / 1e6:,.0f}", f"{seconds:.1f} s"]
        print(f"| {' | '.join([*cells, *(f'{size:,.0f}' for size in sizes)])} |", flush=True)


if __name__ == "__main__":
    main()
