"""`custom_generate` against `generate` without it."""

import functools
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support import CHAT
from tiny import KINDS, VOCABULARY, build_model, build_tokenizer, model_class

import headlong
from headlong import HeadlongError, HeadlongWarning
from headlong.backends.runner import LMHead
from headlong.dropin import arguments, engines, speeding
from headlong.engine.scheduler import Scheduler
from headlong.speculative.draft_models.proposer import DraftModelProposer
from headlong.speculative.proposer import Estimate

PROMPTS = [list(range(40, 52)), [9, 8, 7], [*range(60, 66), 9, 8]]
shared_model = functools.cache(build_model)


def inputs_for(model, prompts=PROMPTS):
    side = "right" if model.config.is_encoder_decoder else "left"
    rows = [torch.tensor(prompt) for prompt in prompts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "max_new_tokens": 14}


def usual(model, **options):
    torch.manual_seed(5)
    return model.generate(**options)


def sped_up(model, **options):
    return usual(model, custom_generate=headlong.custom_generate, **options)


def half_right(sequences, inputs, copies=1):
    """A prediction for each prompt, with every fifth token wrong."""
    answers = sequences[::copies, -inputs["max_new_tokens"] :].clone()
    answers[:, 4::5] = 77
    return answers


class Recorder:
    """A logits processor with a state, a stopping criterion or a streamer."""

    def __init__(self):
        self.seen = []

    def process(self, ids, scores):
        self.seen.append(ids.tolist())
        return scores.roll(len(self.seen) % 2, dims=-1)

    def stop(self, ids, scores, **_):
        self.seen.append(ids.tolist())
        return ids[:, -1] % 7 == 0

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


@pytest.fixture(params=["llama-native", "llama-torch", "t5-native", "bart-torch"])
def setting(request):
    kind, backend = request.param.split("-")
    return shared_model(kind), {"backend": backend, "draft": "copy"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "min_new_tokens": 6},
        {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "num_return_sequences": 2},
        {"prefix_allowed_tokens_fn": lambda row, ids: list(range(row + 2, 300, 3))},
    ],
    ids=["greedy", "penalties", "sampling", "by row"],
)
def test_a_padded_batch_returns_what_generate_returns(setting, options):
    model, ours = setting
    inputs = inputs_for(model) | options
    # One row ends early, and is padded from there.
    inputs["eos_token_id"] = int(usual(model, **inputs)[0, -6])
    expected, random_state = usual(model, **inputs), torch.get_rng_state()
    prediction = half_right(expected, inputs, options.get("num_return_sequences", 1))
    found = sped_up(model, **inputs, **ours, prediction=prediction)
    torch.testing.assert_close(found, expected)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_scores_and_logits(setting):
    model, ours = setting
    inputs = inputs_for(model) | {"repetition_penalty": 1.3}
    inputs["eos_token_id"] = int(usual(model, **inputs)[0, -6])
    inputs |= {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    expected = usual(model, **inputs)
    found = sped_up(model, **inputs, **ours, prediction=half_right(expected.sequences, inputs))
    assert type(found) is type(expected)
    for name in ("sequences", "scores", "logits"):
        torch.testing.assert_close(found[name], expected[name], atol=2e-4, rtol=0)


def test_the_callers_own_parts_see_the_same_calls(setting):
    model, ours = setting

    def run(generate, **more):
        recorder = Recorder()
        parts = {"logits_processor": [recorder.process], "stopping_criteria": [recorder.stop]}
        return generate(model, **inputs, **parts, streamer=recorder, **more), recorder.seen

    inputs = inputs_for(model)
    expected, calls = run(usual)
    found, our_calls = run(sped_up, **ours, prediction=half_right(expected, inputs))
    assert (found.tolist(), our_calls) == (expected.tolist(), calls)
    assert engines._entries[model].outcome.scheduler.slots.in_use == 0


@pytest.mark.parametrize("sampling", [False, True])
@pytest.mark.parametrize("kind", ["gpt_neox", "bloom", "t5"])
def test_a_right_prediction_takes_one_pass_and_no_second_encoding(kind, sampling):
    model = build_model(kind)
    inputs = inputs_for(model, PROMPTS[:1]) | {"do_sample": sampling, "eos_token_id": None}
    expected, calls = usual(model, **inputs), []
    model.register_forward_hook(lambda *_: calls.append("decoder"))
    if kind == "t5":
        model.encoder.register_forward_hook(lambda *_: calls.append("encoder"))
    ours = {"backend": "torch", "draft": "iad", "prediction": expected[0, -14:].tolist()}
    sped_up(model, **inputs, **ours)
    calls.clear()
    assert torch.equal(sped_up(model, **inputs, **ours), expected)
    assert calls == ["encoder"] * (kind == "t5") + ["decoder"]


@pytest.mark.parametrize("options", [{}, {"do_sample": True}], ids=["greedy", "sampling"])
def test_stop_strings(setting, options, tokenizer):
    model, ours = setting
    # Half of the tokenizer's tokens are bytes that spell nothing by themselves.
    bytes_alone = [t for t in range(VOCABULARY) if not tokenizer.decode(t).strip("\ufffd \n")]
    inputs = inputs_for(model) | options | {"suppress_tokens": bytes_alone}
    whole = usual(model, **inputs)
    stop = tokenizer.decode(whole[0, -12:-10])
    inputs |= {"stop_strings": [stop, "never said"], "tokenizer": tokenizer}
    expected = usual(model, **inputs)
    assert not torch.equal(expected, whole)
    found = sped_up(model, **inputs, **ours, prediction=half_right(whole, inputs))
    assert torch.equal(found, expected)


def test_stop_strings_of_the_model_through_a_partial(tokenizer):
    model = build_model("llama")
    inputs = inputs_for(model, PROMPTS[:1])
    whole = usual(model, **inputs)
    model.generation_config.stop_strings = ["e", "t", "o"]
    expected = usual(model, **inputs, tokenizer=tokenizer)
    assert expected.numel() < whole.numel()
    loop = functools.partial(headlong.custom_generate, draft="copy")
    assert torch.equal(usual(model, **inputs, tokenizer=tokenizer, custom_generate=loop), expected)


def test_token_healing():
    model, tokenizer = shared_model("llama"), build_tokenizer()
    tokenizer.pad_token = tokenizer.bos_token
    inputs = dict(tokenizer("the cat sat on the mat t ", return_tensors="pt"), max_new_tokens=8)
    unhealed = usual(model, **inputs)
    inputs |= {"token_healing": True, "tokenizer": tokenizer}
    expected = usual(model, **inputs)
    assert not torch.equal(expected, unhealed)
    assert torch.equal(sped_up(model, **inputs), expected)


def test_an_assistant_with_another_tokenizer(tokenizer):
    model = shared_model("llama")
    inputs = dict(tokenizer("the cat sat on", return_tensors="pt"), max_new_tokens=6)
    inputs |= {"tokenizer": tokenizer, "assistant_tokenizer": tokenizer}
    inputs["assistant_model"] = build_model("gpt2", {"vocab_size": len(tokenizer)})
    with pytest.warns(HeadlongWarning, match="assisted generation"):
        assert torch.equal(sped_up(model, **inputs), usual(model, **inputs))


def test_the_tokenizer_of_the_call_reads_a_prediction(tokenizer, monkeypatch):
    model, predictions, run_apart = shared_model("llama"), [], speeding.run_apart

    def spy(call, scheduler, requests, drafter):
        predictions.extend(request.predictions for request in requests)
        return run_apart(call, scheduler, requests, drafter)

    monkeypatch.setattr(speeding, "run_apart", spy)
    sped_up(model, **inputs_for(model, PROMPTS[:1]), prediction="the cat", tokenizer=tokenizer)
    assert predictions == [[tokenizer.encode("the cat")]]


def test_generate_refuses_with_the_drop_in_what_it_refuses_without():
    model = shared_model("llama")
    for options, message in [
        ({"num_beams": 2, "streamer": Recorder()}, "cannot be used with beam search"),
        ({"assistant_model": build_model("gpt2", {"vocab_size": 99})}, "different tokenizers"),
        ({"stop_strings": ["e"]}, "could not locate a tokenizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            sped_up(model, **inputs_for(model), **options)


def test_another_custom_loop_gets_what_it_always_got(tokenizer):
    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **others):
        return others

    model = shared_model("llama")
    inputs = inputs_for(model) | {"tokenizer": tokenizer, "streamer": Recorder()}
    assert not {"tokenizer", "streamer"} & usual(model, **inputs, custom_generate=loop).keys()


@pytest.mark.parametrize("change", ["renamed", "other parameters"])
def test_a_transformers_that_cannot_be_patched_is_refused(change, monkeypatch):
    mixin, name = transformers.GenerationMixin, "_extract_generation_mode_kwargs"
    original = getattr(mixin, name).__wrapped__

    def with_other_parameters(self, loop, *others):
        return original(self, loop, *others)

    monkeypatch.delattr(mixin, name)
    model = build_model("llama")
    if change == "renamed":
        setattr(model, name, functools.partial(original, model))
    else:
        monkeypatch.setattr(mixin, name, with_other_parameters, raising=False)
    before = dict(vars(mixin))
    arguments.keep_arguments_for(headlong.custom_generate)
    assert dict(vars(mixin)) == before
    with pytest.raises(
        HeadlongError, match=f"not work with transformers {transformers.__version__}"
    ):
        sped_up(model, **inputs_for(model), streamer=Recorder())


def test_the_name_can_be_imported_without_pytorch():
    program = "import sys; sys.modules['torch'] = None; from headlong import *; "
    program += "custom_generate(*[None] * 5)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert b"custom_generate needs the extra 'torch'" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", KINDS)
def test_16_bits_give_the_float32_answer_alone_and_in_a_batch(kind, dtype, checkpoint):
    folder = checkpoint(kind, dtype)
    auto = model_class(transformers.AutoConfig.from_pretrained(folder))
    model, wide = auto.from_pretrained(folder), auto.from_pretrained(folder, dtype=torch.float32)
    assert model.dtype is getattr(torch, dtype)
    # Marian's table of positions is a weight that no file holds, so loading rounds it too.
    wide.load_state_dict(model.state_dict())
    options = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 5}
    options |= {"eos_token_id": None}
    expected = usual(wide, **inputs_for(model) | options)
    batch = sped_up(model, **inputs_for(model) | options)
    assert torch.equal(batch.sequences, expected.sequences)
    # Arithmetic in 16 bits would miss this by far, even where it found the same tokens.
    torch.testing.assert_close(batch.logits, expected.logits, atol=2e-4, rtol=0)
    alone = sped_up(model, **inputs_for(model, PROMPTS[1:2]) | options)
    assert torch.equal(torch.cat(alone.logits), torch.stack(batch.logits)[:, 1])


@pytest.mark.parametrize("name", ["guidance_scale", "token_healing", "num_beams"])
def test_no_answer_is_partly_in_16_bits(name):
    model, tokenizer = build_model("llama").bfloat16(), build_tokenizer()
    tokenizer.pad_token = tokenizer.bos_token
    inputs = dict(tokenizer("the cat sat on t", return_tensors="pt"), max_new_tokens=8)
    inputs |= {name: True if name == "token_healing" else 2, "tokenizer": tokenizer}
    with pytest.warns(HeadlongWarning, match=r"That loop computes in torch\.bfloat16"):
        assert torch.equal(sped_up(model, **inputs), usual(model, **inputs))


def test_a_pipeline_in_its_default_16_bits():
    pipe = transformers.pipeline("text-generation", CHAT, device="cpu")
    wide = transformers.pipeline("text-generation", CHAT, device="cpu", dtype=torch.float32)
    assert pipe.model.dtype is torch.bfloat16
    texts = ["Bread is made by", "The history of the city began when a", "Once upon a time"]
    options = {"do_sample": False, "max_new_tokens": 16, "return_full_text": False}
    ours = options | {"custom_generate": headlong.custom_generate}
    expected = wide(texts, batch_size=3, **options)
    assert pipe(texts, **ours) == pipe(texts, batch_size=3, **ours) == expected

    whole = expected[0][0]["generated_text"]
    word = whole.split()[3]
    stopped = [{"generated_text": whole[: whole.index(word) + len(word)]}]
    assert pipe(texts[0], stop_sequence=word, **ours) == stopped
    assert pipe(texts[0], stop_strings=[word], tokenizer=pipe.tokenizer, **ours) == stopped


def test_a_multimodal_model_that_is_given_only_text():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=shared_model("gemma3").config.to_dict(),
        vision_config=sizes | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    inputs = inputs_for(model)
    assert torch.equal(sped_up(model, **inputs, backend="torch"), usual(model, **inputs))


def test_a_prompt_for_the_decoder():
    model = shared_model("t5")
    inputs = inputs_for(model) | {"decoder_input_ids": torch.tensor([[0, 5, 6]] * 3)}
    assert torch.equal(sped_up(model, **inputs), usual(model, **inputs))


@pytest.mark.parametrize(
    ("kind", "reason", "change"),
    [
        ("llama", "beam search", lambda m: {"num_beams": 2}),
        ("llama", "assisted generation", lambda m: {"assistant_model": build_model("llama")}),
        ("llama", "hidden states", lambda m: {"output_hidden_states": True}),
        ("llama", "gives the model cache", lambda m: {"cache": transformers.DynamicCache()}),
        ("llama", "position_ids", lambda m: {"position_ids": torch.arange(0, 24, 2)[None]}),
        ("llama", "hides more", lambda m: {"attention_mask": torch.tensor([[1, 0] + [1] * 10])}),
        (
            "llama",
            "inputs_embeds",
            lambda m: {"input_ids": None, "inputs_embeds": torch.ones(1, 12, 54)},
        ),
        ("t5", "encoder_outputs", lambda m: {"encoder_outputs": m.encoder(torch.arange(12)[None])}),
        ("gpt2", "256 positions", lambda m: {"max_new_tokens": 300, "max_time": 1e-9}),
        ("mamba", "cannot be rolled back", lambda m: {}),
        ("bloom", "one sequence at a time", inputs_for),
    ],
)
def test_what_headlong_cannot_do_goes_to_transformers(kind, reason, change):
    model = shared_model(kind)
    inputs = inputs_for(model, PROMPTS[:1]) | {"return_dict_in_generate": True}
    expected = usual(model, **inputs | change(model))
    with pytest.warns(HeadlongWarning, match=f"own loop.*{reason}"):
        found = sped_up(model, **inputs | change(model), backend="torch")
    assert torch.equal(found.sequences, expected.sequences)
    assert found.keys() == expected.keys()


def test_a_model_in_training_keeps_its_dropout_and_its_streamer():
    model, streamers = build_model("gpt2").train(), [Recorder(), Recorder()]
    usual(model, **inputs_for(model), streamer=streamers[0])
    with pytest.warns(HeadlongWarning, match=r"model\.eval"):
        sped_up(model, **inputs_for(model), streamer=streamers[1])
    assert streamers[1].seen == streamers[0].seen


def train(model):
    model(torch.tensor(PROMPTS[:1]), labels=torch.tensor(PROMPTS[:1])).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.filterwarnings("ignore:.*Using the torch back end")
def test_the_engine_is_kept_until_the_model_changes(backend):
    model = build_model("llama")
    inputs, original = inputs_for(model), build_model("llama").state_dict()
    last = sped_up(model, **inputs, backend=backend)
    engine = engines._entries[model]
    sped_up(model, **inputs, backend=backend)
    assert engines._entries[model] is engine
    for change in (
        train,
        lambda model: model.load_state_dict(original),
        lambda model: model.model.layers[1].mlp.down_proj.weight.data.neg_(),
        lambda model: model.model.norm.register_forward_hook(lambda *args: -args[2]),
        lambda model: model.double().lm_head.weight.data.neg_(),
    ):
        change(model)
        expected = usual(model, **inputs)
        assert not torch.equal(expected, last)
        assert torch.equal(last := sped_up(model, **inputs, backend=backend), expected)


def test_the_engine_keeps_no_model_alive():
    models = {backend: build_model("t5") for backend in ("native", "torch")}
    for backend in models:
        sped_up(models[backend], **inputs_for(models[backend]), backend=backend)
    alive = [weakref.ref(m) for m in (*models.values(), *(m.decoder for m in models.values()))]
    models.clear()
    gc.collect()
    assert [reference() for reference in alive] == [None] * 4


def test_logits_are_read_only_by_the_thread_that_runs_the_passes(monkeypatch):
    model, in_pass, reads = shared_model("llama"), [], []
    step, project = Scheduler._step, LMHead.project

    def watched_step(scheduler):
        in_pass.append(True)
        step(scheduler)
        in_pass.pop()

    def watched_project(*given):
        reads.append(bool(in_pass))
        return project(*given)

    call = inputs_for(model, PROMPTS[:1]) | {"output_logits": True, "return_dict_in_generate": True}
    sped_up(model, **call, draft="model")  # Builds the quantized copy.
    monkeypatch.setattr(Scheduler, "_step", watched_step)
    monkeypatch.setattr(LMHead, "project", watched_project)
    estimate = DraftModelProposer.estimate
    monkeypatch.setattr(
        DraftModelProposer, "estimate", lambda *given: estimate(*given) and Estimate(0.0)
    )
    sped_up(model, **call)
    assert set(reads) == {True}


def test_a_limit_beyond_32_bits_is_no_limit():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=99, decoder_start_token_id=0, **sizes)
    model, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.tensor([[5, 6, 7]])
    end = int(usual(model, inputs=ids, max_new_tokens=3)[0, -1])
    options = {"inputs": ids, "max_new_tokens": 2**40, "eos_token_id": end}
    assert sped_up(model, **options).tolist() == usual(model, **options).tolist()


def test_threads_share_an_engine(setting):
    model, ours = setting
    calls = [inputs_for(model, [prompt]) for prompt in PROMPTS]
    calls += [call | {"streamer": Recorder()} for call in calls]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda call: sped_up(model, **call, **ours).tolist(), calls))
    assert found == [usual(model, **call).tolist() for call in calls]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "magic"}, "Unknown drafter"),
        ({"backend": "tpu"}, "Unknown backend"),
        ({"prediction": "the cat"}, "as token ids"),
        ({"prediction": [[5], [6]]}, "3 prompts but 2 predictions"),
        ({"prediction": 1.5}, "prediction must be"),
        ({"input_ids": torch.full((3, 12), 999)}, "holds token 999"),
        ({"penalty_alpha": 0.6, "top_k": 4}, "fetches contrastive search"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*own loop")
def test_mistakes(options, message):
    model = shared_model("llama")
    with pytest.raises(HeadlongError, match=message):
        sped_up(model, **inputs_for(model) | options)
