"""A loaded model, and the ways to ask it for answers."""

import os
from collections.abc import (
    AsyncGenerator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import ExitStack, aclosing, closing
from functools import cached_property
from typing import Any, BinaryIO, TypeAlias
from weakref import WeakKeyDictionary

from numpy.typing import ArrayLike

from headlong.api.assistants import AssistantHandle, register
from headlong.api.engine_thread import chunks_of
from headlong.api.placement import Placement
from headlong.api.prompts import Prompt
from headlong.api.runner import RequestRunner, Task
from headlong.api.scoring import score_continuation
from headlong.api.traces import tracing
from headlong.core import checks
from headlong.core.errors import HeadlongError
from headlong.core.options import DEFAULT_BATCH_SIZE
from headlong.core.result import Chunk, Logprob, Result
from headlong.editing.briefs import choose_brief
from headlong.editing.result import DEFAULT_MARK, Edit
from headlong.files.document import document_of
from headlong.speech.transcript import Transcript

TracePath: TypeAlias = str | os.PathLike[str] | None


class Model:
    """Made by `headlong.load`. Several threads may use one model; their requests are then batched.

    A prompt is a string, a list of chat messages, or a list of token ids. The options are
    listed in docs/reference/options.md.
    """

    def __init__(self, runner: RequestRunner, placement: Placement) -> None:
        self._runner = runner
        self._placement = placement
        self._handle = register(runner.builder, placement)

    # A forked child takes these from `_on_cpu`: see `use_cpu_after_fork`.

    @cached_property
    def _on_cpu(self) -> "Model":
        return _reloads[self]()

    @cached_property
    def _runner(self) -> RequestRunner:
        return self._on_cpu._runner

    @cached_property
    def _placement(self) -> Placement:
        return self._on_cpu._placement

    @cached_property
    def _handle(self) -> AssistantHandle:
        return self._on_cpu._handle

    @property
    def backend(self) -> str:
        """One of "native", "triton" and "torch"."""
        return self._placement.backend

    @property
    def device(self) -> str:
        """Such as "cpu" or "cuda:0"."""
        return self._placement.device

    @property
    def precision(self) -> str:
        """As given to `load`; for a model object on the torch back end, that of its weights."""
        return self._placement.precision

    def generate(self, prompt: Prompt, *, trace: TracePath = None, **options: Any) -> Result:
        """One answer."""
        with tracing(self._runner, trace) as runner:
            return runner.run(runner.prepare(prompt, with_named_draft(options)))

    def stream(
        self, prompt: Prompt, *, trace: TracePath = None, **options: Any
    ) -> Generator[Chunk, None, None]:
        """One answer, piece by piece. Closing or dropping the stream stops the work on it."""

        def chunks(task: Task, traced: ExitStack) -> Generator[Chunk, None, None]:
            with traced:
                yield from self._runner.stream(task)

        # The request is checked now, and not when the first chunk is asked for.
        with ExitStack() as traced:
            runner = traced.enter_context(tracing(self._runner, trace))
            return chunks(runner.prepare(prompt, with_named_draft(options)), traced.pop_all())

    async def agenerate(self, prompt: Prompt, **options: Any) -> Result:
        """`generate` for asyncio. Cancelling it stops the work."""
        named = with_named_draft(options)
        async with aclosing(chunks_of(self._runner, prompt, named, streams=False)) as chunks:
            (result,) = [chunk.result async for chunk in chunks if chunk.result]
        return result

    def astream(self, prompt: Prompt, **options: Any) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio. Cancelling, closing or dropping it stops the work."""
        return chunks_of(self._runner, prompt, with_named_draft(options), streams=True)

    def score(
        self, prompt: Prompt, continuation: str | Sequence[int], **options: Any
    ) -> list[Logprob]:
        """The log-probability of each token of a continuation: a text, or token ids."""
        return score_continuation(self._runner, prompt, continuation, options)

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        predictions: Sequence[object] | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        trace: TracePath = None,
        **options: Any,
    ) -> list[Result]:
        """An answer for each prompt, in order, each as `generate` would give it.

        `predictions` has a prediction, or None, for each prompt. All prompts are checked before
        any is run.
        """
        batch_size = checks.integer("batch_size", batch_size, low=1)
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise checks.refuse("prompts", "a list of prompts", prompts)
        named = with_named_draft(options)
        self._runner.builder.options(named)
        results = []
        with tracing(self._runner, trace) as runner:
            tasks = list(_tasks(runner, list(prompts), predictions, named))
            with closing(runner.in_order(tasks, batch_size)) as outcomes:
                for index, outcome in enumerate(outcomes):
                    if isinstance(outcome, HeadlongError):
                        raise HeadlongError(f"prompts[{index}]: {outcome}")
                    results.append(outcome)
        return results

    def edit(
        self,
        document: str | os.PathLike[str],
        instruction: str | None = None,
        *,
        preset: str | None = None,
        kind: str | None = None,
        lines: tuple[int, int] | None = None,
        since: str | None = None,
        columns: Sequence[str] | None = None,
        write: bool = False,
        encoding: str | None = None,
        min_similarity: float | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        trace: TracePath = None,
        **options: Any,
    ) -> Edit:
        """Proofreads or rewrites a text, or the file at a path. See docs/reference/editing.md."""
        from headlong.api.assignments import EditScope, column_names
        from headlong.api.editor import Editor

        batch_size = checks.integer("batch_size", batch_size, low=1)
        brief = choose_brief(instruction, preset, min_similarity)
        source = document_of(document, encoding, checks.flag("write", write))
        scope = EditScope(brief.for_prose_only, kind, lines, column_names(columns), since)
        selection = scope.selection(source, is_file=not isinstance(document, str))
        with tracing(self._runner, trace) as runner:
            editor = Editor(runner, brief, with_named_draft(options))
            (done,) = editor.edit([editor.plan(selection)], batch_size)
        if write and done.changed:
            source.write(done.content)
        return done

    def translate(
        self,
        document: str | os.PathLike[str],
        target_language: str,
        *,
        source_language: str | None = None,
        columns: Sequence[str] | None = None,
        output: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
        prediction: str | os.PathLike[str] | None = None,
        mark: str = DEFAULT_MARK,
        kind: str | None = None,
        encoding: str | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        trace: TracePath = None,
        **options: Any,
    ) -> Edit:
        """Translates a text, or the file at a path. See docs/reference/translating.md."""
        from headlong.api.translation_job import TranslationJob

        batch_size = checks.integer("batch_size", batch_size, low=1)
        job = TranslationJob.of(
            document_of(document, encoding),
            target_language=target_language,
            source_language=source_language,
            kind=kind,
            columns=columns,
            output=output,
            overwrite=checks.flag("overwrite", overwrite),
            prediction=prediction,
            mark=mark,
        )
        with tracing(self._runner, trace) as runner:
            return job.run(runner, with_named_draft(options), batch_size)

    def transcribe(
        self,
        audio: str | os.PathLike[str] | bytes | BinaryIO | ArrayLike,
        language: str | None = None,
        task: str = "transcribe",
        prediction: str | Transcript | None = None,
        *,
        sample_rate: int | None = None,
        progress: Callable[[float, float], object] | None = None,
        **options: Any,
    ) -> Transcript:
        """A Whisper's text for an audio or video file, or samples. See docs/reference/speech.md."""
        from headlong.api.transcriber import Transcriber, warn
        from headlong.speech.audio import blocks_of

        if not (progress is None or callable(progress)):
            raise checks.refuse("progress", "a function of the seconds done and in all", progress)
        text = prediction.text if isinstance(prediction, Transcript) else prediction
        given = options | {"language": language, "task": task, "prediction": text}
        transcriber = Transcriber(self._runner, with_named_draft(given))
        with closing(blocks_of(audio, sample_rate, warn)) as blocks:
            return transcriber.transcribe(blocks, progress)


def _tasks(
    runner: RequestRunner,
    prompts: list[Prompt],
    predictions: Sequence[object] | None,
    options: dict[str, Any],
) -> Iterator[Task]:
    if predictions is None:
        predictions = [options.get("prediction")] * len(prompts)
    elif options.get("prediction") is not None:
        raise HeadlongError("Give prediction or predictions, not both.")
    if len(checks.items("predictions", predictions, "a list")) != len(prompts):
        raise HeadlongError(f"There are {len(prompts)} prompts but {len(predictions)} predictions.")
    for index, (prompt, prediction) in enumerate(zip(prompts, predictions, strict=True)):
        try:
            yield runner.prepare(prompt, options | {"prediction": prediction})
        except HeadlongError as error:
            raise HeadlongError(f"prompts[{index}]: {error}") from None


def runner_of(model: Model) -> RequestRunner:
    """The way into a model for the package's own applications. It is not public."""
    return model._runner


_reloads: WeakKeyDictionary[Model, Callable[[], Model]] = WeakKeyDictionary()
# A child may not even free what its parent has on a GPU.
_inherited: list[object] = []


def use_cpu_after_fork(model: Model, reload: Callable[[], Model]) -> None:
    """CUDA does not survive a fork. A child loads the model again, when it first uses it."""
    _reloads[model] = reload


def _leave_gpus() -> None:
    for model in _reloads:
        if "_on_cpu" not in vars(model):
            _inherited.append(vars(model).copy())
            vars(model).clear()


os.register_at_fork(after_in_child=_leave_gpus)


def with_named_draft(options: dict[str, Any]) -> dict[str, Any]:
    """Options hold only text, so a loaded draft model is replaced by its registered name."""
    if isinstance(draft := options.get("draft"), Model):
        return options | {"draft": draft._handle.name}
    return options
