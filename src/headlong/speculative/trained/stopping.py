"""Rules for how far a stepwise drafter goes."""

import math
from collections.abc import Callable
from typing import NamedTuple

from headlong.core.batch import Steps
from headlong.speculative.trained.round import DraftRound

# Pacer checks its draft after every so many tokens.
PACER_BLOCK = 3


class LengthRule(NamedTuple):
    write: Callable[[DraftRound, float], Steps[None]]
    threshold: float = 0.0
    # The network that it needs beside the drafter's own.
    judge: str | None = None


def _fixed(current: DraftRound, _: float) -> Steps[None]:
    while (yield from current.step("step")):
        pass


def _while_confident(current: DraftRound, least: float) -> Steps[None]:
    while (yield from current.step("step")) and current.columns[-1][0][1] > least:
        pass


def _by_token(current: DraftRound, most_risk: float) -> Steps[None]:
    chance = 1.0
    while 1 - chance <= most_risk and (yield from current.step("step")):
        (logit,) = yield from current.judge("token", current.tokens[-1:], current.vectors(-1))
        chance *= _probability(logit)


def _by_round(current: DraftRound, _: float) -> Steps[None]:
    length = math.inf
    if current.states[0] is not None:
        (length,) = yield from current.judge("round", current.tokens, current.vectors(0))
    while len(current.columns) + 0.5 <= length and (yield from current.step("step")):
        pass


def _by_block(current: DraftRound, least: float) -> Steps[None]:
    while (yield from current.step("step")):
        if len(current.columns) % PACER_BLOCK == 0:
            logits = yield from current.judge("block", current.tokens[1:], current.vectors(1))
            if math.prod(map(_probability, logits[-PACER_BLOCK:])) < least:
                return


def _probability(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2


RULES = {
    "fixed": LengthRule(_fixed),
    "kangaroo": LengthRule(_while_confident, 0.6),
    "specdec++": LengthRule(_by_token, 0.6, "token"),
    "adaeagle": LengthRule(_by_round, judge="round"),
    "pacer": LengthRule(_by_block, 0.5, "block"),
}
