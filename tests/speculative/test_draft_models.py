"""The recipes on a drafting model, against their rules."""

import numpy as np
import pytest
import tiny
from draft_models import beliefs, load, paths


def test_svip_stops_after_the_first_doubtful_token(checkpoint, sibling, rounds):
    reference, folder = sibling("llama")
    lengths = set()
    for answer, draft in rounds(load(checkpoint()), draft=f"svip:model={folder},entropy=4.8"):
        chain = []
        while len(answer) + len(chain) < 23:
            odds = beliefs(reference, answer + chain)
            chain.append(int(odds.argmax()))
            if -(odds * np.log(odds)).sum() > 4.8:
                break
        assert list(draft.tokens) == chain
        lengths.add(len(chain))
    assert len(lengths) > 2


def test_dyspec_follows_the_papers_rule(checkpoint, saved, rounds):
    reference = tiny.build_model("llama")
    reference.lm_head.weight.data *= 3  # Or every tree would be flat.
    seen = rounds(load(checkpoint()), draft=f"dyspec:model={saved(reference)},length=9")
    for answer, draft in seen[:3]:
        waiting, expected = [(1.0, (), beliefs(reference, answer))], set()
        while len(expected) < 9:
            waiting.sort(key=lambda entry: entry[0])
            value, path, odds = waiting.pop()
            token = int(odds.argmax())
            expected.add(child := (*path, token))
            rest = np.where(np.arange(len(odds)) == token, 0, odds)
            waiting.append((value * odds[token], child, beliefs(reference, [*answer, *child])))
            waiting.append((value * (1 - odds[token]), path, rest / rest.sum()))
        assert paths(draft) == expected
        assert 1 < max(draft.depths()) < 9


@pytest.mark.parametrize("small", ["none", "int8"])
def test_staging_saves_passes_and_leaves_the_models_draft(
    checkpoint, sibling, rounds, second_passes, small
):
    reference, folder = sibling("llama")
    model, text = load(checkpoint()), {"logit_bias": {7: 9, 8: 9}}  # It repeats itself.
    bias = np.ones(tiny.VOCABULARY)
    bias[[7, 8]] = np.exp(9)
    seen = rounds(model, draft=f"staged:model={folder},small={small},depth=4", **text)
    for answer, draft in seen:
        trunk, expected = [], set()
        while len(trunk) < min(4, 23 - len(answer)):
            ranked = np.argsort(-beliefs(reference, answer + trunk) * bias).tolist()
            expected |= {(*trunk, token) for token in ranked[: 2 if small == "none" else 1]}
            trunk.append(ranked[0])
        assert paths(draft) == expected
    assert len(second_passes) < sum(max(draft.depths(), default=0) for _, draft in seen)
