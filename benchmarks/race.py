"""Times contenders on the same prompts, taking turns."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.contenders import Contender, Output

# Long enough for the last contender's threads to stop spinning.
PAUSE_SECONDS = 0.05


@dataclass
class Lap:
    turn_seconds: list[float] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(len(output.token_ids) for output in self.outputs)

    @property
    def rate(self) -> float:
        return self.tokens / sum(self.turn_seconds)

    @property
    def tokens_a_pass(self) -> float:
        return self.tokens / sum(output.passes for output in self.outputs)

    def count_equal(self, other: "Lap") -> int:
        pairs = zip(self.outputs, other.outputs, strict=True)
        return sum(ours.token_ids == theirs.token_ids for ours, theirs in pairs)

    def equal_to(self, other: "Lap") -> str:
        return f"{self.count_equal(other)} of {len(self.outputs)}"


def race(
    contenders: Mapping[str, Contender], prompts: Sequence[str], limit: int, batch_size: int = 1
) -> dict[str, Lap]:
    for contender in contenders.values():
        contender(["Hello."], 2)  # The first pass pays for page faults.
    names = list(contenders)
    laps = {name: Lap() for name in names}
    for number, first in enumerate(range(0, len(prompts), batch_size)):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            time.sleep(PAUSE_SECONDS)
            started = time.perf_counter()
            laps[name].outputs += contenders[name](prompts[first : first + batch_size], limit)
            laps[name].turn_seconds.append(time.perf_counter() - started)
    return laps
