"""Several answers from one row a step, whose embedding is a mixture of their last tokens."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from headlong.core.batch import GIVEN, Steps, Tokens
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option, number_option
from headlong.core.options import Options
from headlong.kvcache.token_tree import Path
from headlong.sampling.sampler import Doubles, log_softmax, softmax
from headlong.search.base import Found, Search, Searching
from headlong.search.context import RequestContext
from headlong.search.methods.beam import Beam
from headlong.search.scorer import PathScorer
from headlong.speculative.retrieval.stores import RetrievalSettings

# Of the n-gram models with 1 to 5 tokens of context.
_NGRAM_WEIGHTS = (0.01, 0.04, 0.15, 0.18, 0.12)
# For an answer that the corpus cannot continue with any candidate.
_PENALTY = 200.0


@dataclass(frozen=True)
class Superposed(Search):
    name = "superposed"
    summary = (
        "Decodes n answers for the cost of one, by feeding the model a weighted mean of their last "
        "tokens' embeddings. The n-grams of the model's corpus, if it has one, rescore them. It "
        "takes no drafts."
    )
    paper = (
        "Shen et al. (2024), Superposed Decoding: Multiple Generations from a Single "
        "Autoregressive Inference Pass"
    )
    steerable = False

    n: int = count_option(3, 1, 64, "The answers that it keeps.")
    k: int = count_option(9, 1, 256, "The next tokens that each is paired with.")
    alpha: float = number_option(0.54, 0, 1, "The weight of the n-grams.")

    def width(self, options: Options) -> int:
        return 1

    def most_answers(self, options: Options) -> int:
        return self.n

    def start(self, context: RequestContext) -> Searching:
        if context.target.backend.variants is None:
            raise HeadlongError("superposed mixes embeddings, which the torch back end cannot.")
        corpus = context.target.supplies.of(RetrievalSettings).corpus
        return partial(self._search, np.asarray(corpus.archive.tokens) if corpus else None)

    def _search(self, corpus: Tokens | None, scorer: PathScorer) -> Steps[list[Found]]:
        request, variants = scorer.request, scorer.context.target.backend.variants
        assert variants is not None
        beams, finished = [Beam(0.0, ())], list[Beam]()
        with closing((yield from scorer.sequence())) as sequence:
            rows = sequence.rows(request.prompt[-1:])
            while True:
                scores = yield rows
                sequence.accept()
                scorer.count_pass()
                candidates = []
                for beam in beams:
                    if top := scorer.selector.top(scores, 0, beam.path, self.k):
                        tokens, logprobs = zip(*top, strict=True)
                        text = (*request.prompt, *beam.path)
                        steps = self._rescored(corpus, text, tokens, logprobs)
                        candidates += [
                            Beam(beam.cost - step, (*beam.path, token))
                            for token, step in zip(tokens, steps.tolist(), strict=True)
                            if step > -np.inf
                        ]
                best = sorted(candidates)[: 2 * self.n]
                finished = sorted(finished + [one for one in best if scorer.ended(one.path)])
                beams = [one for one in best if not scorer.ended(one.path)][: self.n]
                enough = finished[self.n - 1 : self.n]
                if not beams or (enough and enough[0].cost < beams[0].cost):
                    return [Found(beam.path, -beam.cost) for beam in finished]
                weights = softmax(np.array([-beam.cost for beam in beams]))
                mixture = weights[:, None] * variants.embeddings([beam.path[-1] for beam in beams])
                vectors = mixture.sum(axis=0, keepdims=True).astype(np.float32)
                rows = replace(sequence.rows([GIVEN]), vectors=vectors)

    def _rescored(
        self, corpus: Tokens | None, text: Path, tokens: Sequence[int], scores: Sequence[float]
    ) -> Doubles:
        logprobs = log_softmax(np.array(scores))
        if corpus is None or not self.alpha:
            return logprobs
        shares, ends = np.zeros(len(tokens)), np.flatnonzero(corpus[:-1] == text[-1]) + 1
        for back, weight in enumerate(_NGRAM_WEIGHTS[: len(text)], 1):
            ends = ends[corpus[np.maximum(ends - back, 0)] == text[-back]]
            followers = corpus[ends][corpus[ends] >= 0]
            if len(followers):
                shares += weight * (followers == np.array(tokens)[:, None]).mean(axis=1)
        with np.errstate(divide="ignore"):
            rescoring = self.alpha * np.log(shares) if shares.any() else -_PENALTY
        return (1 - self.alpha) * logprobs + rescoring
