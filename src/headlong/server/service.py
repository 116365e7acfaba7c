"""A model of text as a server uses it: for tenants, and within limits."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, cast

from headlong.api.diffusion import USUAL_MASKS
from headlong.api.engine_thread import EngineThread, Ticket
from headlong.api.model import Model, runner_of
from headlong.api.runner import RequestRunner, Task
from headlong.api.scoring import with_prompt_work
from headlong.core.errors import HeadlongError, TooLongError
from headlong.engine.registry import parse_guides, parse_search
from headlong.engine.scheduler import Tenant
from headlong.server.capacity import BoundedService
from headlong.server.errors import ApiError, as_api_error
from headlong.server.fields import CompletionRequest
from headlong.server.settings import MAX_BODY_BYTES, MAX_PATHS, Settings
from headlong.server.workers import CancellableTokenizer, check_cancelled
from headlong.tokenizer.base import Tokenizer

# On a CPU a prefill chunk of this many rows is as efficient as a longer one, for which the other
# requests would wait. The first figure is for a request that is alone.
_PREFILL_ROWS = 256, 64
# For each token that an answer may have. More of a prediction would only take memory.
_PREDICTED_CHARACTERS = 8
# Tokenising takes about 200 bytes for each byte of text, so only a few large bodies go at once.
_MAX_SMALL_BODY = 2**16
_MAX_LARGE_BODIES = 4


@dataclass(frozen=True)
class ServingPlan:
    """How a request is served."""

    request: CompletionRequest
    options: dict[str, Any]
    # For each prompt.
    tasks: int
    # How many prompts are answered at once. The others follow as those end.
    window: int


class Service(BoundedService):
    def __init__(self, model: Model, settings: Settings) -> None:
        runner = runner_of(model)
        scheduler = runner.scheduler
        self.tokenizer = cast("Tokenizer", CancellableTokenizer(runner.builder.prompts.tokenizer))
        prompts = replace(runner.builder.prompts, tokenizer=self.tokenizer)
        self._builder = replace(runner.builder, prompts=prompts)
        self._runner = replace(runner, builder=self._builder)
        self.context_length, self.vocabulary_size = (
            prompts.context_length,
            runner.builder.vocabulary_size,
        )
        # This finds bad defaults and loads a draft model before any request comes.
        trial: dict[str, Any] = {**settings.options, "min_new_tokens": 0, "max_new_tokens": 1}
        trial |= {"required_words": None, "glossary": None, "unmask": None}
        masking = scheduler.backend.masking
        model.generate([masking.token or 0 if masking else 0], **self._without_idle_reward(trial))
        options = runner.builder.options(settings.options)
        if (options.max_new_tokens or 0) > settings.token_limit:
            if "max_new_tokens" in settings.options:
                raise HeadlongError("--max-new-tokens is above --token-limit.")
            options = replace(options, max_new_tokens=settings.token_limit)
        self.end_tokens, defaults = options.eos_token_id, runner.builder.defaults
        usual = defaults.max_length and min(defaults.max_length, settings.token_limit)
        # Behind an encoder, the checkpoint's own limit on the answer holds.
        own = usual - 1 if usual and runner.builder.prompts.has_encoder else settings.token_limit
        own = min(own, USUAL_MASKS) if masking else own
        self._usual_limit = options.max_new_tokens or max(1, own)

        tags = prompts.chat_format.reasoning
        closing = self.tokenizer.added_token(tags.closing) if tags else None
        self.can_end_reasoning = closing is not None and not masking

        if model.device == "cpu":
            scheduler.prefill_rows = _PREFILL_ROWS
        super().__init__(scheduler, settings)
        self._large_bodies = asyncio.Semaphore(_MAX_LARGE_BODIES)
        self._engine = EngineThread(stays=True)

    def submit(self, ticket: Ticket, key: int | None) -> None:
        for task in ticket.tasks:
            task.job.owner = key
        self._engine.submit(self._runner.scheduler, ticket)

    def turn(self, body_bytes: int) -> AbstractAsyncContextManager[None]:
        """To parse and tokenise a body. A small one never waits."""
        return self._large_bodies if body_bytes > _MAX_SMALL_BODY else nullcontext()

    def _without_idle_reward(self, given: dict[str, Any]) -> dict[str, Any]:
        """The server's reward is there for the requests that ask for a method which reads it."""
        options = self._builder.options(given)
        methods = [parse_search(options), *parse_guides(options)]
        used = any(method and "reward" in method.uses for method in methods)
        return given if used else given | {"reward": None}

    def plan(self, request: CompletionRequest) -> ServingPlan:
        given = {"max_new_tokens": self._usual_limit, **request.options}
        options = self._builder.options(given)
        # Greedy choices are all alike, so only one is computed.
        tasks = request.n if options.temperature else 1
        if tasks > self._capacity:
            raise ApiError(400, f"This server has room for {self._capacity} choices in all.", "n")
        paths = tasks * (search.width(options) if (search := parse_search(options)) else 1)
        if paths > MAX_PATHS:
            message = f"The request would follow {paths} paths, and the limit is {MAX_PATHS}."
            raise ApiError(400, message, "search" if options.search else "num_beams")
        window = min(len(request.prompts), MAX_PATHS // paths, self._capacity // tasks)
        useful = options.prediction[: _PREDICTED_CHARACTERS * self.settings.token_limit]
        given = self._without_idle_reward(given | {"prediction": useful})
        # The later prompts are prepared when their turn comes, which is too late to refuse them.
        later = replace(options, prediction="", json_schema=None, regex=None, grammar=None)
        for prompt in request.prompts[window:]:
            with _blaming_the_prompt(request):
                self._builder.build(prompt, later)
        return ServingPlan(request, given, tasks, window)

    def prepare(self, plan: ServingPlan, tenant: Tenant, number: int) -> list[Task]:
        """The tasks of one prompt. Choice i is sampled with the seed plus i."""
        runner, seed = replace(self._runner, tenant=tenant), plan.options.get("seed")
        request, tasks = plan.request, []
        scores = request.echo and plan.options.get("logprobs") is not None
        for choice in range(plan.tasks):
            check_cancelled()
            seeded = {"seed": (seed + choice) % 2**64} if isinstance(seed, int) else {}
            with _blaming_the_prompt(plan.request):
                task = self._fit(runner, request.prompts[number], plan.options | seeded)
            if scores or not request.generates:
                task = with_prompt_work(runner, task, scores, request.generates)
            tasks.append(task)
        return tasks

    def tokens(self, request: CompletionRequest) -> Sequence[int]:
        """Those of its first prompt, however many they are."""
        prompts = replace(self._builder.prompts, context_length=MAX_BODY_BYTES)
        return prompts.encode(request.prompts[0], self._builder.options(request.options)).tokens

    def _fit(self, runner: RequestRunner, prompt: object, options: dict[str, Any]) -> Task:
        """An answer may fill what the cache has left."""
        task = runner.prepare(prompt, options)
        if task.job.slots <= self._slots:
            return task
        prompt_tokens = task.answer.stats.prompt_tokens
        left = (self._slots // task.copies - prompt_tokens) // task.paths
        if left < (shortest := options.get("min_new_tokens") or 1):
            needed = task.copies * (prompt_tokens + task.paths * shortest)
            raise TooLongError(
                f"The prompt and the shortest answer have {needed} tokens, and this server's "
                f"cache holds {self._slots}."
            )
        return runner.prepare(prompt, options | {"max_new_tokens": left})


@contextmanager
def _blaming_the_prompt(request: CompletionRequest) -> Iterator[None]:
    try:
        yield
    except TooLongError as error:
        raise as_api_error(error, "messages" if request.chat else "prompt") from None
