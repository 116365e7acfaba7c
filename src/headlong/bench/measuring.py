"""Times the methods end to end. They take turns, and each runs each prompt once."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from headlong.api.runner import RequestRunner
from headlong.bench.likelihood import Scorer
from headlong.bench.passes import time_passes
from headlong.bench.probes import DraftCounts, Perfect, Watched
from headlong.bench.report import CEILING, EXACT, PLAIN, MethodReport, Report, Speed
from headlong.core.errors import HeadlongError, HeadlongWarning, missing_extra
from headlong.core.method import Guarantee
from headlong.core.options import Options
from headlong.core.request import Request
from headlong.core.result import Result
from headlong.engine.registry import parse_drafter, parse_unmasking, parse_verifier
from headlong.speculative.drafter import DraftMethod

# Deeper draft tokens are too rare for their acceptance rates to mean much.
_POSITIONS = 16
# Short turns follow the machine's changing speed; long ones keep the batch full.
_BATCHES_A_TURN = 2


@dataclass(frozen=True)
class Sample:
    prompt: object
    options: Mapping[str, object]
    category: str | None = None
    references: Sequence[str] = ()


class _Timed(NamedTuple):
    results: list[Result]
    seconds: float


class _Pairing(NamedTuple):
    drafter: str
    verifier: str = EXACT
    # For a diffusion model.
    rules: str | None = None

    @property
    def guarantee(self) -> Guarantee:
        parts = parse_unmasking(Options().updated({"unmask": self.rules}))
        changes = any(part.guarantee is Guarantee.CHANGES_OUTPUT for part in parts)
        return Guarantee.CHANGES_OUTPUT if changes else parse_verifier(self.verifier).guarantee

    @property
    def name(self) -> str:
        if self.rules:
            return self.rules
        return self.drafter if self.verifier == EXACT else f"{self.drafter} + {self.verifier}"


_BASELINE, _PERFECT = _Pairing(PLAIN), _Pairing(CEILING)


@dataclass
class _Measurements:
    runner: RequestRunner
    counts: DraftCounts = field(default_factory=DraftCounts)
    single: list[_Timed] = field(default_factory=list)
    batched: dict[int, list[_Timed]] = field(default_factory=dict)


def measure(
    model: str,
    runner: RequestRunner,
    samples: Sequence[Sample],
    methods: Sequence[str],
    concurrencies: Sequence[int],
    on_turn: Callable[[], None] = lambda: None,
    verifiers: Sequence[str] = (EXACT,),
) -> Report:
    """`on_turn` is called after each sample and each concurrency."""
    with warnings.catch_warnings(action="ignore", category=HeadlongWarning):
        builder = runner.builder
        requests = [builder.build(s.prompt, builder.options(s.options)) for s in samples]
    if runner.scheduler.backend.masking:
        ceilings = list[_Pairing]()
        pairings = [_BASELINE, *(_Pairing(PLAIN, rules=one) for one in dict.fromkeys(methods))]
    else:
        ceilings, pairings = [_PERFECT], _pairings(requests[0], methods, verifiers)
    drafters = {pairing: parse_drafter(pairing.drafter) for pairing in pairings}
    measured = {pairing: _Measurements(runner.afresh()) for pairing in (*pairings, *ceilings)}
    plain = measured[_BASELINE]
    pass_seconds = time_passes(runner.scheduler)  # First, so that it also pays for page faults.
    for number, sample in enumerate(samples):
        for pairing in [*_in_turn(pairings, number), *ceilings]:
            own = measured[pairing]
            drafter = drafters.get(pairing) or Perfect(plain.single[-1].results[0].token_ids)
            watched = Watched(drafter, own.counts)
            own.single.append(_run(own.runner, [sample], watched, pairing, 1))
        on_turn()
    for concurrency in concurrencies:
        runners = {pairing: runner.afresh() for pairing in pairings}
        size = _BATCHES_A_TURN * concurrency
        for number, first in enumerate(range(0, len(samples), size)):
            batch = samples[first : first + size]
            for pairing in _in_turn(pairings, number):
                timed = _run(runners[pairing], batch, drafters[pairing], pairing, concurrency)
                measured[pairing].batched.setdefault(concurrency, []).append(timed)
        on_turn()
    # With exact alone, all answers are the same.
    scorer = Scorer(runner.scheduler.afresh(), requests) if set(verifiers) != {EXACT} else None
    reports = [
        _summarise(pairing, one, plain, samples, scorer) for pairing, one in measured.items()
    ]
    return Report(model=model, methods=reports, pass_seconds=pass_seconds)


def _pairings(request: Request, methods: Sequence[str], verifiers: Sequence[str]) -> list[_Pairing]:
    """Plain decoding, then each drafter with each verifier that takes it."""
    pairings, refusals = [_BASELINE], {}
    for pairing in (_Pairing(method, verifier) for method in methods for verifier in verifiers):
        verifier, drafter = parse_verifier(pairing.verifier), parse_drafter(pairing.drafter)
        try:
            verifier.check(request, drafter)
        except HeadlongError as refusal:
            refusals[pairing] = refusal
        else:
            pairings.append(pairing)
    for pairing, reason in refusals.items():
        if all(taken.verifier != pairing.verifier for taken in pairings):
            raise reason
    for pairing, reason in refusals.items():
        warnings.warn(f"Left out {pairing.name}. {reason}", HeadlongWarning, stacklevel=3)
    return list(dict.fromkeys(pairings))


def _in_turn(pairings: list[_Pairing], number: int) -> list[_Pairing]:
    first = number % len(pairings)
    return pairings[first:] + pairings[:first]


def _run(
    runner: RequestRunner,
    samples: Sequence[Sample],
    drafter: DraftMethod,
    pairing: _Pairing,
    concurrency: int,
) -> _Timed:
    started = time.perf_counter()
    own = {"verifier": pairing.verifier, "unmask": pairing.rules, "draft": PLAIN}
    tasks = (
        runner.prepare(sample.prompt, {**sample.options, **own}, drafter) for sample in samples
    )
    results = []
    # Whoever made the samples has seen their warnings.
    with warnings.catch_warnings(action="ignore", category=HeadlongWarning):
        for outcome in runner.in_order(tasks, concurrency):
            if isinstance(outcome, HeadlongError):
                raise outcome
            results.append(outcome)
    return _Timed(results, time.perf_counter() - started)


def _summarise(
    pairing: _Pairing,
    ours: _Measurements,
    plain: _Measurements,
    samples: Sequence[Sample],
    scorer: Scorer | None,
) -> MethodReport:
    by_category = {}
    for category in sorted({sample.category for sample in samples if sample.category}):
        rows = [row for row, sample in enumerate(samples) if sample.category == category]
        by_category[category] = _speed(
            [ours.single[r] for r in rows], [plain.single[r] for r in rows]
        )
    counts, results = ours.counts, [timed.results[0] for timed in ours.single]
    answers = [result.token_ids for result in results]
    return MethodReport(
        name=pairing.name,
        drafter=pairing.drafter,
        verifier=pairing.verifier,
        guarantee=str(pairing.guarantee),
        speed=_speed(ours.single, plain.single),
        drafting_share=counts.drafting_seconds / sum(timed.seconds for timed in ours.single),
        acceptance_by_position=[
            counts.accepted[d] / counts.reached[d] for d in sorted(counts.reached)[:_POSITIONS]
        ],
        by_category=by_category,
        by_concurrency={n: _speed(timed, plain.batched[n]) for n, timed in ours.batched.items()},
        quality=_quality([result.text for result in results], samples),
        mean_logprob=scorer.mean_logprob(answers) if scorer else None,
    )


def _speed(ours: list[_Timed], plain: list[_Timed]) -> Speed:
    def rate(timings: list[_Timed]) -> float:
        tokens = sum(len(result.token_ids) for timed in timings for result in timed.results)
        return tokens / sum(timed.seconds for timed in timings)

    results, expected = ([r for timed in runs for r in timed.results] for runs in (ours, plain))
    return Speed(
        tokens_per_second=rate(ours),
        speed_up=rate(ours) / rate(plain),
        tokens_per_pass=sum(len(r.token_ids) for r in results)
        / sum(r.stats.passes for r in results),
        rows=len(results),
        identical=sum(a.token_ids == b.token_ids for a, b in zip(results, expected, strict=True)),
    )


def _quality(texts: list[str], samples: Sequence[Sample]) -> dict[str, float]:
    scored = [(text, s.references) for text, s in zip(texts, samples, strict=True) if s.references]
    if not scored:
        return {}
    try:
        from sacrebleu import BLEU, CHRF
    except ImportError:
        warnings.warn(
            str(missing_extra("bench", "Scoring the references")), HeadlongWarning, stacklevel=2
        )
        return {}
    # sacrebleu wants one stream for each n-th reference. A repeated one changes no score.
    most = max(len(references) for _, references in scored)
    streams = [[references[n % len(references)] for _, references in scored] for n in range(most)]
    answers = [text for text, _ in scored]
    return {
        "BLEU": BLEU(force=True).corpus_score(answers, streams).score,
        "chrF": CHRF().corpus_score(answers, streams).score,
    }
