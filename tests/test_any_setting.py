"""Any model, drafter, precision, batch, thread count and options give plain decoding's ids."""

import functools
import random
from contextlib import suppress
from dataclasses import fields

import pytest
import tiny
from drafters import KINDS, sentences
from masked import save_masked
from seeds import over_seeds
from support import answer_of

import headlong
from headlong.backends.native import _engine
from headlong.parts import registry
from headlong.parts.method import Role

CASES_A_SEED = 10
BY_NAME = {method.name: method for method in registry.METHODS}
MASKED = ["llada", "dream", "block"]
PRECISIONS = ["full", "bfloat16", "int8", "int4"]
IDS = range(2, tiny.VOCABULARY - 5)
NUMBERS = ["0", "1", "2", "3", "5", "8", "17", "0.05", "0.3", "0.9"]
ANY_MODEL = {
    "max_new_tokens": [1, 2, 5, 12, 23, 40],
    "temperature": [0.2, 1.0, 3.0],
    "top_k": [1, 3, 40],
    "top_p": [0.4, 0.9],
    "min_p": [0.1],
    "logprobs": [0, 3],
    "min_new_tokens": [1],
    "stop": ["e ", " t", ["on", "a"]],
    "eos_token_id": [[], list(IDS[::20])],
    "suppress_tokens": [list(IDS[::3])],
    "logit_bias": [{7: 4.0, 40: 3.0, 90: -9.0}],
}
LEFT_TO_RIGHT = {
    "repetition_penalty": [0.5, 1.3],
    "presence_penalty": [0.7],
    "frequency_penalty": [-0.4, 0.5],
    "no_repeat_ngram_size": [2, 3],
    "bad_words_ids": [[[7], [40, 40]]],
    "forced_eos_token_id": [tiny.END],
}
# A request gets at most one of these.
STEERING = [
    {"regex": "(the |door|[a-f]{1,3} )+"},
    {"json_schema": {"type": "array", "items": {"enum": ["one", "two"]}}},
    {"num_beams": 3, "num_return_sequences": 2, "temperature": 0},
    {"required_words": ["door"], "temperature": 0},
    *({"search": name, "temperature": 0} for name in ("patience", "best-first", "uid", "lattice")),
    *(
        {"search": name, "temperature": 1, "reward": lambda prompt, answer: answer.count("e")}
        for name in ("best-of-n:n=3", "blockwise:n=2,block=5", "smc:n=3,block=5")
    ),
    {"search": "first-finish:n=3", "temperature": 1},
    *({"guides": name} for name in ("fsd", "momentum", "instructive", "gidle:characters=et")),
    {"guides": "confident", "temperature": 0},
    {"guides": "bregman", "temperature": 1},
]


def some(rng, choices, share=0.25):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < share}


def spec_of(rng, method, models):
    """The method with some of its options at random."""
    settings = {}
    for option in fields(method):
        if option.name == "model" and (not option.default or rng.random() < 0.6):
            settings["model"] = models(method.name)
        elif rng.random() < 0.3 and not (
            isinstance(option.default, str) and "choices" not in option.metadata
        ):
            value = rng.choice(option.metadata.get("choices", NUMBERS))
            with suppress(headlong.HeadlongError):
                settings[option.name] = option.metadata["read"](option.name, value)
    return f"{method.name}:" + ",".join(f"{name}={value}" for name, value in settings.items())


def draw_request(rng, is_masked, models):
    """The options that decide the answer, and those that must not."""
    options = {"max_new_tokens": 16, "seed": rng.randrange(99)} | some(rng, ANY_MODEL)
    if is_masked:
        options |= some(rng, {"block_length": [4, 8, 12]}, 0.5)
        return options, {"unmask": spec_of(rng, BY_NAME["ssd"], None)}
    options |= some(rng, LEFT_TO_RIGHT, 0.15)
    if rng.random() < 0.3:
        options |= rng.choice(STEERING)
    drafters = [method for method in registry.METHODS if method.role is Role.DRAFTER]
    method = rng.choice([*drafters, *drafters[:1] * 4])
    if method.name == "scd":
        options["guides"] = f"contrastive:model={models('tli')}"
    return options, {"draft": spec_of(rng, method, models)}


def draw_prompts(rng):
    shared = rng.choices(IDS, k=rng.choice([0, 0, 9, 70]))
    return [
        rng.choice([shared + rng.choices(IDS[:40], k=rng.randint(1, 30)), *sentences(1, seed)])
        for seed in rng.sample(range(50), rng.choice([1, 1, 2, 5]))
    ]


def draw_prediction(rng, text):
    cut = rng.randint(0, len(text))
    return rng.choice([None, text, f"{text[:cut]} the door{text[cut + 3 :]}", "one two " * 9])


def all_of(result):
    return answer_of(result), result.sequences


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    return functools.cache(lambda kind: save_masked(tmp_path_factory.mktemp(kind), kind))


@over_seeds(20)
def test_any_setting_gives_the_plain_answer(seed, checkpoint, masked, drafter_for, monkeypatch):
    rng = random.Random(seed)
    family = [*tiny.KINDS, *MASKED][seed * 5 % (len(tiny.KINDS) + len(MASKED))]
    dtype, precision = rng.choice(["float32", "bfloat16", "float16"]), rng.choice(PRECISIONS)
    folder = masked(family) if family in MASKED else checkpoint(family, dtype)
    monkeypatch.setenv("HEADLONG_KERNELS", rng.choice(_engine.kernel_sets()))
    alone = headlong.load(folder, precision=precision, threads=1, remember=False)
    # It serves all cases of the seed, so it has prefixes to reuse and texts to recall.
    model = headlong.load(folder, precision=precision, threads=rng.randint(1, 4))
    is_seq2seq = model._runner.scheduler.backend.encoder is not None

    def models(drafter):
        if drafter == "trained":
            return drafter_for(folder, rng.choice(KINDS))
        if drafter == "specdiff":
            return masked(rng.choice(MASKED))
        second = checkpoint(rng.choice(["t5", "bart"] if is_seq2seq else ["gpt2", "qwen3"]))
        forms = [] if drafter in ("tli", "slem") else ["int4", "int8", "exit-1", "skip-1"]
        return rng.choice([folder, second, *forms])

    compared = 0
    while compared < CASES_A_SEED:
        (options, drafting), prompts = (
            draw_request(rng, family in MASKED, models),
            draw_prompts(rng),
        )
        try:
            for prompt in prompts:
                model._runner.prepare(prompt, options | drafting)
            plain = [alone.generate(prompt, draft="none", **options) for prompt in prompts]
        except headlong.HeadlongError:  # The combination is refused, or it bans every token.
            continue
        drafted = model.generate_batch(
            prompts,
            predictions=[draw_prediction(rng, result.text) for result in plain],
            batch_size=rng.choice([1, 2, 32]),
            **options | drafting,
        )
        assert list(map(all_of, drafted)) == list(map(all_of, plain)), (family, options, drafting)
        compared += 1
