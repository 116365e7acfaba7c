"""GLEU, the score of JFLEG (Napoles, Sakaguchi, Post and Tetreault, 2015 and 2016)."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

_ORDER = 4
# The score is the mean over this many draws of one reference for each sentence.
_DRAWS = 500


def gleu(
    sources: Sequence[str], answers: Sequence[str], references: Sequence[Sequence[str]]
) -> float:
    counts = np.array(
        [
            [_counts(source, answer, reference) for reference in several]
            for source, answer, several in zip(sources, answers, references, strict=True)
        ]
    )
    sentences, choices, _ = counts.shape
    drawn = np.random.default_rng(0).integers(choices, size=(_DRAWS, sentences))
    totals = counts[np.arange(sentences), drawn].sum(axis=1)
    brevity = np.minimum(0, 1 - totals[:, 1] / totals[:, 0])
    precision = np.log(totals[:, 2::2] / totals[:, 3::2]).mean(axis=1)
    return 100 * float(np.exp(brevity + precision).mean())


def _counts(*texts: str) -> list[int]:
    """As BLEU's, but an n-gram of the source that the reference lacks counts against an answer."""
    split = [Tokenizer13a()(text).split() for text in texts]  # type: ignore[no-untyped-call]
    counts = [len(split[1]), len(split[2])]
    for size in range(1, _ORDER + 1):
        source, answer, reference = (
            Counter(tuple(words[at : at + size]) for at in range(len(words) - size + 1))
            for words in split
        )
        wrong = Counter({gram: count for gram, count in source.items() if gram not in reference})
        counts += [max(0, (answer & reference).total() - (answer & wrong).total()), answer.total()]
    return counts
