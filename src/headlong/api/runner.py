"""Checks requests and runs them on one scheduler, for every front end."""

import json
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from headlong.api.diffusion import for_masks, rules_for
from headlong.api.methods import RequestMethods
from headlong.api.origin import ModelOrigin
from headlong.api.requests import RequestBuilder
from headlong.api.text_services import RequestServices
from headlong.core import custom
from headlong.core.errors import HeadlongError
from headlong.core.options import Options
from headlong.core.request import Request
from headlong.core.result import Chunk, Logprob, Result
from headlong.diffusion.rules import CommitRule, UnmaskingRules
from headlong.engine import registry
from headlong.engine.answer import Answer
from headlong.engine.scheduler import Job, Scheduler, Tenant
from headlong.engine.search import search
from headlong.engine.speculate import speculate
from headlong.engine.unmask import unmask
from headlong.search.context import RequestContext
from headlong.search.guides.base import Guidance
from headlong.speculative.custom import CustomDrafter
from headlong.speculative.drafter import DraftMethod
from headlong.speculative.plain import Plain

# Results leave in order. Behind a slow request, this many batches may finish and wait for it.
_WAITING_BATCHES = 8


@dataclass(frozen=True)
class Task:
    """A request that has been checked, and not yet started."""

    job: Job
    answer: Answer
    request: Request
    # How many times the cache holds its input, and for each of those how many answers.
    copies: int = 1
    paths: int = 1
    # If its prompt is scored: an entry for each token but the first, before any chunk comes.
    scored: list[Logprob] | None = None

    def outcome(self) -> Result | HeadlongError:
        if self.answer.result is not None:
            return self.answer.result
        if isinstance(self.job.error, HeadlongError):
            return self.job.error
        raise self.job.error or RuntimeError("The request has not finished.")

    def result(self) -> Result:
        if isinstance(outcome := self.outcome(), HeadlongError):
            raise outcome
        return outcome


@dataclass(frozen=True)
class RequestRunner:
    builder: RequestBuilder
    scheduler: Scheduler
    # Called with each request before it starts, to trace it.
    watch: Callable[[Request, DraftMethod, Answer], None] | None = None
    tenant: Tenant | None = None
    origin: ModelOrigin = field(default_factory=ModelOrigin)

    def afresh(self) -> "RequestRunner":
        """The same weights with nothing learned or cached. The two must not run at once."""
        return RequestRunner(self.builder, self.scheduler.afresh())

    def prepare(
        self,
        prompt: object,
        given: Mapping[str, object],
        drafter: DraftMethod | None = None,
        commit: CommitRule | None = None,
    ) -> Task:
        """A `drafter` or a `commit` rule takes the place of that which the options name."""
        started = time.perf_counter()
        options = self.builder.options(given)
        if masking := self.scheduler.backend.masking:
            rules = rules_for(options, given, masking)
            task = self._diffusion_task(
                prompt, options, replace(rules, commit=commit or rules.commit)
            )
        else:
            task = self._autoregressive_task(prompt, options, given, drafter)
        task.answer.stats.seconds = time.perf_counter() - started
        return task

    def _diffusion_task(self, prompt: object, options: Options, rules: UnmaskingRules) -> Task:
        scheduler, tenant = self.scheduler, self.tenant or self.scheduler.tenant
        services = RequestServices.open(self.builder, prompt, options, (), scheduler, tenant)
        request = services.request = for_masks(services.request, self.builder, scheduler.backend)
        answer = Answer(request, services.answer_stream())
        loop = unmask(scheduler, RequestContext(request, tenant.target, services), rules, answer)
        if self.watch:
            self.watch(request, Plain(), answer)
        copies = 1 + rules.commit.states()
        slots = copies * (len(request.prompt) + request.max_new_tokens)
        return Task(Job(loop, slots), answer, request, copies)

    def _autoregressive_task(
        self,
        prompt: object,
        options: Options,
        given: Mapping[str, object],
        drafter: DraftMethod | None,
    ) -> Task:
        own = draft if isinstance(draft := given.get("draft"), custom.Drafter) else None
        methods = RequestMethods.of(options, given, self.scheduler.backend)
        scheduler, tenant = self.scheduler, self.tenant or self.scheduler.tenant
        services = RequestServices.open(
            self.builder, prompt, options, methods.steering, scheduler, tenant
        )
        request = services.request
        context = RequestContext(request, tenant.target, services)
        drafter = drafter or (
            CustomDrafter(own, context.user_context)
            if own
            else registry.parse_drafter(options.draft)
        )
        methods.verifier.check(request, drafter)
        drafter.prepare(request, tenant.target)
        approximation = methods.approximation
        passes = approximation.prepare(request, tenant.target) if approximation else None
        guidance = Guidance(methods.guides, context)
        answer = Answer(request, services.answer_stream(), guidance)
        if options.json_schema is not None:
            answer.parse = partial(_parsed, given.get("json_schema"))
        if methods.search:
            if request.constraint and not methods.search.steerable:
                raise HeadlongError(
                    f"The search {methods.search.name} cannot keep to a required or strict call, "
                    "or to reasoning_budget."
                )
            searching = methods.search.start(context)
            sources = drafter.sources(request, tenant.target)
            loop = search(scheduler, searching, guidance, sources, answer, services.answer_stream)
        else:
            loop = speculate(
                scheduler,
                request,
                drafter,
                methods.verifier,
                answer,
                tenant,
                guidance,
                passes,
            )
        if self.watch:
            self.watch(request, drafter, answer)
        copies = 1 + context.own_aux_scorers
        paths = methods.search.width(options) if methods.search else 1
        slots = copies * (len(request.input) + paths * request.max_new_tokens)
        return Task(Job(loop, slots), answer, request, copies, paths)

    def run(self, task: Task) -> Result:
        try:
            self.scheduler.submit(task.job)
            self.scheduler.run_until(lambda: task.job.done)
        finally:
            task.job.cancelled = True
        return task.result()

    def stream(self, task: Task) -> Generator[Chunk, None, None]:
        task.answer.chunks = chunks = deque[Chunk]()
        try:
            self.scheduler.submit(task.job)
            while not task.job.done or chunks:
                self.scheduler.run_until(lambda: chunks or task.job.done)
                while chunks:
                    yield chunks.popleft()
            task.result()
        finally:
            task.job.cancelled = True

    def in_order(
        self, tasks: Iterable[Task | HeadlongError], batch_size: int
    ) -> Generator[Result | HeadlongError, None, None]:
        """Runs up to `batch_size` tasks at once, and takes a new one as soon as one ends."""
        unstarted = iter(tasks)
        queue: deque[Task | HeadlongError] = deque()
        running: list[Job] = []
        try:
            while True:
                running[:] = [job for job in running if not job.done]
                while len(running) < batch_size and len(queue) < _WAITING_BATCHES * batch_size:
                    if (task := next(unstarted, None)) is None:
                        break
                    queue.append(task)
                    if isinstance(task, Task):
                        running.append(task.job)
                        self.scheduler.submit(task.job)
                if not queue:
                    return
                if isinstance(queue[0], Task) and not queue[0].job.done:
                    self.scheduler.run_until(lambda: any(job.done for job in running))
                while queue and (isinstance(queue[0], HeadlongError) or queue[0].job.done):
                    task = queue.popleft()
                    yield task if isinstance(task, HeadlongError) else task.outcome()
        finally:
            for job in running:
                job.cancelled = True


def _parsed(schema: object, text: str) -> object:
    """None if a stop string has cut the answer, or a Pydantic model's own validator refuses it."""
    try:
        return getattr(schema, "model_validate_json", json.loads)(text)
    except (ValueError, RecursionError):
        return None
