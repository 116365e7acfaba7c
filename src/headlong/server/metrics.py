"""What /metrics reports."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from headlong.core.result import Result
from headlong.engine.scheduler import Scheduler
from headlong.speech.transcript import Transcript

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_TOTALS = {
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts."),
    "reused_tokens": ("cached_tokens", "Tokens of prompts that were found in the cache."),
    "drafted": ("drafted_tokens", "Draft tokens."),
    "accepted": ("accepted_tokens", "Draft tokens that were accepted."),
    "passes": ("passes", "Passes of the model, counted for each answer that took part."),
}


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="headlong", registry=registry)
        histogram = partial(Histogram, namespace="headlong", registry=registry, buckets=_SECONDS)
        self.requests = counter(
            "requests", "Completions by status; 499 is a disconnect.", ["status"]
        )
        self.latency = histogram("request_seconds", "From a request's arrival to its last token.")
        self.first_token = histogram("first_token_seconds", "From its arrival to its first token.")
        self._generated = counter("generated_tokens", "Tokens of finished answers.")
        self._totals = {field: counter(*about) for field, about in _TOTALS.items()}
        self._drafted = self._accepted = 0
        for name, meaning, read in (
            (
                "queue_length",
                "Answers that wait to join the batch.",
                lambda: len(scheduler.waiting),
            ),
            ("running", "Answers in the batch.", lambda: scheduler.requests),
            ("cache_tokens", "Tokens in the KV cache.", lambda: scheduler.slots.in_use),
            ("acceptance_rate", "Accepted over drafted tokens, so far.", self._acceptance),
        ):
            Gauge(name, meaning, namespace="headlong", registry=registry).set_function(read)

    def count(self, result: Result | Transcript) -> None:
        self._generated.inc(len(result.token_ids))
        for field, total in self._totals.items():
            total.inc(getattr(result.stats, field))
        self._drafted += result.stats.drafted
        self._accepted += result.stats.accepted

    def _acceptance(self) -> float:
        return self._accepted / max(1, self._drafted)
