"""The speculative loop: guess, check every guess in one pass, keep what stands."""

from contextlib import closing

from headlong.core.draft import Draft
from headlong.core.request import Request
from headlong.core.rows import Steps
from headlong.decoding.answer import Answer
from headlong.decoding.scheduler import Scheduler
from headlong.decoding.sequence import CachedSequence
from headlong.parts.drafter import Drafter, Room
from headlong.parts.verifiers import Verifier

# A longer prompt is read in several passes. That bounds the working memory, and the time for
# which other requests and Ctrl-C must wait.
PREFILL_ROWS = 512


def speculate(
    scheduler: Scheduler, request: Request, drafter: Drafter, verifier: Verifier, answer: Answer
) -> Steps[None]:
    answer.start_clock()
    drafting = drafter.start(request, scheduler.experience)
    with closing(scheduler.new_sequence()) as sequence:
        certain = yield from _read_input(scheduler, request, sequence, answer)
        while not answer.finished:
            length = len(answer.tokens)
            depth = request.max_new_tokens - length - 1
            room = Room(depth, scheduler.costs, len(certain) - 1, scheduler.requests)
            proposal = drafting.propose(room)
            draft = proposal if isinstance(proposal, Draft) else (yield from proposal)
            draft = draft.within(depth, scheduler.backend.vocabulary_size)

            scores = yield sequence.rows(certain, draft)
            accepted = verifier.verify(draft, scores, answer)

            sequence.accept(accepted)
            drafting.advance(answer.tokens[length:])
            answer.end_pass(draft, accepted)
            if length == 0 or answer.finished:
                sequence.offer_for_reuse()
            certain = answer.tokens[-1:]


def _read_input(
    scheduler: Scheduler, request: Request, sequence: CachedSequence, answer: Answer
) -> Steps[list[int]]:
    """Returns the end of the prompt, which is left to share its pass with the first draft."""
    if encoder := scheduler.backend.encoder:
        yield sequence.encoder_rows(encoder, request.input)
    else:
        answer.stats.reused_tokens = sequence.reuse(request.prompt[:-1])
    while len(rest := request.prompt[len(sequence.tokens) :]) > PREFILL_ROWS:
        yield sequence.rows(rest[:PREFILL_ROWS], scored=False)
        sequence.accept()
        answer.stats.passes += 1
    return list(rest)
