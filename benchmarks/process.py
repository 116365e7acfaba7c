"""Headlong as a contender in a process of its own, which may run another installation."""

import json
import os
import resource
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import headlong
from benchmarks.contenders import Output, ours


class Process:
    """A contender. It and the process exchange lines of JSON."""

    def __init__(self, child: subprocess.Popen[str]) -> None:
        self._child = child
        self.package: str = self._receive()
        self.peak_bytes = 0

    def __call__(self, prompts: Sequence[str], limit: int) -> list[Output]:
        print(json.dumps([prompts, limit]), file=self._child.stdin, flush=True)
        outputs, self.peak_bytes = self._receive()
        return [Output(**fields) for fields in outputs]

    def _receive(self) -> Any:
        assert self._child.stdout
        if line := self._child.stdout.readline():
            return json.loads(line)
        raise SystemExit(f"Headlong ended with status {self._child.wait()}: {self._child.args!r}")


@contextmanager
def ours_in(
    python: str, name: str, threads: int, options: dict[str, Any], **loading: Any
) -> Iterator[Process]:
    """`ours`, with the Headlong that `python` imports."""
    paths = [str(Path(__file__).parent.parent)]
    # Our PYTHONPATH may lead to our Headlong, which must not hide another installation's.
    if python == sys.executable and (inherited := os.environ.get("PYTHONPATH")):
        paths.append(inherited)
    with subprocess.Popen(
        [python, "-P", "-m", __name__, json.dumps([name, threads, options, loading])],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as child:
        yield Process(child)


def _peak_bytes() -> int:
    # macOS counts bytes, and Linux kibibytes.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (sys.platform == "darwin" or 1024)


def main() -> None:
    warnings.simplefilter("ignore", headlong.HeadlongWarning)
    name, threads, options, loading = json.loads(sys.argv[1])
    contender = ours(name, threads, options, **loading)
    print(json.dumps(str(Path(headlong.__file__).parent)), flush=True)
    for line in sys.stdin:
        outputs = [vars(output) for output in contender(*json.loads(line))]
        print(json.dumps([outputs, _peak_bytes()]), flush=True)


if __name__ == "__main__":
    main()
