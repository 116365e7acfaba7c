"""All the sources that need no model, as one tree. `auto` drafts with them."""

from headlong.core.request import Request
from headlong.speculative.nodes import Retriever
from headlong.speculative.retrieval.aligner import Aligner
from headlong.speculative.retrieval.match_kinds import Odds
from headlong.speculative.retrieval.retriever import CombinedRetriever
from headlong.speculative.target import Target


def start_retrieval(request: Request, target: Target) -> Retriever:
    return CombinedRetriever(request, target, Aligner(request, target.tenant_state.of(Odds)))
