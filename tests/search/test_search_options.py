"""Which searches, guides and options go together, and users' own guides and rewards."""

import re

import numpy as np
import pytest
from naive import PROMPT, letters
from support import answer_of

import headlong
from headlong import HeadlongError


def everything(result):
    return answer_of(result), result.sequences


@pytest.mark.parametrize("search", ["beam", "best-first", "smc:block=3", "blockwise:block=3"])
def test_searches_take_guides_and_grammars(llama, weaker, search):
    options = {"search": search, "regex": "[a-z]{2,9}( [a-z]{2,9})?", "seed": 0}
    options |= {"temperature": 1, "reward": letters} if ":" in search else {}
    options["guides"] = [f"contrastive:model={weaker}", "instructive", "gidle:characters=e"]
    plain = llama.generate(PROMPT, draft="none", **options)
    assert re.fullmatch(options["regex"], plain.text)
    assert "e" not in plain.text
    for draft in ("copy", "model"):
        drafted = llama.generate(PROMPT, draft=draft, prediction=plain.text, **options)
        assert everything(drafted) == everything(plain)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"search": "bean"}, "Did you mean 'beam'"),
        ({"guides": "beam"}, "Unknown guide"),
        ({"guides": [3]}, "Each guide must be"),
        ({"search": {"factor": 2}}, "The name in search"),
        ({"search": 'desel:separator="'}, "a JSON string"),
        ({"num_beams": 2, "temperature": 1}, "does not sample"),
        ({"num_beams": 2, "verifier": "gad++"}, "Leave out verifier"),
        ({"num_beams": 2, "draft": "pj"}, "follows a single answer"),
        ({"num_beams": 2, "guides": "fsd"}, "nothing to choose"),
        ({"num_beams": 2, "num_return_sequences": 3}, "finds 2 at most"),
        ({"num_return_sequences": 2}, "needs a search"),
        ({"search": "first-finish"}, "Set a temperature above 0"),
        ({"search": "best-of-n", "temperature": 1}, "needs a reward"),
        ({"search": "best-first", "length_penalty": 2}, "reads length_penalty"),
        ({"search": "best-first", "logit_bias": {5: 1}}, "never rise"),
        ({"search": "lattice", "regex": "a"}, "no guide, schema"),
        ({"search": "beam", "required_words": "cat"}, "These do: dba"),
        ({"search": "cfic"}, "needs a document"),
        ({"required_words": "one two three", "max_new_tokens": 2}, "take 4 tokens"),
        ({"reward": letters}, "reads reward"),
        ({"guides": "args", "reward": lambda *_: "good"}, "must be a finite number"),
        ({"guides": "args", "reward": lambda *_: float("nan")}, "must be a finite number"),
        ({"guides": "contrastive"}, "needs a second model"),
        ({"guides": "fsd", "temperature": 1}, "Set temperature to 0"),
        ({"guides": ["fsd", "momentum"]}, "must be the last"),
        ({"guides": "bregman"}, "Set a temperature above 0"),
        ({"guides": "anchored", "temperature": 1, "top_k": 5}, "break the budget"),
        ({"guides": "instructive:instruction=x"}, "lacks the instruction"),
        ({"guides": "sgcd", "sketch": "a"}, "needs a sketch, and"),
        ({"guides": "anchored", "verifier": "gad++"}, "would break what anchored promises"),
        ({"draft": "scd"}, "needs a guide"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(llama, options, reason):
    with pytest.raises(HeadlongError, match=reason):
        llama.generate(PROMPT, **options)


def test_a_model_that_is_no_classifier_is_no_reward(llama, checkpoint):
    with pytest.raises(HeadlongError, match="lacks the weight score"):
        llama.generate(PROMPT, guides="args", reward=checkpoint())


def test_a_reward_that_uses_its_own_model_is_an_error_and_no_hang(llama):
    def reward(prompt, answer):
        return len(llama.generate(answer, max_new_tokens=1).text)

    with pytest.raises(HeadlongError, match="Load the model a second time"):
        llama.generate(PROMPT, guides="args", reward=reward)


@pytest.mark.parametrize("wrong", [None, np.zeros(3), np.full(331, np.nan)])
def test_a_guide_that_returns_no_logits_is_named(llama, wrong):
    class Broken(headlong.Guide):
        def adjust(self, logits, context):
            return wrong

    with pytest.raises(HeadlongError, match=r"Broken\.adjust must return"):
        llama.generate(PROMPT, guides=Broken())


def test_a_guide_cannot_lift_a_ban(llama):
    class Insisting(headlong.Guide):
        def adjust(self, logits, context):
            return -np.abs(np.arange(len(logits)) - 50.4)

    result = llama.generate(PROMPT, guides=Insisting(), suppress_tokens=[50], max_new_tokens=2)
    assert result.token_ids == [51, 51]


def test_a_search_has_a_trace(llama, tmp_path):
    result = llama.generate(PROMPT, num_beams=2, max_new_tokens=9, trace=tmp_path / "a.html")
    assert f"{len(result.token_ids)} tokens in" in (tmp_path / "a.html").read_text()
