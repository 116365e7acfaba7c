"""`headlong bench`: what each method gains on this model, data and machine."""

import json
import sys
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headlong.cli import flags
from headlong.cli.inputs import Inputs, open_inputs
from headlong.cli.terminal import harmless, progress_bar, report
from headlong.core import checks
from headlong.core.errors import HeadlongError, missing_extra
from headlong.core.options import SEARCH
from headlong.files.compression import codec_for
from headlong.files.outputs import check_output
from headlong.files.template import column_key

if TYPE_CHECKING:
    from headlong.api.runner import RequestRunner
    from headlong.bench.measuring import Sample

_PICTURES = [".png", ".svg", ".pdf"]


@flags.with_shared(SEARCH)
def bench(
    model: flags.ModelName,
    source: flags.Source,
    template: flags.PromptTemplate = "{input}",
    prediction: flags.PredictionTemplate = None,
    draft: Annotated[
        list[str] | None,
        typer.Option(help="A drafter to measure. May be repeated. By default auto, iad and copy."),
    ] = None,
    verifier: Annotated[
        list[str] | None,
        typer.Option(help="A verifier for each drafter. May be repeated. By default exact."),
    ] = None,
    rows: Annotated[int, typer.Option(help="How many rows to use, from the first.")] = 16,
    concurrency: Annotated[
        list[int] | None,
        typer.Option(help="Also run this many rows at once. May be repeated. By default 8."),
    ] = None,
    as_json: Annotated[Path | None, typer.Option("--json", help="Save the results here.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Plot them here: .png, .svg or .pdf.")] = None,
    file_format: flags.FileFormat = None,
    encoding: flags.Encoding = None,
    overwrite: flags.Overwrite = False,
    **shared: Any,
) -> None:
    """Measure each method's speed-up on your model, data and machine."""
    from rich.console import Console

    from headlong.bench import display, measuring
    from headlong.engine.registry import parse_drafter, parse_verifier

    loading, options = flags.split(shared)
    options["num_beams"] = 1  # Whatever the checkpoint asks for.
    options.setdefault("seed", 0)  # Or sampled answers could not be compared.
    methods = draft or ["auto", "iad", "copy"]
    for method in methods:
        parse_drafter(method)
    verifiers = verifier or ["exact"]
    for name in verifiers:
        parse_verifier(name)
    checks.integer("--rows", rows, low=1)
    batches = sorted({checks.integer("--concurrency", n, low=1) for n in concurrency or [8]} - {1})
    _check_outputs(as_json, plot, source, overwrite)
    with open_inputs(source, file_format, encoding, template, prediction) as inputs:
        runner = flags.load_runner(model, loading)
        runner.builder.options(options)
        if runner.scheduler.backend.masking:
            if draft or verifier:
                raise HeadlongError("A diffusion model has rules to compare: see --unmask.")
            methods = options.pop("unmask", ["ssd", "threshold"])
        samples = _samples(inputs, rows, runner, options)
    with progress_bar(len(samples) + len(batches)) as advance:
        found = measuring.measure(model, runner, samples, methods, batches, advance, verifiers)

    console = Console(markup=False, emoji=False, highlight=False)
    for table in display.tables(found, lambda text: harmless(text, sys.stdout)):
        console.print(table, "")
    if as_json:
        figures, codec = f"{json.dumps(asdict(found), indent=2)}\n".encode(), codec_for(as_json)
        as_json.write_bytes(codec.compress(figures) if codec else figures)
    if plot:
        display.plot(found, plot)
    if len(samples) < min(rows, inputs.total):
        raise typer.Exit(1)


def _check_outputs(as_json: Path | None, plot: Path | None, source: str, overwrite: bool) -> None:
    if plot is not None:
        taken = as_json is not None and as_json.resolve() == plot.resolve()
        if taken or plot.suffix.lower() not in _PICTURES:
            wanted = f"a file of its own, ending in {' or '.join(_PICTURES)}"
            raise checks.refuse("--plot", wanted, str(plot))
        if find_spec("matplotlib") is None:
            raise missing_extra("bench", "--plot")
    for path in (as_json, plot):
        check_output(path, source, overwrite)


def _samples(
    inputs: Inputs, rows: int, runner: "RequestRunner", options: dict[str, Any]
) -> list["Sample"]:
    from headlong.bench.measuring import Sample

    samples = []
    for record in islice(inputs.records(), rows):
        try:
            prompt, given = inputs.request(record, options)
            with warnings.catch_warnings(record=True, action="always") as caught:
                runner.prepare(prompt, given)
            for warning in caught:
                report(f"Warning for line {record.line}: {warning.message}")
            columns = {column_key(name): value for name, value in record.columns.items()}
            category, references = columns.get("category"), columns.get("references") or []
            listed = [references] if isinstance(references, str) else references
            texts = [
                checks.text("Each reference", text)
                for text in checks.items("references", listed, "a list")
            ]
        except HeadlongError as error:
            report(f"Line {record.line}: {error}")
            continue
        name = None if category is None else str(category).encode(errors="replace").decode()
        samples.append(Sample(prompt, given, name, texts))
    if not samples:
        raise HeadlongError("None of the rows can be run.")
    return samples
