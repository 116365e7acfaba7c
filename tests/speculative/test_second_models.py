"""Second models, with the same vocabulary and with others, against transformers."""

import shutil
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import tiny
import tokenizers
import torch
import transformers
from draft_models import ENDLESS, PROMPT, greedy_chain, load
from support import answer_of, request_for, scheduler_of

import headlong
from headlong import HeadlongError
from headlong.api import assistants
from headlong.core.costs import CostCurve
from headlong.engine.registry import parse_drafter
from headlong.speculative.auto import Auto
from headlong.speculative.draft_models.assistants import Assistants
from headlong.speculative.draft_models.retokenize import continuation, retokenize
from headlong.speculative.draft_models.selection import open_model
from headlong.speculative.verifiers.token_by_token import TokenByToken


@pytest.mark.parametrize(
    ("kind", "backend"), [("llama", "native"), ("t5", "native"), ("llama", "torch")]
)
def test_a_second_model_reads_each_token_once(
    checkpoint, sibling, rounds, second_passes, kind, backend
):
    reference, folder = sibling(kind)
    model = load(checkpoint(kind), backend=backend, reuse_prefixes=False)
    seen = rounds(model, draft=f"svip:model={folder},entropy=100,length=3")
    for answer, draft in seen:
        assert list(draft.tokens) == greedy_chain(reference, answer, 3)
    assert len(seen) < 24
    assert max(second_passes[1:]) <= 2


@pytest.mark.parametrize(("kind", "backend"), [("llama", "native"), ("t5", "torch")])
def test_batches_share_passes_and_give_back_their_slots(checkpoint, sibling, kind, backend):
    model, folder = load(checkpoint(kind), backend=backend, reuse_prefixes=False), sibling(kind)[1]
    prompts, options = [PROMPT, PROMPT[3:], [9]], {"max_new_tokens": 10, "seed": 1}
    options |= {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.2}
    plain = model.generate_batch(prompts, draft="none", **options)
    for draft in (f"dyspec:length=4,model={folder}", f"staged:model={folder},small={folder}"):
        drafted = model.generate_batch(prompts, draft=draft, **options)
        assert list(map(answer_of, drafted)) == list(map(answer_of, plain))
        assert sum(result.stats.accepted for result in drafted)
    target = scheduler_of(model).target
    assistant = target.supplies.of(Assistants).get(str(folder))
    assert list(target.curves) == [target.backend.decoder]
    assert assistant.slots.in_use == 0


def test_a_second_models_cache_counts_against_the_memory(checkpoint):
    model = load(checkpoint())
    scheduler = scheduler_of(model)
    alone = scheduler.slot_budget
    model.generate(PROMPT, draft="model:model=int8", max_new_tokens=2)
    assert scheduler.slot_budget == alone
    model.generate(PROMPT, draft={"name": "svip", "model": checkpoint()}, max_new_tokens=2)
    assert scheduler.slot_budget == alone // 2


def test_a_folder_with_a_comma_can_be_named(checkpoint, tmp_path):
    model, folder = load(checkpoint()), shutil.copytree(checkpoint(), tmp_path / "a,b")
    for draft in (f'model:model="{folder}"', {"name": "model", "model": folder}):
        stats = model.generate(PROMPT, draft=draft, verifier={"name": "exact"}, **ENDLESS).stats
        assert stats.accepted == stats.drafted > 0


def test_the_targets_own_noise_makes_a_copy_of_it_always_right(checkpoint):
    model = load(checkpoint())
    draft = f"svip:model={checkpoint()},entropy=100,length=5"
    stats = model.generate(PROMPT, draft=draft, temperature=1, top_k=20, seed=3, **ENDLESS).stats
    assert stats.accepted == stats.drafted == 20


@pytest.mark.parametrize("size", [tiny.VOCABULARY + 53, 200])
def test_a_padded_or_shorter_table(checkpoint, saved, rounds, size):
    reference = tiny.build_model("llama")
    reference.resize_token_embeddings(size, mean_resizing=False)
    draft = f"svip:model={saved(reference)},entropy=100,length=2"
    model = load(checkpoint())
    for answer, drafted in rounds(model, [*PROMPT, 330], draft=draft)[:-2]:
        readable = [token for token in [*PROMPT, 330, *answer] if token < size]
        expected = greedy_chain(reference, [], 2, readable, among=slice(tiny.VOCABULARY))
        assert list(drafted.tokens) == expected
    rounds(model, draft=draft, temperature=1, seed=0, repetition_penalty=1.3, logit_bias={330: 4})


def test_a_second_model_stops_at_its_own_context_length(checkpoint, saved, rounds):
    short = saved(tiny.build_model("gpt2", {"n_positions": 16}))
    for answer, draft in rounds(load(checkpoint()), draft=f"tli:model={short},length=8"):
        assert bool(draft) == (len(PROMPT) + len(answer) <= 16)


def test_a_long_prompt_is_read_in_chunks_and_reused(checkpoint, rounds, second_passes):
    model, prompt = load(checkpoint()), PROMPT * 50
    for _ in range(2):
        rounds(model, prompt, draft=f"tli:model={checkpoint()}", max_new_tokens=2)
    assert second_passes == [512, 88, 1]


@pytest.fixture(scope="module")
def foreign(saved):
    """A model with a tokenizer of its own, that tokenizer, and their folder."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    raw = tokenizers.Tokenizer(tokenizers.models.BPE())
    raw.pre_tokenizer, raw.decoder = byte_level(False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    raw.train_from_iterator(["the cats sat there, seventeen doors along the way, on one"], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=raw)
    model = tiny.build_model("qwen3", {"vocab_size": len(tokenizer)})
    return model, tokenizer, saved(model, tokenizer)


TEXT = "the cat sat on the mat and the dog lay by the do"


def only_ascii(tokenizer):
    tokens = range(tiny.VOCABULARY)
    return [t for t in tokens if t < 2 or not (text := tokenizer.decode([t])) or not text.isascii()]


def test_tli_guesses_shared_tokens_from_a_context_in_its_own(
    checkpoint, foreign, tokenizer, rounds
):
    reference, own, folder = foreign
    banned, theirs = only_ascii(tokenizer), tokenizer.get_vocab()
    shared = {token: theirs[piece] for piece, token in own.get_vocab().items() if piece in theirs}
    among = [token for token in sorted(shared) if shared[token] not in banned]
    assert len(shared) < len(own)
    seen = rounds(
        load(checkpoint()), TEXT, draft=f"tli:model={folder},length=2", suppress_tokens=banned
    )
    for answer, draft in seen[:-2]:
        context = own.encode(TEXT + tokenizer.decode(answer))
        expected = greedy_chain(reference, [], 2, context, among)
        assert list(draft.tokens) == [shared[token] for token in expected]


def test_slem_drafts_the_text_that_the_second_model_writes(checkpoint, foreign, tokenizer, rounds):
    reference, own, folder = foreign
    options = {"draft": f"slem:model={folder},length=2", "suppress_tokens": only_ascii(tokenizer)}
    for answer, draft in rounds(load(checkpoint()), TEXT, **options)[:-8]:
        written = greedy_chain(reference, [], 2, own.encode(TEXT + tokenizer.decode(answer)))
        assert tokenizer.decode(list(draft.tokens)) == own.decode(written)


def test_slrs_sums_the_spellings_of_the_targets_first_token(checkpoint, foreign, tokenizer):
    (reference, own, folder), text, seen = foreign, "the cat sat on", []
    model, verify = load(checkpoint()), TokenByToken.verify

    def likeliest(tokens):
        logits, best = reference(torch.tensor([tokens])).logits[0, -1].detach().topk(3)
        return zip(best.tolist(), (logits / 0.8).softmax(0).tolist(), strict=True)

    expected = np.zeros(tiny.VOCABULARY)
    for first, p in likeliest(own.encode(text)):
        for second, q in likeliest([*own.encode(text), first]):
            whole = tokenizer.encode(own.decode([*own.encode(text), first, second]))
            assert whole[: len(tokenizer.encode(text))] == tokenizer.encode(text)
            expected[whole[len(tokenizer.encode(text))]] += p * q
    options = {"verifier": "rejection", "temperature": 0.8, "max_new_tokens": 2}
    with mock.patch.object(TokenByToken, "verify", lambda *a: seen.append(a[1]) or verify(*a)):
        model.generate(text, draft=f"slrs:model={folder},width=3", **options)
    np.testing.assert_allclose(seen[0].distributions[0], expected, atol=1e-4)
    assert 1 < np.count_nonzero(expected) < 9


def test_text_that_merges_with_the_last_token_is_split_from_it(checkpoint, foreign):
    theirs, ours = (request_for(load(f), "a").vocabulary for f in (checkpoint(), foreign[2]))
    old, new = (ours.encode(text, special=False) for text in ("by the do", "or one"))
    recoded = retokenize(old, new, ours, theirs)
    assert recoded.removed
    assert theirs.decode(continuation(recoded, theirs)) == "or one"


@pytest.fixture
def given_costs(monkeypatch):
    """No pass is timed. A second model's curve is these shares of the target's."""
    monkeypatch.setattr(CostCurve, "observe", lambda *arguments: None)
    scaled = CostCurve.scaled

    def give(share):
        monkeypatch.setattr(CostCurve, "scaled", lambda curve, *_: scaled(curve, share, share))

    return give


def test_auto_uses_a_second_model_only_where_it_pays(
    checkpoint, given_costs, second_passes, rounds
):
    long = {"max_new_tokens": 120}
    given_costs(0.1)
    assert len(rounds(load(checkpoint()), draft=checkpoint(), **long)) < 30
    second_passes.clear()
    given_costs(2.0)
    rounds(load(checkpoint()), draft=checkpoint(), **long)
    assert not second_passes
    # This one is cheap, and nearly always wrong.
    given_costs(0.5)
    rounds(load(checkpoint()), draft=checkpoint("gpt2"), **long)
    assert 0 < len(second_passes) < 30


def test_a_second_model_is_ready_once_waiting_has_cost_its_backlog(checkpoint):
    model = load(checkpoint())
    request = request_for(model, PROMPT * 20)
    with closing(open_model(str(checkpoint()), request, scheduler_of(model).target)) as second:
        backlog = second.costs.seconds(1, 240)
        second.note_missed(0.5 * backlog)
        assert not second.ready
        second.note_missed(0.5 * backlog)
        assert second.ready


def test_every_way_to_name_a_second_model(
    checkpoint, tmp_path, given_costs, second_passes, monkeypatch
):
    given_costs(0.1)
    odd = shutil.copytree(checkpoint(), tmp_path / "small, v2: final")
    monkeypatch.chdir(tmp_path)
    model, reference = load(checkpoint(), remember=False), tiny.build_model("llama")
    plain = model.generate(PROMPT, draft="none", **ENDLESS)
    for draft in (odd, str(odd), odd.name, load(odd), load(odd, backend="torch"), model):
        second_passes.clear()
        assert answer_of(model.generate_batch([PROMPT], draft=draft, **ENDLESS)[0]) == answer_of(
            plain
        )
        assert second_passes
    options = {"max_new_tokens": 12, "eos_token_id": None, "do_sample": False}
    # The drop-in would recall its answer to a prompt that it had seen.
    for draft, prompt in ((odd, torch.tensor([PROMPT])), (model, torch.tensor([PROMPT[::-1]]))):
        second_passes.clear()
        ours = {"custom_generate": headlong.custom_generate, "draft": draft}
        expected = reference.generate(prompt, **options)
        assert torch.equal(reference.generate(prompt, **options, **ours), expected)
        assert second_passes
    assert parse_drafter("owner/name") == Auto(model="owner/name")


def test_a_second_model_is_loaded_once_as_the_target_was(checkpoint, monkeypatch):
    calls, placer = [], assistants._DraftPlacer
    monkeypatch.setattr(assistants, "_DraftPlacer", lambda *a: calls.append(a) or placer(*a))
    model = load(checkpoint(), precision="int4", context_length=50)
    model.generate_batch([PROMPT] * 3, draft=checkpoint(), max_new_tokens=2)
    ((load_options, engine, _),) = calls
    assert engine is model._placement.executor
    assert (
        load_options.precision,
        load_options.context_length,
        load_options.trust_remote_code,
    ) == (
        "int8",
        None,
        False,
    )


def test_mistakes_say_what_to_change(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("headlong.checkpoint.files.HubRepository", pytest.fail)
    (tmp_path / "bad.jsonl").write_text('{"domain": "a", "prompt": "b"}\n\n["c"]')
    (tmp_path / "empty.jsonl").touch()
    model = load(checkpoint())
    for draft, message in [
        ("svpi", "Did you mean 'svip'"),
        ("svpi:model=owner/name", "Did you mean 'svip'"),
        ("svip:model=in4", "Did you mean 'int4'"),
        ("svip:model=exit-3", "at most 2"),
        ("staged:small=skip-0", "at least 1"),
        ("slem", "needs a second model"),
        ("a\0/b", "There is no folder"),
        (7, "a string, a path, .* or a loaded model"),
        (tmp_path, "has no config.json"),
        (tmp_path / "absent", "There is no folder"),
        (checkpoint("t5"), "Choose a decoder-only model"),
        (f"knn-ssd:examples={tmp_path}/absent", "Cannot read .*absent"),
        (f"knn-ssd:examples={tmp_path}/bad.jsonl", "Line 3 of .* of the form"),
        (f"knn-ssd:examples={tmp_path}/empty.jsonl", "domains .* at least 1"),
    ]:
        with pytest.raises(HeadlongError, match=message):
            model.generate(PROMPT, draft=draft)
    on_torch = load(checkpoint(), backend="torch")
    for draft in ("del", "knn-ssd", "svip:model=exit-1"):
        with pytest.raises(HeadlongError, match="cannot leave out layers"):
            on_torch.generate(PROMPT, draft=draft)
