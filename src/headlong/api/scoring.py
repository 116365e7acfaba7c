"""Requests for the log-probabilities of a given text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from headlong.api.runner import RequestRunner, Task
from headlong.core import checks
from headlong.core.batch import Steps
from headlong.core.errors import HeadlongError, TooLongError
from headlong.core.options import FIELDS, PROMPT, tagged
from headlong.core.request import Request
from headlong.core.result import Logprob, Stats
from headlong.engine.scheduler import Job
from headlong.engine.score import score

_OPTIONS = sorted({*tagged(FIELDS, PROMPT), "logprobs", "tools"} - {"truncate"})


def score_continuation(
    runner: RequestRunner, prompt: object, continuation: object, given: Mapping[str, object]
) -> list[Logprob]:
    builder, scheduler = runner.builder, runner.scheduler
    options = builder.options(given)
    for name in given.keys() - _OPTIONS:
        raise HeadlongError(f"score has no use for {name}. It takes {', '.join(_OPTIONS)}.")
    _require_causal(runner)
    request = builder.build(prompt, replace(options, max_new_tokens=checks.MAX_COUNT))
    if (forced := request.options.forced_bos_token_id) is not None and len(request.prompt) == 1:
        request = replace(request, prompt=[*request.prompt, forced])
    tokens = _tokens_of(runner, request, continuation)
    if len(tokens) > request.max_new_tokens:
        raise TooLongError(
            f"The continuation is too long: the context has room for {request.max_new_tokens} "
            "tokens after the prompt."
        )
    found: list[Logprob] = []

    def loop() -> Steps[None]:
        found.extend((yield from score(scheduler, request, tokens, Stats(), scheduler.tenant)))

    scheduler.run_all([Job(loop(), len(request.input) + len(tokens))] if tokens else [])
    return found


def _tokens_of(runner: RequestRunner, request: Request, continuation: object) -> Sequence[int]:
    prompts = runner.builder.prompts
    if not isinstance(continuation, str):
        tokens = checks.token_ids("the continuation", continuation)
        checks.in_vocabulary("The continuation", tokens, runner.builder.vocabulary_size)
        return tokens
    if len(text := checks.text("The continuation", continuation)) > prompts.most_characters:
        raise TooLongError(f"The continuation has too many tokens in {len(text)} characters.")
    tokenizer = prompts.tokenizer
    return (tokenizer.encode_inside if request.continues_prompt else tokenizer.encode_answer)(text)


def with_prompt_work(runner: RequestRunner, task: Task, scores: bool, generates: bool) -> Task:
    """The task first prefills its prompt by itself, and if asked to, scores it."""
    _require_causal(runner)
    scheduler, request, answer = runner.scheduler, task.request, task.answer
    if scores and scheduler.backend.encoder:
        raise HeadlongError("This model has an encoder, which gives its input no probabilities.")
    known = 1 if scores else len(request.prompt)
    start, rest = replace(request, prompt=request.prompt[:known]), request.prompt[known:]
    found: list[Logprob] = []

    def loop() -> Steps[None]:
        answer.start_clock()
        tenant = runner.tenant or scheduler.tenant
        found.extend((yield from score(scheduler, start, rest, answer.stats, tenant)))
        if generates:
            yield from task.job.loop
        else:
            answer.end_empty()

    return replace(task, job=Job(loop(), task.job.slots), scored=found if scores else None)


def _require_causal(runner: RequestRunner) -> None:
    if runner.scheduler.backend.masking:
        raise HeadlongError("A diffusion model has no log-probabilities for a given text.")
