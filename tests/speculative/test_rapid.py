"""RAPID: a drafter that reads retrieved chunks, and a verifier that leans towards it."""

from unittest import mock

import numpy as np
import pytest
from support import answer_of

from headlong import HeadlongError
from headlong.speculative.baselines.retrieved_context import retrieved
from headlong.speculative.verifiers.rapid import Rapid


def test_it_keeps_both_ends_and_the_chunks_with_the_questions_rare_words():
    common, rare = 7, 9
    chunks = [[common] * 4, [rare, 1, 1, 1], [common, 2, 2, 2], [3] * 4, [common, rare, 4, 4]]
    prompt = [50, 51, *(token for chunk in chunks for token in chunk), common, rare]
    assert retrieved(prompt, 4, 1, 2) == [50, 51, *chunks[4], common, rare]
    assert retrieved(prompt, 4, 2, 2)[2:-2] in (chunks[0] + chunks[4], chunks[1] + chunks[4])
    assert retrieved(prompt, 4, 4, 2) == prompt[:14] + prompt[18:]
    assert retrieved(prompt, 4, 5, 2) == retrieved(prompt, 4, 1, 99) == prompt


def test_the_retrieved_chunks_let_it_draft_a_fact_that_the_ends_do_not(chat):
    filler = "".join(f"Line {n}: the weather was mild, and the boats came in. " for n in range(30))
    fact = "The harbour master's password is violet-otter-4821-marble. "
    prompt = f"{filler}{fact}{filler}\nThe harbour master's password is"
    options = {"max_new_tokens": 11, "logprobs": 1, "raw": True}
    plain = chat.generate(prompt, draft="none", **options)
    assert "violet-otter-4821" in plain.text
    found, blind = (
        chat.generate(prompt, draft=f"rapid-draft:ends=7,{more}", **options)
        for more in ("chunk=64,chunks=2", "chunk=1,chunks=1")
    )
    assert answer_of(found) == answer_of(blind) == answer_of(plain)
    assert found.stats.accepted >= 8 > 2 * blind.stats.accepted


@pytest.mark.parametrize("eta", [0, 5])
def test_the_verifier_follows_the_papers_formulas(eta):
    p, q = np.array([0.5, 0.2, 0.1, 0.2]), np.array([0.15, 0.1, 0.74, 0.01])
    logits = np.log(p) + eta * np.array([-0.35, -0.1, 0.64, 0])
    leaning, rng = np.exp(logits) / np.exp(logits).sum(), mock.Mock()
    rng.happens.return_value = False
    Rapid(eta).pick([2], p, q, rng)
    residual = np.maximum(0, np.maximum(p - q, p - leaning))
    assert rng.happens.call_args.args[0] == pytest.approx(leaning[2] / q[2])
    assert rng.draw.call_args.args[0] == pytest.approx(residual / residual.sum())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"draft": "rapid-draft"}, "temperature"), ({"temperature": 1}, "rapid-draft")],
)
def test_the_verifier_needs_samples_with_their_probabilities(llama, options, message):
    with pytest.raises(HeadlongError, match=message):
        llama.generate("a", verifier="rapid", **options)
