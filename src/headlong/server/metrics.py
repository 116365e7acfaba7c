"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from headlong.core.result import Result
from headlong.kvcache.slots import SlotAllocator
from headlong.server.engine import EngineThread

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_TOTALS = {
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts."),
    "reused_tokens": ("cached_tokens", "Tokens of prompts that were found in the cache."),
    "drafted": ("drafted_tokens", "Tokens that were guessed."),
    "accepted": ("accepted_tokens", "Guesses that were right."),
    "passes": ("passes", "Passes of the model, counted for each answer that took part."),
}


class Metrics:
    def __init__(self, engine: EngineThread, slots: SlotAllocator) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"headlong_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"headlong_{name}", meaning, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Completions by status; 499 is a disconnect.", "status")
        self.latency = histogram("request_seconds", "From a request's arrival to its last token.")
        self.first_token = histogram("first_token_seconds", "From its arrival to its first token.")
        self._generated = counter("generated_tokens", "Tokens of finished answers.")
        self._totals = {field: counter(*about) for field, about in _TOTALS.items()}
        self._drafted = self._accepted = 0
        for name, meaning, read in (
            ("queue_length", "Answers that wait to join the batch.", lambda: engine.waiting),
            ("running", "Answers in the batch.", lambda: engine.running),
            ("cache_tokens", "Tokens whose keys are in the cache.", lambda: slots.in_use),
            ("acceptance_rate", "Right guesses over all, since the start.", self._acceptance),
        ):
            Gauge(f"headlong_{name}", meaning, registry=registry).set_function(read)

    def count(self, result: Result) -> None:
        self._generated.inc(len(result.token_ids))
        for field, total in self._totals.items():
            total.inc(getattr(result.stats, field))
        self._drafted += result.stats.drafted
        self._accepted += result.stats.accepted

    def _acceptance(self) -> float:
        return self._accepted / max(1, self._drafted)
