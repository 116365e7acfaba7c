"""The torch back end against transformers' own loop, on each way that a model can be run."""

import contextlib
import json
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from support import (
    FLAN,
    greedy_ids,
    open_sequence,
    path_to,
    random_tree,
    run_rows,
    scheduler_of,
)
from tiny import VOCABULARY, build_model, save_checkpoint
from torch.overrides import TorchFunctionMode
from typer.testing import CliRunner

import headlong
from headlong import HeadlongError, HeadlongWarning
from headlong.backends.torch import pretrained
from headlong.backends.torch.flat import FlatDecoder
from headlong.backends.torch.layout import PositionScheme
from headlong.backends.torch.network import TorchModel
from headlong.bench.passes import time_passes
from headlong.cli import app
from headlong.core.batch import SequenceRows
from headlong.core.draft import ROOT, Draft, DraftShape, Origin
from headlong.speculative.drafter import DrafterState, DraftMethod

TREES = [
    *("llama", "llama-yarn", "gpt2", "gpt_neox", "opt", "falcon", "phi", "xglm"),
    *("mistral", "gemma2", "mixtral", "llama4", "t5", "t5-eager", "bart", "pegasus"),
]
CHAINS = ["bloom", "mpt", "gpt_neo", "m2m_100"]
PLAIN = {
    "mamba": "linear_attention layers cannot be rolled back",
    "lfm2": "conv layers cannot be rolled back",
    "rwkv": "cannot take a draft",
    "switch": "capacity of its experts",
}
PROMPTS = [list(range(40, 57)), [9, 8, 7], [*range(40, 50), 200, 201]]


@dataclass(frozen=True)
class HalfWrong(DraftMethod):
    """Trees in which the right token has wrong siblings, and is sometimes missing."""

    answer: list[int]

    def start(self, request, tenant_state):
        return _HalfWrong(self.answer)


class _HalfWrong(DrafterState):
    def __init__(self, rest):
        self.rest, self.rng = rest, random.Random(len(rest))

    def propose(self, room):
        tokens, parents, parent = [], [], ROOT
        for token in self.rest[:5]:
            siblings = [token + (self.rng.random() < 0.2), token + 2]
            order = self.rng.choice([(0, 1), (0, 1), (1, 0)])
            parents += [parent] * 2
            parent = len(tokens) + order.index(0)
            tokens += [siblings[index] for index in order]
        return Draft(tokens, parents, [Origin.INPUT] * len(tokens))

    def advance(self, tokens):
        self.rest = self.rest[len(tokens) :]


def shape_of(kind):
    if kind in TREES:
        return DraftShape.TREE
    return DraftShape.CHAIN if kind in CHAINS else DraftShape.NONE


def on_torch(model, tokenizer, **options):
    return headlong.load(model, tokenizer, backend="torch", **options)


def with_half_wrong_drafts(model, expected, count):
    runner = model._runner
    tasks = [
        runner.prepare(prompt, {"max_new_tokens": count}, HalfWrong(answer))
        for prompt, answer in zip(PROMPTS, expected, strict=True)
    ]
    # The third joins a pass that is under way.
    return list(runner.in_order(tasks, batch_size=2))


@pytest.mark.parametrize("kind", [*TREES, *CHAINS, *PLAIN])
def test_batches_with_half_wrong_drafts_give_the_ids_of_transformers(kind, tokenizer):
    reference = build_model(kind)
    expected = [greedy_ids(reference, prompt, 20) for prompt in PROMPTS]
    says_why = pytest.warns(HeadlongWarning, match=PLAIN.get(kind))
    with says_why if kind in PLAIN else contextlib.nullcontext():
        model = on_torch(reference, tokenizer)
    assert scheduler_of(model).backend.drafts is shape_of(kind)

    results = with_half_wrong_drafts(model, expected, 20)
    assert [result.token_ids for result in results] == expected
    accepted, drafted = (sum(getattr(r.stats, n) for r in results) for n in ("accepted", "drafted"))
    assert drafted == 0 if kind in PLAIN else 0 < accepted < drafted
    assert scheduler_of(model).slots.in_use == 0


@pytest.mark.parametrize("kind", TREES)
def test_each_node_of_a_tree_has_the_logits_of_its_path(kind, tokenizer):
    reference, rng = build_model(kind), random.Random(0)
    model = on_torch(reference, tokenizer)
    sources, trees = PROMPTS[1:], [random_tree(rng, size, VOCABULARY) for size in (9, 5)]
    sequences = [open_sequence(model, source) for source in sources]
    prompts = PROMPTS[:2]
    batch = [s.rows(p, tree) for s, p, tree in zip(sequences, prompts, trees, strict=True)]
    for logits, source, prompt, tree in zip(run_rows(*batch), sources, prompts, trees, strict=True):
        for node in range(ROOT, len(tree)):
            path = torch.tensor([prompt + [tree.tokens[n] for n in path_to(tree, node)]])
            inputs = {"input_ids": path}
            if reference.config.is_encoder_decoder:
                inputs = {"input_ids": torch.tensor([source]), "decoder_input_ids": path}
            expected = reference(**inputs).logits[0, -1].detach().numpy()
            np.testing.assert_allclose(logits[node + 1], expected, atol=2e-4)


def test_a_tree_is_cut_to_its_first_chain():
    tree = Draft([5, 6, 7, 8, 9], [ROOT, ROOT, 1, 0, 3], [Origin.INPUT] * 5)
    chain = tree.cut_to(DraftShape.CHAIN)
    assert (chain.tokens, chain.parents) == ([5, 8, 9], [ROOT, 0, 1])
    assert len(tree.cut_to(DraftShape.NONE)) == 0


@pytest.mark.parametrize("kind", ["llama", "mamba"])
@pytest.mark.filterwarnings("ignore:.*decoded plainly")
def test_long_prompts_and_a_cache_that_grows(kind, checkpoint):
    reference = build_model(kind)
    model = headlong.load(checkpoint(kind), backend="torch")
    rng = random.Random(1)
    prompts = [[rng.randrange(2, VOCABULARY) for _ in range(530)] for _ in range(2)]
    prompts.append([*prompts[0][:100], 5])
    results = model.generate_batch(prompts, max_new_tokens=3, batch_size=2)
    assert [r.token_ids for r in results] == [greedy_ids(reference, p, 3) for p in prompts]
    assert results[2].stats.reused_tokens == (100 if kind == "llama" else 0)


@pytest.mark.parametrize("kind", ["t5", "bloom", "mamba"])
@pytest.mark.filterwarnings("ignore:.*decoded plainly")
def test_a_pass_that_is_interrupted_can_run_again(kind, tokenizer):
    reference = build_model(kind)
    expected = greedy_ids(reference, PROMPTS[0], 6)
    model = on_torch(reference, tokenizer)
    calls = iter(range(99))

    def interrupt(*_):
        if next(calls) in (0, 3):
            raise KeyboardInterrupt

    reference.get_output_embeddings().register_forward_hook(interrupt)
    task = model._runner.prepare(PROMPTS[0], {"max_new_tokens": 6, "draft": "none"})
    scheduler_of(model).submit(task.job)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            scheduler_of(model).run_until(lambda: task.job.done)
    scheduler_of(model).run_until(lambda: task.job.done)
    assert task.result().token_ids == expected


def test_rotary_frequencies_that_change_with_the_length(tokenizer):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    reference = build_model("llama", {"rope_parameters": rope, "max_position_embeddings": 24})
    result = on_torch(reference, tokenizer).generate(PROMPTS[0], draft="copy")
    assert result.token_ids == greedy_ids(reference, PROMPTS[0], 24 - len(PROMPTS[0]))
    with pytest.warns(HeadlongWarning, match="beyond 24 tokens"):
        longer = on_torch(reference, tokenizer, context_length=40)
    expected = greedy_ids(reference, PROMPTS[0], 40 - len(PROMPTS[0]))
    assert longer.generate(PROMPTS[0]).token_ids == expected


def test_options_act_as_on_the_native_engine(checkpoint, llama):
    model = headlong.load(checkpoint(), backend="torch")
    options = {"temperature": 0.8, "seed": 3, "repetition_penalty": 1.2, "logprobs": 3}
    expected = llama.generate("the cat", max_new_tokens=12, **options)
    result = model.generate("the cat", max_new_tokens=12, prediction=expected.text, **options)
    assert result.token_ids == expected.token_ids
    for found, wanted in zip(result.logprobs, expected.logprobs, strict=True):
        assert found.logprob == pytest.approx(wanted.logprob, abs=1e-4)
        assert [top.token_id for top in found.top] == [top.token_id for top in wanted.top]


class Transfers(TorchFunctionMode):
    """Counts the calls that would cross between a GPU and its host."""

    FETCHES = frozenset(["tolist", "item", "cpu", "__bool__", "__int__", "__index__", "nonzero"])

    def __init__(self):
        super().__init__()
        self.fetches = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.fetches += function.__name__ in self.FETCHES
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize(("options", "fetches"), [({}, 1), ({"repetition_penalty": 1.01}, 2)])
def test_transfers_are_by_the_pass_and_not_by_the_token(
    kind, options, fetches, tokenizer, monkeypatch
):
    model = on_torch(build_model(kind), tokenizer)
    answer = model.generate(PROMPTS[0], max_new_tokens=20, **options).token_ids
    task = model._runner.prepare(PROMPTS[0], options | {"max_new_tokens": 20}, HalfWrong(answer))
    uploads, from_numpy = [], torch.from_numpy
    monkeypatch.setattr(torch, "from_numpy", lambda a: uploads.append(a) or from_numpy(a))
    with Transfers() as transfers:
        (result,) = model._runner.in_order([task], 1)
    assert result.stats.passes < len(answer) / 2
    assert transfers.fetches == fetches * result.stats.passes
    assert len(uploads) == result.stats.passes + (kind == "t5")


@pytest.mark.parametrize("kind", ["gemma2", "gpt2"])
def test_a_call_makes_every_tensor_on_the_device_and_reads_none(kind):
    """The meta device refuses both mistakes."""
    decoder = FlatDecoder(TorchModel(build_model(kind).to("meta")), None, PositionScheme.BY_ROW)
    tree = SequenceRows(
        decoder, [5, 6, 7], [0, 1, 1], [4, 2, 9], [4, 2, 9], [1, 2, 1], [(), (), (2,)], (), 2
    )
    logits = decoder._call([tree])
    assert (logits.device.type, logits.shape) == ("meta", (2, VOCABULARY))


@pytest.mark.parametrize(("kind", "counts"), [("bloom", [1, 4]), ("mamba", [1])])
@pytest.mark.filterwarnings("ignore:.*decoded plainly")
def test_bench_times_only_the_passes_that_the_model_takes(kind, counts, tokenizer):
    scheduler = scheduler_of(on_torch(build_model(kind), tokenizer))
    assert list(time_passes(scheduler, [1, 4], turns=1)) == counts


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("gpt_neox", "architecture 'gpt_neox'"), ("llama-dynamic", "rope type 'dynamic'")],
)
def test_auto_says_why_it_takes_torch(kind, reason, checkpoint):
    with pytest.warns(HeadlongWarning, match=f"lacks the {reason}.*torch back end on cpu"):
        model = headlong.load(checkpoint(kind))
    assert (model.backend, model.device, model.precision) == ("torch", "cpu", "full")
    expected = greedy_ids(build_model(kind), PROMPTS[0], 5)
    assert model.generate(PROMPTS[0], max_new_tokens=5).token_ids == expected
    with pytest.raises(HeadlongError, match=f"{reason}.*not in int8"):
        headlong.load(checkpoint(kind), precision="int8")


@pytest.fixture(params=["cuda", "mps"])
def gpu(request, monkeypatch):
    """PyTorch sees one. Whatever is loaded for it goes on this list, and stays on the CPU."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: request.param == "cuda")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: request.param == "mps")
    loads, load_pretrained = [], pretrained.load_pretrained

    def load(files, config, precision, device, trusted):
        loads.append(device.type)
        return load_pretrained(files, config, precision, torch.device("cpu"), trusted)

    monkeypatch.setattr(pretrained, "load_pretrained", load)
    return request.param, loads


def test_a_gpu_that_is_merely_there_is_not_taken(gpu, checkpoint, weaker, tokenizer):
    for model in (
        headlong.load(checkpoint()),
        headlong.load(checkpoint("llama", "bfloat16"), precision="bfloat16"),
        headlong.load(build_model("llama"), tokenizer),
    ):
        assert (model.backend, model.device) == ("native", "cpu")
        model.generate("the", max_new_tokens=3, guides=f"contrastive:model={weaker}")
    CliRunner().invoke(app, ["generate", str(checkpoint("t5")), "the"], catch_exceptions=False)
    assert gpu[1] == []


def test_a_gpu_is_taken_on_request_or_where_there_is_no_guarantee_to_keep(gpu, checkpoint):
    device, loads = gpu
    headlong.load(checkpoint(), backend="torch")
    with pytest.warns(HeadlongWarning, match="cannot run (on mps|here).*near tie"):
        headlong.load(checkpoint(), device=device)
    with pytest.warns(HeadlongWarning, match="lacks the architecture.*near tie"):
        headlong.load(checkpoint("gpt_neox"))
    assert loads == [device] * 3


@pytest.mark.parametrize("guide", ["contrastive", "anchored"])
def test_a_second_model_on_torch_drafts_but_steers_only_on_request(guide, checkpoint, llama):
    second, options = checkpoint("gpt_neox"), {"max_new_tokens": 6, "temperature": 1, "seed": 0}
    drafted = llama.generate("the", draft=f"model:model={second}", **options)
    assert drafted.stats.drafted > 0
    options["guides"] = f"{guide}:model={second}"
    with pytest.raises(HeadlongError, match=f"{guide} has a say in the answer.*backend to 'torch'"):
        llama.generate("the", **options)
    assert headlong.load(checkpoint(), backend="torch").generate("the", **options).token_ids


def test_what_is_missing_is_named(checkpoint, monkeypatch):
    folder = checkpoint("gpt_neox")
    with pytest.raises(HeadlongError, match=r"cuda:999|CUDA"):
        headlong.load(folder, device="cuda:999")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(HeadlongError, match=r"'gpt_neox'.*needs the extra 'torch'"):
        headlong.load(folder)


def test_a_missing_weight_is_not_replaced_by_random_numbers(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(HeadlongError, match=r"lacks the weight model\.norm"):
        headlong.load(folder, backend="torch")


def test_running_out_of_memory_ends_only_the_request(tokenizer):
    reference = build_model("llama")
    model = on_torch(reference, tokenizer)

    def fail(*_):
        raise torch.OutOfMemoryError

    with (
        reference.lm_head.register_forward_hook(fail),
        pytest.raises(HeadlongError, match="memory"),
    ):
        model.generate(PROMPTS[1])
    assert model.generate(PROMPTS[1], max_new_tokens=3).token_ids == greedy_ids(
        reference, PROMPTS[1], 3
    )


def test_remote_code_runs_only_on_request(tmp_path, monkeypatch):
    folder, witness = save_checkpoint(tmp_path / "model", "llama"), tmp_path / "ran"
    (folder / "own.py").write_text(
        "import pathlib, transformers\n"
        f"pathlib.Path({str(witness)!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "code")
    )

    with pytest.raises(HeadlongError, match="set trust_remote_code"):
        headlong.load(folder)
    assert not witness.exists()
    flags = ["--trust-remote-code", "--backend=torch", "--max-new-tokens=4", "--json"]
    done = CliRunner().invoke(app, ["generate", str(folder), "the", *flags], catch_exceptions=False)
    assert witness.exists()
    prompt = transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode("the")
    assert json.loads(done.stdout)["token_ids"] == greedy_ids(build_model("llama"), prompt, 4)


def test_a_config_cannot_ask_for_kernels_from_the_hub(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": "some/kernel"}))
    decoder = scheduler_of(headlong.load(folder, backend="torch")).backend.decoder
    assert decoder._network.model.config._attn_implementation == "sdpa"


def test_threads_are_set_only_during_a_pass():
    usual = torch.get_num_threads()
    with TorchModel(build_model("llama"), threads=usual + 1).running():
        assert torch.get_num_threads() == usual + 1
    assert torch.get_num_threads() == usual


@pytest.mark.parametrize("kind", ["llama", "t5", "mpt", "gpt_neo"])
def test_the_trial_sees_through_the_rounding_of_bfloat16(kind, checkpoint):
    model = headlong.load(checkpoint(kind), backend="torch", precision="bfloat16")
    shape = DraftShape.TREE if kind in TREES else DraftShape.CHAIN
    assert (model.precision, scheduler_of(model).backend.drafts) == ("bfloat16", shape)


def test_t5_in_float16_is_right_or_refused(flan):
    prompt = "Fix the grammar: She go to school every day."
    tokenizer = transformers.AutoTokenizer.from_pretrained(FLAN)
    half = transformers.AutoModelForSeq2SeqLM.from_pretrained(FLAN, dtype=torch.float16)
    model = on_torch(half, tokenizer)
    assert model.precision == "float16"
    assert model.generate(prompt).text == flan.generate(prompt).text
    with pytest.raises(HeadlongError, match=r"'wo' layers .* overflow in float16"):
        on_torch(half.half(), tokenizer)


def test_logits_that_overflow_are_an_error(tokenizer):
    reference = build_model("llama").half()
    model = on_torch(reference, tokenizer)
    reference.lm_head.weight.data *= 6e4
    with pytest.raises(HeadlongError, match=r"not finite.*float16"):
        model.generate(PROMPTS[0])


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
@pytest.mark.filterwarnings("ignore:.*decoded plainly")
def test_a_serial_decoder_branches_rolls_back_and_lets_go(kind, tokenizer):
    reference = build_model(kind)
    sequence = open_sequence(on_torch(reference, tokenizer), [])

    def check(sequence, tokens):
        (found,) = run_rows(sequence.rows(tokens))
        sequence.accept()
        expected = reference(torch.tensor([sequence.tokens])).logits[0, -1:]
        torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=1e-4)

    check(sequence, [5, 6, 7, 8])
    branch = sequence.branch(length=2)
    check(branch, [9])
    branch.close()
    check(sequence, [10])
    sequence.roll_back(3)
    check(sequence, [11])
    sequence.close()
    assert not sequence.states


def test_threads_that_load_at_once_take_turns_in_transformers(checkpoint, monkeypatch):
    folders, inside, crowded = [checkpoint(), checkpoint("qwen3")], [], threading.Event()
    load = transformers.AutoModelForCausalLM.from_pretrained

    def watched(*given, **options):
        inside.append(True)
        if len(inside) > 1:
            crowded.set()
        # A second thread is refused before it can do its harm.
        assert not crowded.wait(0.3)
        model = load(*given, **options)
        inside.pop()
        return model

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", watched)
    with ThreadPoolExecutor(2) as threads:
        models = list(threads.map(lambda folder: headlong.load(folder, backend="torch"), folders))
    assert [model.backend for model in models] == ["torch", "torch"]
