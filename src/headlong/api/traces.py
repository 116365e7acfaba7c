"""Writes the trace of the answers that a runner gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from headlong.api.runner import RequestRunner
from headlong.core.atomic import rewrite_file
from headlong.core.errors import HeadlongError
from headlong.core.request import Request
from headlong.core.trace import KeptTrace
from headlong.engine.answer import Answer
from headlong.files.outputs import trace_path
from headlong.speculative.baselines.jacobi import BlockJacobi, Jacobi, SpeculativeJacobi
from headlong.speculative.baselines.lookahead import Lookahead
from headlong.speculative.drafter import DraftMethod
from headlong.tracing.page import Decoded, render

MAX_ANSWERS = 32

_ITERATING = (Jacobi, BlockJacobi, SpeculativeJacobi, Lookahead)


@contextmanager
def tracing(runner: RequestRunner, trace: object) -> Iterator[RequestRunner]:
    """Without a path in `trace`, this does nothing."""
    if (path := trace_path(trace)) is None:
        yield runner
        return
    watched: list[tuple[Request, Answer, KeptTrace, bool]] = []

    def watch(request: Request, drafter: DraftMethod, answer: Answer) -> None:
        if len(watched) < MAX_ANSWERS:
            answer.trace = kept = KeptTrace()
            watched.append((request, answer, kept, isinstance(drafter, _ITERATING)))

    yield replace(runner, watch=watch)
    page = render(
        [
            Decoded(request, answer.result, kept.passes, iterated)
            for request, answer, kept, iterated in watched
            if answer.result is not None
        ],
        runner.builder.prompts.tokenizer,
    )
    try:
        rewrite_file(path, page.encode())
    except OSError as error:
        raise HeadlongError(f"Cannot write {path}: {error.strerror}.") from None
