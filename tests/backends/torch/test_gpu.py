"""What only a CUDA device can show. `make test-gpu` runs it."""

import json
from concurrent.futures import ThreadPoolExecutor

import drafters
import pytest
import torch
from backends.torch.test_torch_backend import (
    CHAINS,
    PLAIN,
    PROMPTS,
    TREES,
    on_torch,
    shape_of,
    with_half_wrong_drafts,
)
from dropin.test_dropin import half_right, inputs_for, sped_up, usual
from support import scheduler_of
from tiny import build_model

import headlong
from headlong import HeadlongError
from headlong.core.draft import DraftShape

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU")


def ids_of(model, prompt, count):
    given = torch.tensor([prompt], device=model.device)
    ids = model.generate(given, max_new_tokens=count, do_sample=False)
    return ids[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


@pytest.mark.parametrize("kind", [*TREES, *CHAINS, *PLAIN])
@pytest.mark.filterwarnings("ignore:.*decoded plainly")
def test_every_way_of_running_gives_the_ids_of_transformers(kind, tokenizer):
    reference = build_model(kind).cuda()
    expected = [ids_of(reference, prompt, 20) for prompt in PROMPTS]
    model = on_torch(reference, tokenizer)
    assert scheduler_of(model).backend.drafts is shape_of(kind)
    assert [r.token_ids for r in with_half_wrong_drafts(model, expected, 20)] == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "bart", "qwen3", "gemma3"])
def test_16_bits_take_trees(kind, dtype, tokenizer):
    model = on_torch(build_model(kind).to("cuda", dtype), tokenizer)
    assert model.generate(PROMPTS[0], max_new_tokens=8).token_ids
    assert scheduler_of(model).backend.drafts is DraftShape.TREE


def test_options_act_as_on_the_cpu(checkpoint, weaker):
    model = headlong.load(checkpoint(), backend="torch", device="cuda")
    assert (model.backend, model.device) == ("torch", "cuda:0")
    native = headlong.load(checkpoint(), device="cpu")
    for options in (
        {"temperature": 0.8, "seed": 3, "repetition_penalty": 1.2, "logprobs": 3},
        {"num_beams": 3},
        {"draft": str(weaker)},
        {"draft": "lookahead"},
    ):
        found, expected = (
            one.generate("the cat", max_new_tokens=16, **options) for one in (model, native)
        )
        assert found.token_ids == expected.token_ids


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize(
    "options", [{}, {"repetition_penalty": 1.4}, {"do_sample": True, "top_p": 0.9}]
)
def test_the_drop_in_returns_what_generate_returns(kind, options):
    model = build_model(kind).cuda()
    inputs = {k: v.cuda() if torch.is_tensor(v) else v for k, v in inputs_for(model).items()}
    expected = usual(model, **inputs, **options)
    ours = {"backend": "torch", "prediction": half_right(expected, inputs)}
    assert torch.equal(sped_up(model, **inputs, **options, **ours), expected)


def test_threads_on_two_models(tokenizer):
    references = [build_model(kind).cuda() for kind in ("llama", "t5")]
    models = [on_torch(reference, tokenizer) for reference in references]
    calls = [(which, list(range(2, length))) for length in (9, 30, 60, 100) for which in (0, 1)]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda c: models[c[0]].generate(c[1], max_new_tokens=12).token_ids, calls)
    assert list(found) == [ids_of(references[which], prompt, 12) for which, prompt in calls]


def test_a_full_gpu_ends_only_the_request(tokenizer):
    reference = build_model("llama").cuda()
    model = on_torch(reference, tokenizer)
    greedy = reference.lm_head.register_forward_hook(lambda *_: torch.empty(2**40, device="cuda"))
    with greedy, pytest.raises(HeadlongError, match="memory"):
        model.generate(PROMPTS[1])
    result = model.generate(PROMPTS[1], max_new_tokens=3)
    assert result.token_ids == ids_of(reference, PROMPTS[1], 3)


@pytest.mark.parametrize("target", ["llama", "t5"])
@pytest.mark.parametrize("kind", drafters.KINDS)
def test_a_drafter_from_the_gpu_drafts_on_the_cpu(kind, target, checkpoint, tmp_path):
    folder = tmp_path / "drafter"
    outcome = drafters.invoke(*drafters.arguments(checkpoint(target), folder, kind, 3))
    assert (outcome.exit_code, "weights on cuda" in outcome.output) == (0, True), outcome.output
    model = headlong.load(checkpoint(target), device="cpu")
    drafted, plain = (
        model.generate("the quick fox", max_new_tokens=12, draft=draft)
        for draft in (f"trained:model={folder}", "none")
    )
    assert drafted.token_ids == plain.token_ids


def test_a_diffusion_model_from_the_gpu_runs_on_the_cpu(tmp_path):
    rows = [{"input": text, "output": text} for text in drafters.sentences(40)]
    source, folder = tmp_path / "rows.jsonl", tmp_path / "model"
    source.write_text("\n".join(map(json.dumps, rows)))
    flags = ["--kind", "diffusion", "--answer", "{output}", "--steps", "3", "--device", "cuda"]
    outcome = drafters.invoke("train", "words", str(source), "-o", str(folder), *flags)
    assert outcome.exit_code == 0, outcome.output
    assert headlong.load(folder).generate("the fox", max_new_tokens=8).stats.passes
