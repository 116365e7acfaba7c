"""The kinds of drafter. A new one is a class here, and a way to draft in speculative/trained."""

import json

from headlong.core.errors import HeadlongError
from headlong.core.method import parse_choice
from headlong.training.builder import NetworkBuilder
from headlong.training.folder import RunFolder
from headlong.training.kind import Kind
from headlong.training.kinds.block import BlockKind
from headlong.training.kinds.features import DFlashKind, Eagle3Kind
from headlong.training.kinds.heads import HeadsKind, HybridKind, MlpKind
from headlong.training.kinds.lengths import LengthsKind
from headlong.training.kinds.prompt import PromptKind
from headlong.training.kinds.stepwise import AdapterKind, SmallKind, SortedKind

_ALL: list[type[Kind]] = [
    Eagle3Kind,
    DFlashKind,
    BlockKind,
    HeadsKind,
    MlpKind,
    HybridKind,
    AdapterKind,
    PromptKind,
    SmallKind,
    SortedKind,
    LengthsKind,
]
KINDS = {kind.name: kind for kind in _ALL}


def parse_kind(spec: str) -> Kind:
    return parse_choice(spec, KINDS, "kind")


def usual_kind(builder: NetworkBuilder) -> Kind:
    """The fastest in docs/reference/benchmarks.md that can be built for the target."""
    try:
        SmallKind().networks(builder)
    except HeadlongError:
        return Eagle3Kind()
    return SmallKind()


def unfinished_kind(folder: RunFolder) -> Kind | None:
    """That of the run in the folder, with its options."""
    run = folder.unfinished()
    options = dict(run.section("drafter options").values) if run else {}
    if (name := options.pop("kind", None)) not in list(KINDS):
        return None
    settings = (
        f"{key}={'+'.join(map(str, value)) if isinstance(value, list) else json.dumps(value)}"
        for key, value in options.items()
        if value != []
    )
    return parse_kind(f"{name}:{','.join(settings)}")
