"""The kinds of drafter. A new one is a class here, and a way to run it in parts/trained."""

from headlong.core.method import parse_choice
from headlong.training.kind import Kind
from headlong.training.kinds.block import Block
from headlong.training.kinds.heads import Heads, Hybrid, Speculator
from headlong.training.kinds.lengths import Lengths
from headlong.training.kinds.prompt import Prompt
from headlong.training.kinds.stepwise import Adapter, Small

_ALL: list[type[Kind]] = [Block, Heads, Speculator, Hybrid, Adapter, Prompt, Small, Lengths]
KINDS = {kind.name: kind for kind in _ALL}


def parse_kind(spec: str) -> Kind:
    return parse_choice(spec, KINDS, "kind")
