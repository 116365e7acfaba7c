"""All the sources that need no model, as one tree. `auto` drafts with them."""

from headlong.core.request import Request
from headlong.speculative.nodes import Guesser
from headlong.speculative.retrieval.aligner import Aligner
from headlong.speculative.retrieval.match_kinds import Odds
from headlong.speculative.retrieval.retriever import Recall
from headlong.speculative.target import Target


def cheap_sources(request: Request, target: Target) -> Guesser:
    return Recall(request, target, Aligner(request, target.experience.of(Odds)))
