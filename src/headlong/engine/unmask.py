"""The loop for diffusion models: look at the masks, fill some, and write out what is settled."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from headlong.core.batch import Rows, Steps
from headlong.core.draft import NO_DRAFT
from headlong.core.result import Logprob
from headlong.core.trace import Phase
from headlong.diffusion.rules import Filling, Proposal
from headlong.diffusion.state import Board, Rules
from headlong.engine.answer import Answer
from headlong.engine.scheduler import Scheduler
from headlong.kvcache.bidirectional import Sheet
from headlong.search.context import Kit


def unmask(scheduler: Scheduler, kit: Kit, rules: Rules, answer: Answer) -> Steps[None]:
    """The rules refuse at once what they cannot serve; the passes wait for the scheduler."""
    prepare = rules.score.start(kit) if rules.score else None
    return _loop(scheduler, kit, rules, rules.commit.start(kit), prepare, answer)


def _loop(
    scheduler: Scheduler,
    kit: Kit,
    rules: Rules,
    fill: Filling,
    prepare: Callable[[Board], Callable[[int, float, int], float]] | None,
    answer: Answer,
) -> Steps[None]:
    request, masking = kit.request, scheduler.backend.masking
    assert masking is not None
    assert masking.token is not None
    answer.start_clock()
    start = len(request.prompt)
    # A block is always whole, as in training, even if the answer may not use all of it.
    masks = request.max_new_tokens + -request.max_new_tokens % (masking.block or 1)
    state = (*request.prompt, *(request.input[start:] or [masking.token] * masks))
    sheet = Sheet(scheduler.backend.decoder, masking, scheduler.slots, start)
    with closing(kit), closing(sheet):
        end = start + request.max_new_tokens
        board = Board(kit, rules, sheet, state, end, _Witness(answer, kit))
        board.weigh = prepare(board) if prepare else None
        board.publish()
        yield from fill(board)
        answer.trace.lap(Phase.CHECKING)
        answer.trace.extend_pass(len(answer.tokens))
        answer.publish()


@dataclass
class _Witness:
    answer: Answer
    kit: Kit

    @property
    def finished(self) -> bool:
        return self.answer.finished

    def write(self, token: int, proposal: Proposal | None) -> None:
        request, logprob = self.kit.request, proposal and proposal.logprob
        if proposal is None and request.options.logprobs is not None:
            text = request.vocabulary.decode([token], special=True)
            logprob = Logprob(token_id=token, token=text, logprob=0.0)
        self.answer.add(token, logprob or None)

    def begin_pass(self) -> None:
        if self.answer.stats.passes:
            self.answer.trace.lap(Phase.CHECKING)
            self.answer.trace.extend_pass(len(self.answer.tokens))
            self.answer.publish()

    def count_pass(self, rows: Rows) -> None:
        positions = [position for part in rows.parts for position in part.positions]
        start = len(self.kit.request.prompt)
        self.answer.trace.lap_model(sum(at < start for at in positions) / len(positions))
        self.answer.end_pass(NO_DRAFT, ())

    def note_filled(self, index: int, token: int) -> None:
        self.answer.trace.note_filled(index, token)

    def note_guesses(self, drafted: int, accepted: int) -> None:
        self.answer.stats.drafted += drafted
        self.answer.stats.accepted += accepted
