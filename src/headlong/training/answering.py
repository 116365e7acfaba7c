"""The first part of a run: the target answers as many prompts as time and space allow."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing

from headlong.api.runner import RequestRunner
from headlong.backends.machine import usable_memory
from headlong.core.errors import HeadlongError
from headlong.training.budget import Budget
from headlong.training.examples import Example, Shard
from headlong.training.folder import RunFolder
from headlong.training.prompts import written_prompts
from headlong.training.recording import Prepare, PromptRow, Recorded, record

_SHARD_SECONDS = 20.0
# Of the memory, and of the disk's free space. Answers that had to be read anew would stall steps.
_SPACE_SHARE = 0.5
_MIN_ANSWERS = 16


class Answering:
    """Goes on after the shards that are there."""

    def __init__(
        self,
        rows: Sequence[PromptRow] | None,
        folder: RunFolder,
        budget: Budget,
        say: Callable[[str], None],
    ) -> None:
        """Without `rows`, the model writes its own prompts."""
        self._rows, self._folder, self._budget, self._say = rows, folder, budget, say
        # By its id, the number of each row that is being answered.
        self._numbers: dict[int, int] = {}
        earlier = folder.shards(())
        self._answered = {number for shard in earlier for number in shard.examples}
        self._saved_at = sum(shard.seconds for shard in earlier)
        self._bytes = folder.shard_bytes()
        self._pending: dict[int, Example] = {}
        budget.add(self._saved_at)

    def run(
        self,
        runner: RequestRunner,
        prepare: Prepare,
        wanted: Recorded,
        share: float,
        options: Mapping[str, object],
    ) -> None:
        if self._rows is None:
            numbered = written_prompts(runner, max(self._answered, default=-1) + 1, options)
        else:
            numbered = enumerate(self._rows)
        budget, rows = self._budget, self._while_time_and_space_last(numbered, share)
        with closing(record(runner, rows, prepare, wanted, lambda: budget.signal)) as outcomes:
            for row, outcome in outcomes:
                self._take(row, outcome)
                if budget.spent > self._saved_at + _SHARD_SECONDS:
                    self._save()
        self._save()

    def _while_time_and_space_last(
        self, numbered: Iterable[tuple[int, PromptRow]], share: float
    ) -> Iterator[PromptRow]:
        budget = self._budget
        space = _SPACE_SHARE * min(usable_memory(), self._folder.free_bytes() + self._bytes)
        for number, row in numbered:
            late = budget.spent > share * budget.seconds
            if budget.signal:
                return
            if (late or self._bytes > space) and len(self._answered) >= _MIN_ANSWERS:
                self._say(f"There is no {'time' if late else 'space'} to answer more prompts.")
                return
            if number not in self._answered:
                self._numbers[id(row)] = number
                yield row

    def _take(self, row: PromptRow, outcome: Example | HeadlongError) -> None:
        number = self._numbers.pop(id(row))
        if isinstance(outcome, Example):
            self._pending[number] = outcome
            self._answered.add(number)
            self._bytes += sum(part.nbytes for part in outcome.parts().values())
        elif not self._budget.signal:
            self._say(f"Line {row.line} is left out: {outcome}")

    def _save(self) -> None:
        if not self._pending:
            return
        now = self._budget.spent
        self._folder.add_shard(Shard(self._pending, now - self._saved_at))
        self._pending, self._saved_at = {}, now
        whose = "its own" if self._rows is None else len(self._rows)
        self._say(f"The model has answered {len(self._answered)} of {whose} prompts.")
