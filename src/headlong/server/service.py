"""A model as a server uses it: for tenants, within limits, and with room for only so much."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from headlong.core.errors import HeadlongError, TooLongError
from headlong.generator.model import Model
from headlong.generator.runner import Task
from headlong.generator.unmasking import USUAL_MASKS
from headlong.parts.registry import parse_guides, parse_search
from headlong.server.engine import Engine
from headlong.server.errors import ApiError, as_api_error
from headlong.server.fields import Order
from headlong.server.metrics import Metrics
from headlong.server.settings import MOST_PATHS, Settings

# On a CPU a pass of this many rows of a prompt is as efficient as a longer one, for which the other
# requests would wait. The first figure is for a request that is alone.
_PREFILL_ROWS = 256, 64
_LATENCY_RATE = 0.1
# For each token that an answer may have. More of a prediction would only take memory.
_PREDICTED_CHARACTERS = 8
_LONGEST_RETRY_SECONDS = 60


class Service:
    def __init__(self, model: Model, settings: Settings) -> None:
        runner, scheduler = model._runner, model._runner.scheduler
        self.settings, self._builder = settings, runner.builder
        self.tokenizer = runner.builder.prompts.tokenizer
        # This finds bad defaults and loads a drafting model before any request comes.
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

        if model.device == "cpu":
            scheduler.prefill_rows = _PREFILL_ROWS
        scheduler.slot_budget = self._slots = settings.cache_tokens or scheduler.slot_budget
        tenants = scheduler.new_tenants(len(settings.keys) or 1)
        self._runners = [replace(runner, tenant=tenant) for tenant in tenants]
        self.engine = Engine(scheduler, settings.batch_size)
        self.metrics = Metrics(self.engine, scheduler.slots)
        self._taken, self._usual_seconds = 0, 1.0

    def copies(self, order: Order) -> int:
        """Greedy choices are all alike, so only one is computed."""
        temperature = order.options.get("temperature", self._builder.defaults.options.temperature)
        return 1 if temperature else order.n

    @contextmanager
    def place(self, count: int) -> Iterator[None]:
        """Room for this many answers, from before they are tokenised until they have been sent."""
        room = self.settings.batch_size + self.settings.queue_size
        if count > room:
            raise ApiError(400, f"This server has room for {room} choices in all.", "n")
        if self._taken + count > room:
            seconds = min(math.ceil(self._usual_seconds / 2), _LONGEST_RETRY_SECONDS)
            message = "The server's queue is full. Try again later."
            raise ApiError(429, message, None, "rate_limit_exceeded", {"Retry-After": str(seconds)})
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count

    def _without_idle_reward(self, given: dict[str, Any]) -> dict[str, Any]:
        """The server's reward is there for the requests that ask for a method which reads it."""
        options = self._builder.options(given)
        methods = [parse_search(options), *parse_guides(options)]
        used = any(method and "reward" in method.uses for method in methods)
        return given if used else given | {"reward": None}

    def _within_limits(self, given: dict[str, Any], choices: int) -> dict[str, Any]:
        options = self._builder.options(given)
        if (search := parse_search(options)) and (
            width := choices * search.width(options)
        ) > MOST_PATHS:
            message = f"The request would follow {width} paths, and the limit is {MOST_PATHS}."
            raise ApiError(400, message, "search" if options.search else "num_beams")
        useful = options.prediction[: _PREDICTED_CHARACTERS * self.settings.token_limit]
        return self._without_idle_reward(given | {"prediction": useful})

    def note_latency(self, seconds: float) -> None:
        self.metrics.latency.observe(seconds)
        self._usual_seconds += (seconds - self._usual_seconds) * _LATENCY_RATE

    def prepare(self, order: Order, tenant: int) -> list[Task]:
        """Choice i of a prompt is sampled with the seed plus i."""
        runner, seed = self._runners[tenant], order.options.get("seed")
        tasks, count = [], len(order.prompts) * order.n // self.copies(order)
        try:
            for prompt in order.prompts:
                for choice in range(order.n // self.copies(order)):
                    seeded = {"seed": (seed + choice) % 2**64} if isinstance(seed, int) else {}
                    options = {"max_new_tokens": self._usual_limit, **order.options, **seeded}
                    task = runner.prepare(prompt, options := self._within_limits(options, count))
                    # Without a limit of its own, an answer may fill what the cache has left.
                    left = (
                        self._slots // task.readings - task.answer.stats.prompt_tokens
                    ) // task.paths
                    if task.job.slots > self._slots:
                        if left < 1 or "max_new_tokens" in order.options:
                            raise TooLongError(
                                f"The prompt and the longest answer have {task.job.slots} tokens, "
                                f"and this server's cache holds {self._slots}."
                            )
                        task = runner.prepare(prompt, options | {"max_new_tokens": left})
                    tasks.append(task)
        except TooLongError as error:
            raise as_api_error(error, "messages" if order.chat else "prompt") from None
        return tasks
