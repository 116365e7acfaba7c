"""The passes that each kind of trained drafter runs for one draft.

Each function returns how many columns were drafted knowing all tokens before them.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from headlong.core.batch import GIVEN, Steps
from headlong.speculative.trained.loaded import SERIAL, LoadedCacheDrafter
from headlong.speculative.trained.round import DraftRound
from headlong.speculative.trained.sorted_exits import by_exits, exit_names

Writer: TypeAlias = Callable[[LoadedCacheDrafter, DraftRound], Steps[int]]


def _masks(trained: LoadedCacheDrafter, current: DraftRound) -> Steps[int]:
    assert trained.masks is not None
    masks = trained.masks[: current.context.depth - 1]
    tokens = [*current.tokens, *[GIVEN] * len(masks)]
    scores = yield from current.run("block", tokens, masks, two_way=trained.kind == "block")
    current.read(scores, range(len(tokens)))
    return 1


def _heads(trained: LoadedCacheDrafter, current: DraftRound) -> Steps[int]:
    scores = yield from current.run("heads", current.tokens, current.vectors(0))
    current.read(scores, range(trained.span))
    return 0


def _stages(trained: LoadedCacheDrafter, current: DraftRound) -> Steps[int]:
    for stage in range(trained.span):
        if not (yield from current.step(f"stage{stage}", takes_state=True)):
            break
    return len(current.columns)


def _hybrid(trained: LoadedCacheDrafter, current: DraftRound) -> Steps[int]:
    for _ in range(SERIAL):
        if not (yield from current.step("serial", takes_state=True)):
            return len(current.columns)
    scores = yield from current.run("heads", current.tokens[-1:], current.vectors(1).reshape(1, -1))
    current.read(scores, range(trained.span - SERIAL))
    return SERIAL + 1


# The stepwise kinds grow a tree, or go on until a rule stops them: see stopping.py.
WRITERS: dict[str, Writer] = {
    "block": _masks,
    "prompt": _masks,
    "heads": _heads,
    "mlp": _stages,
    "hybrid": _hybrid,
    "sorted": by_exits,
}
# These start from the target's last hidden state, so they cannot draft its first token.
READING_STATE = ("heads", "mlp", "hybrid")
WITH_MASKS = ("block", "prompt")


class Ports(NamedTuple):
    """How many hidden states a row of a network takes, and how many it gives."""

    taken: int = 0
    given: int = 1


def networks_of(kind: str, span: int, count: int) -> dict[str, Ports]:
    """What a kind's rounds run, if it has `count` networks. An unknown kind has nothing."""
    step = {"step": Ports()}
    return {
        "block": {"block": Ports()},
        "prompt": {"block": Ports()},
        "heads": {"heads": Ports(1, span)},
        "mlp": {f"stage{stage}": Ports(1) for stage in range(span)},
        "hybrid": {"serial": Ports(1), "heads": Ports(SERIAL, span - SERIAL)},
        "adapter": step,
        "small": step,
        "sorted": dict.fromkeys(exit_names(count), Ports()),
        "lengths": step | dict.fromkeys(["token", "round", "block"], Ports(1)),
    }.get(kind, {})
