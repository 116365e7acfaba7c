"""The second model of a guide also drafts, and one pass of it serves both ends."""

from collections.abc import Sequence
from dataclasses import dataclass

from headlong.core.batch import Steps
from headlong.core.draft import NO_DRAFT, Distribution, Draft, Drawing, Origin
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option
from headlong.core.request import Request
from headlong.kvcache.token_tree import Path
from headlong.sampling.distributions import Dice, Thrower, distribution_of
from headlong.sampling.selector import Chooser
from headlong.speculative.drafter import Drafter, Drafting, Room
from headlong.speculative.merging import merged
from headlong.speculative.target import Target


@dataclass(frozen=True)
class Amateur(Drafter):
    name = "scd"
    summary = (
        "Speculative contrastive decoding: the second model of a guide drafts a chain, and the "
        "guide uses the same logits. With the verifier rejection, this is the paper's ratio test."
    )
    paper = "Yuan et al. (2024), Speculative Contrastive Decoding"
    gives_distributions = True

    length: int = count_option(3, 1, 32, "The tokens in a draft.")

    def prepare(self, request: Request, target: Target) -> None:
        if not any(isinstance(one, str) and "model" in one for one in request.options.guides):
            raise HeadlongError("scd needs a guide with a second model: contrastive:model=NAME.")

    def start(self, request: Request, target: Target) -> Drafting:
        return _Writing(request, self.length)


class _Writing(Drafting):
    def __init__(self, request: Request, length: int) -> None:
        self._chooser, self._seed, self._length = Chooser(request), request.seed, length
        self._answer: Path = ()

    def propose(self, room: Room) -> Steps[Draft]:
        side = next((side for name, side in room.sides.items() if isinstance(name, str)), None)
        if side is None:
            return NO_DRAFT
        chooser, path, drawn_from = self._chooser, self._answer, list[Distribution]()
        dice = Dice(self._seed, Thrower.DRAFTER, len(path))
        samples = room.drawing is not Drawing.ANY and chooser.sampler is not None
        side.keep([path])
        for _ in range(min(self._length, room.depth)):
            yield from side.score([path])
            if not samples:
                tokens = [token for token, _ in chooser.favourites(*side.scores(path), path, 1)]
            elif (distribution := distribution_of(chooser, *side.scores(path), path)) is None:
                break
            else:
                drawn_from.append(distribution)
                tokens = [dice.draw(distribution)]
            path = (*path, *tokens)
            if not tokens or tokens[0] in chooser.end_tokens:
                break
        return merged([path[len(self._answer) :]], Origin.MODEL, [drawn_from] if samples else None)

    def advance(self, tokens: Sequence[int]) -> None:
        self._answer = (*self._answer, *tokens)
