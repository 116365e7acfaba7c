"""The loop for diffusion models: look at the masks, fill some, and write out what is settled."""

from contextlib import closing
from dataclasses import dataclass

from headlong.core.batch import SequenceRows, Steps
from headlong.core.draft import NO_DRAFT
from headlong.core.result import Logprob
from headlong.diffusion.rules import UnmaskingRules
from headlong.diffusion.state import DenoisingState, Proposal
from headlong.engine.answer import Answer
from headlong.engine.scheduler import Scheduler
from headlong.kvcache.bidirectional import BidirectionalCache
from headlong.search.context import RequestContext


def unmask(
    scheduler: Scheduler, context: RequestContext, rules: UnmaskingRules, answer: Answer
) -> Steps[None]:
    """The rules refuse at once what they cannot serve; the passes wait for the scheduler."""
    fill = rules.start(context)
    request, backend, masking = context.request, scheduler.backend, scheduler.backend.masking

    def loop() -> Steps[None]:
        assert masking is not None
        assert masking.token is not None
        answer.start_clock()
        start = len(request.prompt)
        # A block is always whole, as in training, even if the answer may not use all of it.
        masks = request.max_new_tokens + -request.max_new_tokens % (masking.block or 1)
        state = (*request.prompt, *(request.input[start:] or [masking.token] * masks))
        cache = BidirectionalCache(backend.decoder, masking, scheduler.slots, start)
        with closing(context), closing(cache):
            end, output = start + request.max_new_tokens, _DenoisedAnswer(answer, context)
            yield from fill(DenoisingState(context, cache, state, end, output))
            answer.extend_pass()

    return loop()


@dataclass
class _DenoisedAnswer:
    answer: Answer
    context: RequestContext

    @property
    def finished(self) -> bool:
        return self.answer.finished

    def write(self, token: int, proposal: Proposal | None) -> None:
        request, logprob = self.context.request, proposal and proposal.logprob
        if proposal is None and request.options.logprobs is not None:
            text = request.vocabulary.decode([token], special=True)
            logprob = Logprob(token_id=token, token=text, logprob=0.0)
        self.answer.add(token, logprob or None)

    def begin_pass(self) -> None:
        if self.answer.stats.passes:
            self.answer.extend_pass()

    def count_pass(self, rows: SequenceRows) -> None:
        positions = [position for part in rows.parts for position in part.positions]
        start = len(self.context.request.prompt)
        self.answer.trace.lap_model(sum(at < start for at in positions) / len(positions))
        self.answer.end_pass(NO_DRAFT, ())

    def note_filled(self, index: int, token: int) -> None:
        self.answer.trace.note_filled(index, token)

    def count_drafts(self, drafted: int, accepted: int) -> None:
        self.answer.stats.drafted += drafted
        self.answer.stats.accepted += accepted
