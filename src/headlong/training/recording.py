"""Has the target answer prompts, and keeps what it computed on the way."""

import math
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import tee
from typing import NamedTuple

import numpy as np
import torch

from headlong.api.runner import RequestRunner, Task
from headlong.backends.variants import DecoderVariants
from headlong.core.batch import Floats, Scores
from headlong.core.draft import NO_DRAFT, Draft
from headlong.core.errors import HeadlongError
from headlong.core.request import Request
from headlong.kvcache.aux_states import AuxStates
from headlong.kvcache.sequence import CachedSequence
from headlong.speculative.drafter import DraftContext, DrafterState, DraftMethod
from headlong.speculative.target import Target
from headlong.training.examples import LIKELY_TOKENS, Example

# With this many, a pass is bound by arithmetic.
BATCH_SIZE = 48
_MAX_HALF = float(np.finfo(np.float16).max)


class PromptRow(NamedTuple):
    line: int
    prompt: object


class Recorded(NamedTuple):
    """What is kept of an answer, beside its tokens, last hidden states and distributions."""

    kv_layers: Collection[int] = ()
    aux_layers: tuple[int, ...] = ()
    # The inputs of those are kept for the answer, and for so many tokens before it.
    window: int = 0


Prepare = Callable[[PromptRow, DraftMethod], Task]


def record(
    runner: RequestRunner,
    rows: Iterable[PromptRow],
    prepare: Prepare,
    wanted: Recorded,
    abandoned: Callable[[], object] = bool,
) -> Generator[tuple[PromptRow, Example | HeadlongError], None, None]:
    """Once `abandoned` is true, the answers that are not finished fail at their next pass."""

    def task_of(row: PromptRow, recorder: _Recorder) -> Task | HeadlongError:
        try:
            return prepare(row, recorder)
        except HeadlongError as error:
            return error

    started, finished = tee((row, _Recorder(wanted, abandoned)) for row in rows)
    tasks = (task_of(*pair) for pair in started)
    with closing(runner.in_order(tasks, BATCH_SIZE)) as outcomes:
        for (row, recorder), outcome in zip(finished, outcomes, strict=True):
            yield row, outcome if isinstance(outcome, HeadlongError) else recorder.recorded.pop()


@dataclass(frozen=True)
class _Recorder(DraftMethod):
    name = "recorder"

    wanted: Recorded
    abandoned: Callable[[], object]
    recorded: list[Example] = field(default_factory=list)

    def start(self, request: Request, target: Target) -> DrafterState:
        variants = target.backend.variants
        assert variants is not None
        return _Recording(request, variants, self)


class _Recording(DrafterState):
    """Drafts nothing, so each pass has one row, and the sequence's slots hold the answer's KV."""

    def __init__(self, request: Request, variants: DecoderVariants, recorder: _Recorder) -> None:
        self._variants, self._recorder = variants, recorder
        self._tokens = list(request.prompt)
        self._sequence: CachedSequence | None = None
        self._states: list[Floats] = []
        self._probabilities: list[float] = []
        self._distributions: list[dict[int, float]] = []
        self._aux = AuxStates()

    def attach(self, sequence: CachedSequence) -> None:
        sequence.slides = not self._recorder.wanted.kv_layers
        if layers := self._recorder.wanted.aux_layers:
            self._aux = sequence.states.of(AuxStates)
            self._aux.collect(layers, None)

    def propose(self, context: DraftContext) -> Draft:
        if self._recorder.abandoned():
            raise HeadlongError("The run was stopped.")
        self._sequence = context.sequence
        return NO_DRAFT

    def observe(self, draft: Draft, scores: Scores) -> None:
        self._states.append(self._variants.hidden_state(scores, 0))
        total = scores.log_sum_exp(0)
        likely = scores.top(0, LIKELY_TOKENS)
        self._distributions.append({token: math.exp(logit - total) for token, logit in likely})

    def advance(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens
        # A sampled token that is not among the likeliest counts as impossible.
        self._probabilities += [self._distributions[-1].get(token, 0.0) for token in tokens]

    def close(self) -> None:
        if self._sequence is None or not self._states:
            return
        table, source = self._sequence.held
        example = Example(
            torch.tensor(self._tokens),
            # The states of T5 outgrow float16.
            torch.from_numpy(np.stack(self._states)).bfloat16(),
            torch.tensor(self._probabilities),
            self._read_kv(table),
            self._read_kv(source) if source else {},
            torch.tensor([list(one) for one in self._distributions], dtype=torch.int32),
            torch.tensor([list(one.values()) for one in self._distributions]),
            self._read_aux(),
        )
        self._recorder.recorded.append(example)

    def _read_aux(self) -> dict[int, torch.Tensor]:
        _, layers, window = self._recorder.wanted
        if not layers:
            return {}
        rows = list(self._aux.unread)[-(window + len(self._states)) :]
        parts = torch.from_numpy(np.stack(rows)).bfloat16().chunk(len(layers), 1)
        return dict(zip(layers, parts, strict=True))

    def _read_kv(self, slots: Sequence[int]) -> dict[int, torch.Tensor]:
        return {
            kv_layer: torch.from_numpy(self._variants.read_kv(kv_layer, slots))
            .clamp_(-_MAX_HALF, _MAX_HALF)
            .half()
            for kv_layer in self._recorder.wanted.kv_layers
        }
