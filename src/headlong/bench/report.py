"""What a benchmark finds. As JSON, these fields are its stored format."""

from dataclasses import dataclass

FORMAT_VERSION = 1
PLAIN = "none"
EXACT = "exact"
CEILING = "perfect draft"


@dataclass(frozen=True, kw_only=True)
class Speed:
    tokens_per_second: float
    # Over plain decoding of the same rows, at the same concurrency.
    speed_up: float
    tokens_per_pass: float
    rows: int
    identical: int


@dataclass(frozen=True, kw_only=True)
class MethodReport:
    # The drafter, and after it the verifier unless that is exact.
    name: str
    drafter: str
    verifier: str
    # The verifier's: whether outputs that differ from plain decoding are worse, or only others.
    guarantee: str
    speed: Speed
    # The share of the time that was spent drafting.
    drafting_share: float
    # The acceptance rate of the first, second, ... draft token, given those before it.
    acceptance_by_position: list[float]
    by_category: dict[str, Speed]
    by_concurrency: dict[int, Speed]
    # BLEU and chrF, where rows have references.
    quality: dict[str, float]
    # Of the answers' tokens under the model itself. It needs no references.
    mean_logprob: float | None


@dataclass(frozen=True, kw_only=True)
class Report:
    format_version: int = FORMAT_VERSION
    model: str
    methods: list[MethodReport]
    # Seconds for a pass, by its rows.
    pass_seconds: dict[int, float]
