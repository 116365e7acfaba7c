"""`headlong generate`: one answer."""

import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

import headlong
from headlong.api.terms import with_terms_of
from headlong.cli import flags
from headlong.cli.terminal import printed, report, speed, with_prefill_progress
from headlong.core.errors import HeadlongError
from headlong.files.encoding import STANDARD_INPUT
from headlong.files.outputs import trace_path
from headlong.files.results import json_line
from headlong.files.sources import read_text
from headlong.files.template import Template


@flags.with_shared()
def generate(
    model: flags.ModelName,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="The prompt, or - for standard input.")
    ] = STANDARD_INPUT,
    template: Annotated[
        str, typer.Option(help="Text around the prompt, with {input} in its place.")
    ] = "{input}",
    prediction_file: Annotated[
        str | None, typer.Option(help="Read --prediction from this file.")
    ] = None,
    encoding: flags.Encoding = None,
    show_drafts: flags.ShowDrafts = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    trace: flags.Trace = None,
    **shared: Any,
) -> None:
    """Answer one prompt, and stream the text."""
    loading, options = flags.split(shared)
    trace_path(trace)
    if as_json and show_drafts:
        raise HeadlongError("JSON has no colours: give --json or --show-drafts, not both.")
    if prediction_file is not None:
        if "prediction" in options:
            raise HeadlongError("Give --prediction or --prediction-file, not both.")
        if prediction_file == prompt == STANDARD_INPUT:
            raise HeadlongError("Standard input can hold the prompt or the prediction, not both.")
        options["prediction"] = read_text(prediction_file, encoding)
    if prompt == STANDARD_INPUT:
        if sys.stdin.isatty():
            report("Type the prompt, then Ctrl-D.")
        # Editors and `echo` differ in the line ends that they add, and those are not the text.
        prompt = read_text(STANDARD_INPUT, encoding).rstrip("\n")
        if not prompt.strip():
            raise HeadlongError(
                "Standard input is empty. Pipe a prompt in, or give it as an argument."
            )
    filled = Template(template, ["input"], "--template").fill({"input": prompt})
    options = with_terms_of([prompt], options)

    from headlong.api.model import runner_of

    loaded = headlong.load(model, **loading)
    stream = loaded.stream(filled, trace=trace, **options)
    chunks = with_prefill_progress(runner_of(loaded).scheduler, stream)
    for chunk in chunks if as_json else printed(chunks, show_drafts):
        if (result := chunk.result) is not None:
            calls = "".join(json_line(asdict(call)) for call in result.tool_calls)
            rest = "\n" * bool(result.text or not calls) + calls
            print(json_line(asdict(result)) if as_json else rest, end="", flush=True)
            report(speed(len(result.token_ids), result.stats.seconds, result.stats.passes))
            if result.finish_reason == "length":
                report("The answer was cut off at its token limit: see --max-new-tokens.")
