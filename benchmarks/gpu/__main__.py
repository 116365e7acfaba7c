"""Speed and bit-exactness at batch 1, beside the bars for bfloat16 on an H100."""

import argparse
import sys
import tempfile
from contextlib import closing
from dataclasses import fields
from pathlib import Path

from benchmarks.gpu.checkpoints import save_checkpoint
from benchmarks.gpu.sections import SECTIONS, load
from benchmarks.gpu.settings import Counts, Settings
from benchmarks.gpu.shapes import SHAPES
from benchmarks.gpu.worker import Worker
from headlong.core.precision import PRECISIONS


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError
    return number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--model", nargs="+", choices=SHAPES, default=["qwen3-4b", "flan-t5-xl"])
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["bfloat16"])
    parser.add_argument("--backend", default="triton")
    parser.add_argument("--device", help="cpu for the native back end, and otherwise cuda")
    parser.add_argument(
        "--sections",
        nargs="+",
        choices=SECTIONS,
        default=[name for name in SECTIONS if name != "compiled"],
        help="peer is transformers; compiled is the same with torch.compile, and slow to start",
    )
    for count in fields(Counts):
        flag = "--" + count.name.replace("_", "-")
        parser.add_argument(flag, type=positive, default=count.default, help=count.metadata["help"])
    return parser.parse_args()


def measure(model: str, given: argparse.Namespace) -> list[str]:
    """Returns the steps that failed."""
    counts = Counts(**{count.name: getattr(given, count.name) for count in fields(Counts)})
    device = given.device or ("cpu" if given.backend == "native" else "cuda")
    with tempfile.TemporaryDirectory() as folder, closing(Worker()) as worker:
        print(f"\n# {model}", flush=True)
        if worker.run(f"{model} weights", save_checkpoint, model, Path(folder), device):
            for precision in given.precision:
                print(f"\n## {model}, {precision}", flush=True)
                settings = Settings(Path(folder), given.backend, device, precision, counts)
                if worker.run(f"{model} {precision} load", load, settings):
                    for name in given.sections:
                        worker.run(f"{model} {precision} {name}", SECTIONS[name], settings)
                worker.close()
        return worker.failed


def main() -> None:
    given = parse_arguments()
    if failed := [step for model in given.model for step in measure(model, given)]:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
