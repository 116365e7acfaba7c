"""What a command costs besides decoding: the wait for its first token, and its peak memory."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.contenders import NO_THINKING
from benchmarks.workloads import WORKLOADS
from headlong.backends.machine import usable_cores

_TURNS = 7
_GREETING = "Say hello."


def _command(model: str, prompt: str, *flags: str) -> list[str]:
    return [sys.executable, "-m", "headlong", "generate", *flags, "--", model, prompt]


def first_token_seconds(model: str, *flags: str) -> float:
    """From a command's start to its first output, as a median."""
    command = _command(model, _GREETING, "--max-new-tokens=1", *flags)
    seconds = []
    for _ in range(_TURNS):
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
            assert child.stdout
            child.stdout.read(1)
            seconds.append(time.perf_counter() - started)
            child.stdout.read()
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, command)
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
    threads = f"--threads={arguments.threads}"
    flags = [threads, f"--max-new-tokens={chat.max_new_tokens}"]
    direct = f"--chat-template-kwargs={json.dumps(NO_THINKING)}"

    print("| file | MB | first token | without thinking | peak MB |")
    print("|---|---|---|---|---|")
    for file in arguments.files:
        waits = [first_token_seconds(str(file), threads, *more) for more in ([], [direct])]
        peak = peak_bytes(str(file), *flags, "--draft=auto:model=none", prompt=prompt)
        cells = [file.stem, f"{file.stat().st_size / 1e6:,.0f}", *(f"{one:.1f} s" for one in waits)]
        print(f"| {' | '.join(cells)} | {peak / 1e6:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
