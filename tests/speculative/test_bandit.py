"""The bandit's rules against their formulas, and its choices among drafters."""

import math
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import answer_of, draft_context, replay, request_for, target_of

import headlong
from headlong.engine.registry import parse_drafter
from headlong.speculative.baselines import bandit
from headlong.speculative.baselines.bandit import Exp3, Ucb

TEXT = " ".join(f"line {number} is here" for number in range(12))


def reward_of(arm, rng):
    return sum(rng.random() < (0.2, 0.7, 0.4)[arm] for _ in range(4))


def test_ucb_plays_the_highest_bound_from_each_arm_s_own_count():
    rule, rng, rewards = Ucb(3), random.Random(0), [[], [], []]

    def bound(arm, rounds):
        if not (n := len(rewards[arm])):
            return math.inf
        logarithm = math.log(3 * rounds**2 * (1 + n) ** 0.5 / 0.5)
        return sum(rewards[arm]) / n + 4 / 2 * ((1 + n) / n**2 * (1 + 2 * logarithm)) ** 0.5

    for rounds in range(600):
        arm = rule.choose(4)
        assert bound(arm, rounds) == pytest.approx(max(bound(other, rounds) for other in range(3)))
        rewards[arm].append(reward_of(arm, rng))
        rule.record(arm, rewards[arm][-1], 4)
    assert len(rewards[1]) > 400


def test_exp3_weighs_each_loss_by_the_chance_of_seeing_it():
    rule, rng, losses, plays = Exp3(3, 0), random.Random(0), [0, 0, 0], Counter()
    for rounds in range(1, 600):
        weights = [math.exp(-math.sqrt(math.log(3) / (3 * rounds)) * loss) for loss in losses]
        chances = [weight / sum(weights) for weight in weights]
        assert rule.probabilities() == pytest.approx(chances)
        arm = rule.choose(4)
        reward = reward_of(arm, rng)
        rule.record(arm, reward, 4)
        losses[arm] += (4 - reward) / (4 * chances[arm])
        plays[arm] += 1
    assert plays[1] > 400


@pytest.mark.parametrize("rule", ["ucb", "exp3"])
def test_it_settles_on_the_best_drafter_and_length(llama, rule):
    answer = [random.Random(place).randrange(2, 90) for place in range(900)]
    request = replace(request_for(llama, [5], seed=1), input=answer)
    passes = replay(
        f"bandit:arms=none+iad:length=9;suffix=8,lengths=1+4,rule={rule}", request, answer
    )
    sizes = Counter(size for size, _ in passes[:-1])
    assert set(sizes) == {0, 1, 4}
    assert sizes[4] > sizes[0] + sizes[1]


def test_speed_as_the_reward_prefers_what_is_quick(llama, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(bandit, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    method = parse_drafter("bandit:arms=anpd,lengths=1+4,reward=speed")
    drafting, sizes = method.start(request_for(llama, [7] * 9), target_of()), Counter()
    for _ in range(300):
        draft = drafting.propose(draft_context(99))
        clock.now += 1 + len(draft) ** 2
        drafting.observe(draft, None)
        drafting.advance([7] * (len(draft) + 1))
        sizes[len(draft)] += 1
    assert sizes[1] > 5 * sizes[4] > 0


def test_arms_may_run_models_in_a_batch(llama):
    prompts, options = (
        [TEXT, "one two three"],
        {"temperature": 0.7, "seed": 2, "max_new_tokens": 30},
    )
    plain = llama.generate_batch(prompts, draft="none", **options)
    draft = "bandit:arms=graft:model=int8;width=2+auto+aded,lengths=0+3,rule=exp3,reward=speed"
    played = llama.generate_batch(prompts, draft=draft, **options)
    assert list(map(answer_of, played)) == list(map(answer_of, plain))
    assert all(result.stats.accepted for result in played)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("arms=", "joined by plus signs"),
        ("arms=copy++none", "joined by plus signs"),
        ("arms=" + "+".join(["none"] * 17), "1 to 16"),
        ("arms=cpy", "cpy"),
        ("arms=copy:length=0", "at least 1"),
        ("arms=copy+bandit", "cannot be an arm"),
        ("lengths=2+x", "whole number"),
        ("lengths=2000", "at most 1024"),
        ("rule=greedy", "exp3"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(headlong.HeadlongError, match=message):
        parse_drafter(f"bandit:{options}")
