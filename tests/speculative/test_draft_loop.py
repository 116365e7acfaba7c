"""The back end's draft loop, against the same copy run one step at a time."""

import random
from contextlib import closing

import pytest
from support import answer_of, open_sequence, request_for, run_rows, scheduler_of
from tiny import VOCABULARY

import headlong
from headlong.backends.quantized import QuantizedRunner
from headlong.core import _native
from headlong.core.batch import TreeGrowth
from headlong.core.draft import ROOT
from headlong.sampling.selector import TokenSelector
from headlong.speculative.draft_models.proposer import draft_model_proposer

FREE, DEAR = (0.0, 0.0), (0.0, 1.0)


def new_tree(rates=(0.9, 0.0, 0.0), depth=8, drafting=(0.01, 0.0), verifying=FREE, ends=()):
    costs = [([streaming], per_row) for streaming, per_row in (drafting, verifying)]
    return _native.DraftTree([], [*rates, 1.0], ends, depth, 1.0, *costs)


def paths_of(tree):
    _, tokens, parents, _ = tree.likeliest(sum(chance > 0 for chance in tree.chances()))
    paths = {ROOT: ()}
    for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
        paths[node] = (*paths[parent], token)
    return list(paths.values())


class Drafter:
    def __init__(self, folder, shortlist=None, **options):
        self.model = headlong.load(folder)
        copy = scheduler_of(self.model).backend.variants.quantized(8)
        while copy.runner is None:
            copy.build_some()
        self.runner = copy.shortlisted(shortlist) if shortlist else copy.runner
        self.selector = TokenSelector(request_for(self.model, [5, 6], max_new_tokens=50, **options))

    def branch(self, seed):
        rng = random.Random(seed)
        text = [rng.randrange(3, VOCABULARY) for _ in range(10 + seed)]
        sequence = open_sequence(self.model, text)
        run_rows(sequence.rows(text, scored=False))
        sequence.accept()
        return sequence.branch(self.runner)

    def grow(self, *trees, slots=40, first_seed=0):
        batch, selector = [], self.selector
        for seed, tree in enumerate(trees, first_seed):
            branch = self.branch(seed)
            batch.append(rows := branch.rows([7]))
            spare = branch.take_pending(slots)
            rows.growth = TreeGrowth(tree, spare, [7], selector.native_sampler, selector.processors)
        self.runner.run(batch)
        return [rows.growth.rows for rows in batch]

    def choices_after(self, path, count):
        with closing(self.branch(0)) as branch:
            (scores,) = self.runner.run([branch.rows([7, *path])])
            return [token for token, _ in self.selector.top_choices(scores, 0, [7, *path], 3)][
                :count
            ]


@pytest.mark.parametrize("kind", ["llama", "gemma3", "t5", "bart"])
@pytest.mark.parametrize("shortlist", [None, range(VOCABULARY - 1, 0, -3)])
def test_every_node_of_a_wide_tree_has_the_children_of_its_own_path(checkpoint, kind, shortlist):
    drafter, tree = Drafter(checkpoint(kind), shortlist), new_tree((0.5, 0.3, 0.0), depth=4)
    assert drafter.grow(tree) == [[1, 2, 4, 8]]
    paths = paths_of(tree)
    for path in paths:
        children = [other[-1] for other in paths[1:] if other[:-1] == path]
        assert children == (drafter.choices_after(path, 2) if len(path) < 4 else [])


@pytest.mark.parametrize("shortlist", [None, range(VOCABULARY - 1, 0, -3)])
def test_it_heeds_bans_and_the_samplers_noise(checkpoint, shortlist):
    def chain(**options):
        Drafter(checkpoint(), shortlist, **options).grow(tree := new_tree(depth=20))
        return paths_of(tree)[-1]

    banned = list(chain()[:2])
    path = chain(no_repeat_ngram_size=1, suppress_tokens=banned)
    assert len({*path, 7}) == 21
    assert not set(path) & set(banned)
    options = {"temperature": 0.7, "top_k": 20, "seed": 4}
    path, drafter = chain(**options), Drafter(checkpoint(), shortlist, **options)
    agreed = sum(drafter.choices_after(path[:at], 1) == [path[at]] for at in range(20))
    assert agreed >= 17
    assert path != chain(**options | {"seed": 5})


def test_each_sequence_of_a_batch_stops_by_its_own_rule(checkpoint):
    drafter = Drafter(checkpoint())

    def trees():
        # A step costs 0.5, which a chance of 0.9 ** 7 no longer repays.
        return new_tree(drafting=(0.5, 0.0), depth=30), new_tree(depth=3), new_tree(verifying=DEAR)

    assert drafter.grow(*(together := trees())) == [[1] * 7, [1] * 3, [1]]
    for seed, alone in enumerate(trees()):
        drafter.grow(alone, first_seed=seed)
        assert paths_of(alone) == paths_of(together[seed])


def test_it_stops_at_an_end_token_and_when_its_slots_run_out(checkpoint):
    drafter = Drafter(checkpoint(), no_repeat_ngram_size=1)
    tree = new_tree()
    assert drafter.grow(tree, slots=4) == [[1] * 5]
    path = paths_of(tree)[-1]
    tree = new_tree(ends=[path[2]])
    assert drafter.grow(tree) == [[1] * 3]
    assert paths_of(tree)[-1] == path[:2]


def test_trees_are_wide_only_where_rows_are_cheap(checkpoint):
    drafter = Drafter(checkpoint())

    def widest(per_row):
        return max(*drafter.grow(new_tree((0.7, 0.2, 0.05), drafting=(0.1, per_row))))

    assert widest(0.3) == 1
    assert widest(0.005) >= 4


def test_earlier_scores_outlast_a_tree(checkpoint):
    drafter = Drafter(checkpoint())
    (scores,) = drafter.runner.run([drafter.branch(3).rows([9])])
    before = scores.top(0, 3)
    drafter.grow(new_tree())
    assert scores.top(0, 3) == before


def test_auto_drafts_a_round_in_one_call(checkpoint, monkeypatch):
    model, calls, run = headlong.load(checkpoint()), [], QuantizedRunner.run
    monkeypatch.setattr(QuantizedRunner, "run", lambda *a: calls.append(a[1][0]) or run(*a))
    monkeypatch.setattr("headlong.core.costs.CostCurve.observe", lambda *_: None)
    monkeypatch.setattr("headlong.speculative.auto.PROPOSERS", [draft_model_proposer])
    options = {"min_new_tokens": 200, "max_new_tokens": 200}
    drafted = model.generate([5, 6, 7], **options)
    assert answer_of(drafted) == answer_of(model.generate([5, 6, 7], draft="none", **options))
    assert 0 < len(calls) <= drafted.stats.passes
    assert max(len(rows.growth.rows) for rows in calls) > 2
