"""Each drafter's passes against a naive version that scores every guess with a pass of its own."""

import functools
import random
from dataclasses import replace

import numpy as np
import pytest
from support import chain_logits, path_to, request_for, scheduler_of
from tabular import DRAFTING_TABLE, PROMPT, TableDrafter, answering, table_logits

import headlong
from headlong.core.draft import DraftShape
from headlong.speculative.baselines import lookahead
from headlong.speculative.draft_models.paths import DraftPaths

LIMIT = 40


def best(*text, model=0):
    return int(table_logits(model, text).argmax())


def greedy(draft):
    result = answering(draft, "exact", temperature=0, max_new_tokens=LIMIT)()
    return result.token_ids, result.stats.passes


def naive_jacobi(block_end):
    """`block_end` is where the block that holds a position ends."""
    answer, guesses, passes = [], [], 0
    while len(answer) < LIMIT:
        count = min(block_end(len(answer)), LIMIT) - len(answer) - 1
        while len(guesses) < count:
            guesses.append([*PROMPT, *answer, *guesses][-1])
        new = [best(*PROMPT, *answer, *guesses[:at]) for at in range(count + 1)]
        settled = 1 + next((at for at in range(count) if guesses[at] != new[at]), count)
        answer, guesses, passes = answer + new[:settled], new[settled:], passes + 1
    return answer, passes


@pytest.mark.parametrize(
    ("draft", "block_end"),
    [
        ("pj", lambda at: LIMIT),
        ("pgj", lambda at: at // 3 * 3 + 3),
        ("pgj:block=7", lambda at: at // 7 * 7 + 7),
        ("hgj:block=7,until=17", lambda at: min(at // 7 * 7 + 7, 17) if at < 17 else at + 1),
        ("sjd:window=4", lambda at: at + 5),
    ],
)
def test_jacobi_iteration(draft, block_end):
    answer, passes = naive_jacobi(block_end)
    assert greedy(draft) == (answer, passes)
    assert passes < LIMIT


def test_hybrid_blocks_end_at_the_length_of_the_input(llama):
    prompt, options = list(range(10, 19)), {"max_new_tokens": 20, "eos_token_id": []}
    usual, same, longer = (
        llama.generate(prompt, draft=draft, **options).stats.drafted
        for draft in ("hgj", "hgj:until=9", "hgj:until=12")
    )
    assert 0 < usual == same < longer


@pytest.mark.parametrize(("width", "size", "kept"), [(5, 4, 5), (3, 2, 1), (1, 3, 2), (2, 5, 3)])
def test_lookahead(width, size, kept):
    """A guess in the window sees the oldest level up to its column, and then that column."""
    text, pool, passes = list(PROMPT), [], 0
    levels = [random.Random(0).choices(PROMPT, k=width + size - 2)]
    while (room := len(PROMPT) + LIMIT - len(text)) > 0:
        levels[0][0] = text[-1]
        columns = list(zip(*levels, strict=True))
        seen = [[*levels[0][1 : at + 1], *column[1:]] for at, column in enumerate(columns)]
        grams = list(dict.fromkeys(gram[1:] for gram in pool[::-1] if gram[0] == text[-1]))[:kept]
        if len(seen[-1]) < room:
            levels.append([best(*text, *path) for path in seen])
            if len(levels) == size:
                pool += zip(*levels, strict=True)
                del levels[0]
            else:
                levels = [level[1:] for level in levels]
        new = [best(*text)]
        while len(new) < room and any(list(p[: len(new)]) == new for p in [*grams, *seen]):
            new.append(best(*text, *new))
        text, passes = text + new, passes + 1
    drafted = greedy(f"lookahead:window={width},order={size},guesses={kept}")
    assert drafted == (text[len(PROMPT) :], passes)
    assert passes < LIMIT


def test_lookahead_refuses_a_model_without_trees(llama):
    target = scheduler_of(llama).target
    chains = replace(target, backend=replace(target.backend, drafts=DraftShape.CHAIN))
    with pytest.raises(headlong.HeadlongError, match="tree"):
        lookahead.Lookahead().prepare(request_for(llama, [7]), chains)


@pytest.fixture
def drafts(monkeypatch):
    """Each draft of `model`, with the answer before it."""
    found, draft = [], DraftPaths.draft

    def record(paths):
        found.append((tuple(paths._answer), draft(paths)))
        return found[-1][1]

    monkeypatch.setattr(DraftPaths, "draft", record)
    return found


@pytest.mark.parametrize("width", [1, 2])
def test_a_model_goes_on_greedily_from_its_best_first_tokens(drafts, width):
    greedy(TableDrafter(length=3, width=width))
    for answer, draft in drafts:
        expected = []
        for first in (-table_logits(DRAFTING_TABLE, PROMPT + answer)).argsort()[:width].tolist():
            path = [first]
            while len(path) < min(3, LIMIT - len(answer) - 1):
                path.append(best(*PROMPT, *answer, *path, model=DRAFTING_TABLE))
            expected += path
        assert draft.tokens == expected
    assert len(drafts) > 9


def test_paths_that_grow_abreast_get_the_scores_of_paths_alone(checkpoint, drafts, monkeypatch):
    model = headlong.load(checkpoint("mistral"), threads=1)
    # The target drafts for itself, so that every distribution is known.
    monkeypatch.setattr(
        "headlong.speculative.draft_models.quantized.QuantizedModel.runner",
        scheduler_of(model).backend.decoder,
    )
    options = {"temperature": 1, "seed": 0, "max_new_tokens": 16, "eos_token_id": []}
    result = model.generate([7], draft="model:width=3", verifier="recursive", **options)
    logits_after = functools.cache(lambda *text: chain_logits(model, [], [7, *text])[-1])
    for answer, draft in drafts:
        for parent, distribution in zip(draft.parents, draft.distributions, strict=True):
            logits = logits_after(*answer, *(draft.tokens[n] for n in path_to(draft, parent)))
            weights = np.exp(logits - logits.max())
            assert distribution == pytest.approx(weights / weights.sum(), rel=1e-4)
    assert (result.stats.passes, result.stats.drafted) == (4, 36)
