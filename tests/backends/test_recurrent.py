"""Recurrent layers and LongRoPE, whose rows depend on more than the keys in the cache."""

import random

import numpy as np
import pytest
from seeds import over_seeds
from support import open_sequence, path_to, random_tree, run_rows, scheduler_of, stepwise_logits
from tiny import VOCABULARY

import headlong
from headlong.backends.executor import FORK, NONE, ZEROS
from headlong.backends.ledger import Ledger
from headlong.backends.recurrent.state import Places, RecurrentState
from headlong.backends.recurrent.walks import WalkNode, lay_out
from headlong.core import _native
from headlong.core.draft import ROOT

RECURRENT = ["qwen3.5", "granite-mamba", "lfm2"]
LONG_ANSWER = {"max_new_tokens": 90, "min_new_tokens": 90}


def some_tokens(count, seed=0):
    return random.Random(seed).choices(range(2, VOCABULARY - 5), k=count)


@pytest.fixture
def rerun(monkeypatch):
    """The counts of rows that were run again."""
    counts, again = [], Ledger.again

    def counted(self, rows, slots):
        counts.append(len(slots))
        return again(self, rows, slots)

    monkeypatch.setattr(Ledger, "again", counted)
    return counts


@pytest.fixture
def most_held(monkeypatch):
    """By pool, the most snapshots and the most records that were held at once."""
    most, take = {}, Places.take

    def counted(self):
        most[self] = max(most.get(self, 0), (number := take(self)) + 1)
        return number

    monkeypatch.setattr(Places, "take", counted)
    return lambda: [most[pool] for pool in sorted(most, key=lambda pool: -pool.slots_each)]


@over_seeds(20)
def test_a_walk_gives_each_node_its_ancestors_with_few_forks(seed):
    rng = random.Random(seed)
    tree = random_tree(rng, rng.choice([1, 9, 200]), 2)
    nodes = [WalkNode(row, NONE) for row in range(len(tree))]
    for node, parent in zip(nodes, tree.parents, strict=True):
        if parent != ROOT:
            nodes[parent].children.append(node)
    walks = lay_out([(ZEROS, nodes[at]) for at, up in enumerate(tree.parents) if up == ROOT])
    forks, found, state = {}, {}, None
    for at, (row, _, load, save) in enumerate(walks.steps.tolist()):
        assert (load == ZEROS) == (at in walks.starts)
        state = [*([] if load == ZEROS else state if load == NONE else forks[load]), row]
        found[row] = forks[save] = state
    assert found == {node: path_to(tree, node) for node in range(len(tree))}
    assert FORK - min(forks) < walks.forks <= np.log2(len(tree)) or not walks.forks


@pytest.mark.parametrize("kind", [*RECURRENT, "phi3"])
@over_seeds(4)
def test_any_history_of_a_sequence_gives_the_bits_of_single_steps(checkpoint, kind, seed):
    rng, model = random.Random(seed), headlong.load(checkpoint(kind), threads=1 + seed % 3)
    sequences, seen = [open_sequence(model, []) for _ in range(2)], {}
    for _ in range(14):
        asked = []
        for at, sequence in enumerate(sequences):
            length = len(sequence.tokens)
            if rng.random() < 0.25:
                sequence.roll_back(max(0, length - rng.choice([1, 3, 12, 40])))
            elif rng.random() < 0.25:
                sequence.offer_for_reuse()
                sequences[at] = open_sequence(model, [])
                sequences[at].reuse(sequence.tokens[: rng.randint(0, length)])
                sequence.close()
            new = rng.choices(range(VOCABULARY), k=rng.choice([1, 1, 1, 3, 21]))
            asked.append((sequences[at], new, random_tree(rng, rng.choice([0, 4, 12]), VOCABULARY)))
        results = run_rows(*(sequence.rows(new, draft) for sequence, new, draft in asked))
        for (sequence, _, draft), logits in zip(asked, results, strict=True):
            path = path_to(draft, rng.randint(ROOT, len(draft) - 1))
            sequence.accept(path)
            seen[tuple(sequence.tokens)] = logits[[0, *(node + 1 for node in path)]]
    leaves = [text for text in seen if not any(o != text == o[: len(text)] for o in seen)]
    for leaf in leaves:
        expected = stepwise_logits(model, [], leaf)
        for text, logits in seen.items():
            if leaf[: len(text)] == text:
                assert logits.tobytes() == expected[len(text) - len(logits) : len(text)].tobytes()


@pytest.mark.parametrize(
    "options",
    [{"draft": "none"}, {"draft": "model:length=6"}, {"num_beams": 3}, {"draft": "lookahead"}],
    ids=str,
)
def test_decoding_runs_no_row_twice_and_holds_few_states(checkpoint, rerun, most_held, options):
    model = headlong.load(checkpoint("qwen3.5"), reuse_prefixes=False)
    model.generate(some_tokens(1500), **options, **LONG_ANSWER)
    snapshots, records = most_held()
    assert not rerun
    assert snapshots <= 5 + 2 * options.get("num_beams", 0)
    assert records <= 250


def test_a_recurrent_draft_model_soon_keeps_enough_to_roll_back(checkpoint, rerun):
    model, prompt = headlong.load(checkpoint()), some_tokens(40)
    draft = f"model:model={checkpoint('lfm2')},length=6"
    drafted = model.generate(prompt, draft=draft, **LONG_ANSWER)
    assert drafted.token_ids == model.generate(prompt, draft="none", **LONG_ANSWER).token_ids
    assert len(rerun) <= 2


@pytest.mark.parametrize("kind", RECURRENT)
def test_a_prefix_is_reused_from_its_last_checkpoint(checkpoint, rerun, kind):
    model, fresh = (headlong.load(checkpoint(kind), reuse_prefixes=on) for on in (True, False))

    def reused(prompt):
        options = {"max_new_tokens": 30, "min_new_tokens": 30, "logprobs": 1}
        result, expected = (one.generate(prompt, **options) for one in (model, fresh))
        assert (result.token_ids, result.logprobs) == (expected.token_ids, expected.logprobs)
        return result.stats.reused_tokens, result.token_ids

    system = some_tokens(100)
    first, second, third = (system + [token] * 40 for token in (5, 6, 7))
    # Only the second request shows where prompts part.
    assert [reused(prompt)[0] for prompt in (first, second, third)] == [0, 0, 100]
    count, answer = reused(third)
    assert count >= len(third) - 9
    assert reused([*third[:-4], 9, 9])[0] >= len(third) - 9
    assert reused([*third, *answer, 8])[0] == len(third) + len(answer) - 1
    assert not rerun


def test_states_count_against_the_budgets_of_slots(checkpoint):
    model = headlong.load(checkpoint("qwen3.5"))
    scheduler = scheduler_of(model)
    state_slots, prefixes = scheduler.backend.state_slots, scheduler.tenant.prefixes
    assert state_slots > 40
    scheduler.slot_budget, prefixes._max_tokens, running = 3 * state_slots, state_slots, []
    step = scheduler._run
    scheduler._run = lambda batch: (running.append(len(batch)), step(batch))
    model.generate_batch(
        [some_tokens(20, seed) for seed in range(6)], max_new_tokens=9, draft="none"
    )
    assert max(running) == 2
    assert 0 < len(prefixes._trees.kept) * 29 < state_slots / 2
    assert all(kept.states[RecurrentState].held_slots > 0 for kept in prefixes._trees.kept)


def test_long_rope_runs_the_earlier_rows_again_only_once(checkpoint, rerun):
    model = headlong.load(checkpoint("phi3"))
    prompt, options = some_tokens(9), {"max_new_tokens": 30, "min_new_tokens": 30}
    answer = model.generate(prompt, draft="none", **options).token_ids
    assert rerun == [20]
    # The short cache still serves a short request that shares those slots.
    short = model.generate([*prompt, *answer[:3]], max_new_tokens=5, min_new_tokens=5, draft="none")
    assert (short.token_ids, short.stats.reused_tokens, rerun) == (answer[3:8], 11, [20])


@pytest.mark.parametrize(
    ("steps", "starts", "forks"),
    [
        ([[0, NONE, NONE, NONE]], [0, 1], 0),
        ([[0, NONE, 3, NONE]], [0, 1], 0),
        ([[0, NONE, FORK, NONE]], [0, 1], 1),
        ([[0, NONE, ZEROS, FORK]], [0, 1], 0),
        ([[NONE, 0, ZEROS, NONE], [0, NONE, NONE, NONE]], [0, 2], 0),
        ([[0, NONE, ZEROS, NONE]] * 2, [0, 2], 0),
        ([[1, NONE, ZEROS, NONE]], [0, 1], 0),
        ([[0, 2**21, ZEROS, NONE]], [0, 1], 0),
        ([[0, NONE, ZEROS, NONE]], [0, 2, 1], 0),
    ],
)
def test_the_engine_refuses_walks_that_would_leave_its_memory(steps, starts, forks):
    engine, ones = _native.Engine("portable", 1), np.ones((2, 3), np.float32)
    program = _native.NativeProgram(_native.KVCache(engine, [(1, 1)], [3], [3]))
    source, out = program.add_buffer(3), program.add_buffer(3)
    layer = _native.NativeConvolution(0, 2, ones, ones[0], _native.Activation.none)
    program.add_load(source)
    program.add_convolve(layer, _native.NativeColumns(source, 0, 3), out)
    program.add_output("out", out)
    rows, sound = [([0], [0], [0], [0], [1], [()], [], 1)], [[0, NONE, ZEROS, NONE]]
    assert (program.run(rows, ones, (np.int32(sound), [0, 1], 0))["out"] == 2).all()
    with pytest.raises(ValueError, match=r"step|walk|entry"):
        program.run(rows, ones, (np.int32(steps), starts, forks))
