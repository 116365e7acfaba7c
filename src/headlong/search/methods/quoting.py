"""Answers with a passage of a document, word for word."""

import re
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import numpy as np

from headlong.core.batch import Floats, Steps
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option
from headlong.core.options import Options
from headlong.kvcache.token_tree import Path
from headlong.search.base import Found, Search, Searching
from headlong.search.context import RequestContext
from headlong.search.scorer import PathScorer

# The passages that start at one sentence, shortest first, each with the end token.
_Opening = list[Path]


@dataclass(frozen=True)
class Cfic(Search):
    name = "cfic"
    summary = (
        "Answers with a verbatim passage of the document: decodes just enough tokens to identify a "
        "sentence, then ends at the sentence after which the end token is likeliest. A prompt that "
        "lacks the document gets it prepended. The paper also fine-tunes the model."
    )
    paper = "Qian et al. (2024), Grounding Language Model with Chunking-Free In-Context Retrieval"
    uses = ("document",)
    steerable = False

    k: int = count_option(3, 1, 64, "The sentence openings that it follows.")
    sentences: int = count_option(3, 1, 64, "The most sentences in a passage.")

    def width(self, options: Options) -> int:
        return self.k

    def reword(self, prompt: str, options: Options) -> str:
        return prompt if options.document.strip() in prompt else f"{options.document}\n\n{prompt}"

    def start(self, context: RequestContext) -> Searching:
        options = context.request.options
        if not (options.document.strip() and options.eos_token_id):
            raise HeadlongError("cfic needs a document, and an end token.")
        if options.truncate:
            raise HeadlongError(
                "cfic quotes only from a document that it reads whole. Leave out truncate."
            )
        spans, openings = _sentences(options.document), dict[Path, _Opening]()
        for first, (start, _) in enumerate(spans):
            ends = [end for _, end in spans[first : first + self.sentences]]
            texts = (options.document[start:end] for end in ends)
            written = takewhile(bool, (_written(context, text) for text in texts))
            if passages := [one for one in written if len(one) > context.request.min_new_tokens]:
                openings.setdefault(passages[0], passages)
        if not openings:
            raise HeadlongError(
                "No passage of the document can be quoted: each is outside min_new_tokens and "
                "max_new_tokens, has a stop string or an end token, or is changed by the tokenizer."
            )
        return partial(self._search, list(openings.values()))

    def _search(self, openings: list[_Opening], scorer: PathScorer) -> Steps[list[Found]]:
        # Each start with its log-probability, and the openings that have it.
        going: list[tuple[Path, float, list[_Opening]]] = [((), 0.0, openings)]
        named: list[tuple[float, _Opening]] = []
        while going:
            yield from scorer.score([path for path, _, _ in going])
            longer = []
            for path, logprob, members in going:
                logprobs, groups = _logprobs(scorer, path), dict[int, list[_Opening]]()
                for member in members:
                    groups.setdefault(member[0][len(path)], []).append(member)
                longer += [((*path, t), logprob + float(logprobs[t]), g) for t, g in groups.items()]
            best = sorted(longer, key=lambda start: -start[1])[: self.k]
            named += [
                (total / len(path), group[0]) for path, total, group in best if len(group) == 1
            ]
            going = [start for start in best if len(start[2]) > 1]
        named.sort(key=lambda pair: -pair[0])
        found = []
        for score, opening in named[: scorer.request.options.num_return_sequences]:
            yield from scorer.score([passage[:-1] for passage in opening])
            ends = [_logprobs(scorer, one[:-1])[one[-1]] for one in opening]
            found.append(Found(opening[np.argmax(ends)], score))
        return found


def _logprobs(scorer: PathScorer, path: Path) -> Floats:
    """The model's own: a quotation is not subject to penalties."""
    scores, row = scorer.tree.row(path)
    return scores.logits(row) - scores.log_sum_exp(row)


def _sentences(text: str) -> list[tuple[int, int]]:
    import sentencex

    spans, end = [], 0
    unwrapped = re.sub(r"(?<=\S)\r?\n(?=\S)", lambda found: " " * len(found[0]), text)
    for piece in sentencex.segment("en", unwrapped):
        if words := piece.split():
            start = end = text.index(words[0], end)
            for word in words:
                end = text.index(word, end) + len(word)
            spans.append((start, end))
    return spans


def _written(context: RequestContext, text: str) -> Path:
    """Some tokenizers cannot keep line ends and runs of spaces. Any other change gives ()."""
    request, services = context.request, context.services
    spaced = request.continues_prompt and not request.vocabulary.starts_with_space
    first = request.options.forced_bos_token_id
    opening = [first] if first is not None and len(request.prompt) == 1 else []
    path = (*opening, *services.encode(" " * spaced + text), request.options.eos_token_id[0])
    size = context.target.backend.vocabulary_size
    fits = len(path) <= request.max_new_tokens and max(path) < size
    return path if fits and services.text(path).split() == text.split() else ()
