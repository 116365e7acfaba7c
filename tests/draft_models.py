"""What the tests of drafting models share: references from transformers, and spies."""

from functools import cache

import numpy as np
import pytest
import tiny
import torch
from support import answer_of, path_to

import headlong
from headlong.engine.answer import Answer
from headlong.speculative.draft_models.token_map import MappedRunner

PROMPT = list(range(40, 52))
ENDLESS = {"eos_token_id": [], "max_new_tokens": 24}


def load(folder, **options):
    return headlong.load(folder, threads=1, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory, tokenizer):
    def save(model, its_tokenizer=tokenizer):
        folder = tmp_path_factory.mktemp("model")
        model.save_pretrained(folder)
        its_tokenizer.save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="module")
def sibling(saved):
    @cache
    def make(kind):
        """A model that often agrees with the tiny one of its kind, and its folder."""
        model = tiny.build_model(kind)
        with torch.no_grad():
            for weight in model.parameters():
                weight.add_(0.08 * weight.std() * torch.randn_like(weight))
        return model, saved(model)

    return make


@pytest.fixture
def rounds(monkeypatch):
    def run(model, prompt=PROMPT, **options):
        """The answer before each pass, and that pass's draft. The answer must be the plain one."""
        options, seen, lengths = ENDLESS | options, [], [0]
        plain = model.generate(prompt, **options | {"draft": "none"})
        end_pass = Answer.end_pass

        def spy(answer, draft, *others):
            seen.append((answer.tokens[: lengths[-1]], draft))
            lengths.append(len(answer.tokens))
            end_pass(answer, draft, *others)

        with monkeypatch.context() as patch:
            patch.setattr(Answer, "end_pass", spy)
            assert answer_of(model.generate(prompt, **options)) == answer_of(plain)
        return seen

    return run


@pytest.fixture
def second_passes(monkeypatch):
    """The rows of each pass of any second model."""
    passes, run = [], MappedRunner.run

    def spy(runner, batch):
        passes.append(sum(len(rows.tokens) for rows in batch))
        return run(runner, batch)

    monkeypatch.setattr(MappedRunner, "run", spy)
    return passes


@torch.no_grad()
def forward(model, prompt, answer, **options):
    if not model.config.is_encoder_decoder:
        return model(torch.tensor([prompt + answer]), **options)
    decoded = torch.tensor([[model.config.decoder_start_token_id, *answer]])
    return model(torch.tensor([prompt]), decoder_input_ids=decoded, **options)


def beliefs(model, answer, prompt=PROMPT):
    return forward(model, prompt, answer).logits[0, -1].softmax(-1).numpy()


def greedy_chain(model, answer, length, prompt=PROMPT, among=slice(None)):
    chain = []
    for _ in range(min(length, ENDLESS["max_new_tokens"] - len(answer) - 1)):
        odds = beliefs(model, answer + chain, prompt)
        chain.append(int(np.arange(len(odds))[among][odds[among].argmax()]))
    return chain


def paths(draft):
    return {tuple(draft.tokens[n] for n in path_to(draft, node)) for node in range(len(draft))}
