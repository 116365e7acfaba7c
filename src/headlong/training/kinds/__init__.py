"""The kinds of drafter. A new one is a class here, and a schedule in speculative/trained."""

from headlong.core.method import parse_choice
from headlong.training.kind import Kind
from headlong.training.kinds.block import BlockKind
from headlong.training.kinds.heads import HeadsKind, HybridKind, MlpKind
from headlong.training.kinds.lengths import LengthsKind
from headlong.training.kinds.prompt import PromptKind
from headlong.training.kinds.stepwise import AdapterKind, SmallKind

_ALL: list[type[Kind]] = [
    BlockKind,
    HeadsKind,
    MlpKind,
    HybridKind,
    AdapterKind,
    PromptKind,
    SmallKind,
    LengthsKind,
]
KINDS = {kind.name: kind for kind in _ALL}


def parse_kind(spec: str) -> Kind:
    return parse_choice(spec, KINDS, "kind")
