import functools
import math
import os
import shutil

import drafters
import families
import hypothesis
import naive
import pytest
import spoken
import tiny
import torch
from support import CHAT, FLAN, T5

import headlong
from headlong.speculative import payoff

pytest_plugins = ["browser", "draft_models"]

# PyTorch's threads crawl when anything else uses a core.
torch.set_num_threads(1)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["HEADLONG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _no_rests(request, monkeypatch):
    """Whether `auto` drafts must not depend on the clock, except where a test is of that."""
    if not request.node.get_closest_marker("rests"):
        monkeypatch.setattr(payoff, "_TRIAL_ROUNDS", math.inf)
        monkeypatch.setattr(payoff, "_SPELL_TOKENS", math.inf)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(kind="llama", dtype="float32"):
        return tiny.save_checkpoint(tmp_path_factory.mktemp(kind), kind, dtype)

    return make


@pytest.fixture(scope="session")
def whisper_folder(tmp_path_factory):
    return spoken.save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    @functools.cache
    def make(name):
        return families.save_family(tmp_path_factory.mktemp("family"), families.FAMILIES[name])

    return make


@pytest.fixture(scope="session")
def family(family_folder):
    return functools.cache(lambda name: headlong.load(family_folder(name)))


@pytest.fixture(scope="session")
def drafter_for(tmp_path_factory):
    @functools.cache
    def make(model_folder, kind="block", steps=1):
        return drafters.train(
            model_folder, tmp_path_factory.mktemp("trained") / "drafter", kind, steps
        )

    return make


@pytest.fixture
def folder(checkpoint, tmp_path):
    """A tiny Llama that the test may damage."""
    return shutil.copytree(checkpoint(), tmp_path / "model")


@pytest.fixture
def llama(checkpoint):
    return headlong.load(checkpoint())


@pytest.fixture(scope="session")
def real():
    return functools.cache(headlong.load)


@pytest.fixture
def chat(real):
    return real(CHAT)


@pytest.fixture
def t5(real):
    return real(T5)


@pytest.fixture
def flan(real):
    return real(FLAN)


@pytest.fixture(scope="session")
def tokenizer():
    """That of the tiny models, as an object of transformers."""
    return tiny.build_tokenizer()


@pytest.fixture(scope="session")
def weaker(checkpoint):
    """Another model with the tiny Llama's tokenizer."""
    return checkpoint("qwen3")


@pytest.fixture(scope="session")
def judge(tmp_path_factory):
    return naive.save_judge(tmp_path_factory.mktemp("judge"))
