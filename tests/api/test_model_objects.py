"""`load` with a model object: which back end it gets, and that it stays as it was."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from support import greedy_ids, scheduler_of
from tiny import KINDS, RELATIVES, build_model

import headlong
from headlong import HeadlongError, HeadlongWarning

PROMPT = list(range(40, 52))


class Adapted(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, copy.deepcopy(base)

    def forward(self, x):
        return self.base(x) + self.extra(x).flip(-1)


class Doubting(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, **inputs):
        output = super().forward(input_ids, **inputs)
        output.logits = -output.logits
        return output


def adapt(model):
    attention = model.model.layers[0].self_attn
    attention.v_proj = Adapted(attention.v_proj).eval()


CHANGES = {
    "Adapted in model.layers.0": adapt,
    "Doubting at its top": lambda model: setattr(model, "__class__", Doubting),
    "hook in model.norm": lambda m: m.model.norm.register_forward_hook(lambda *args: -args[2]),
    "forward method of its own": lambda m: setattr(m.model.norm, "forward", torch.tanh),
    "logits are not those": lambda model: model.model.rotary_emb.inv_freq.mul_(3),
    "weights of another type": lambda model: model.double(),
}


@pytest.mark.parametrize("kind", KINDS | RELATIVES)
def test_a_plain_object_runs_on_the_native_engine(kind, tokenizer):
    reference = build_model(kind)
    model = headlong.load(reference, tokenizer=tokenizer)
    assert (model.backend, model.device) == ("native", "cpu")
    assert model.generate(PROMPT, max_new_tokens=6).token_ids == greedy_ids(reference, PROMPT, 6)


def test_an_object_in_bfloat16_is_its_checkpoint(checkpoint, tokenizer):
    folder = checkpoint("llama-biased", "bfloat16")
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    reference(torch.tensor([PROMPT]), output_hidden_states=True)  # This leaves hooks behind.
    from_object, from_files = headlong.load(reference, tokenizer), headlong.load(folder)
    options = {"max_new_tokens": 6, "logprobs": 1}
    assert (
        from_object.generate("the", **options).logprobs
        == from_files.generate("the", **options).logprobs
    )
    assert (
        scheduler_of(from_object).backend.pass_bytes == scheduler_of(from_files).backend.pass_bytes
    )


@pytest.mark.parametrize("reason", CHANGES)
def test_a_changed_object_is_not_taken_for_its_architecture(reason, tokenizer):
    reference = build_model("llama")
    CHANGES[reason](reference)
    with pytest.warns(HeadlongWarning, match=reason):
        model = headlong.load(reference, tokenizer)
    assert model.generate(PROMPT, max_new_tokens=8).token_ids == greedy_ids(reference, PROMPT, 8)
    with pytest.raises(HeadlongError, match=reason):
        headlong.load(reference, tokenizer, backend="native")


def test_wrappers_of_adapters(tokenizer):
    reference, wrapper = build_model("llama"), torch.nn.Module()
    adapt(reference)
    wrapper.get_base_model = lambda: reference
    wrapper.active_peft_config = SimpleNamespace(is_prompt_learning=False)
    model = headlong.load(wrapper, tokenizer, backend="torch")
    assert model.generate(PROMPT, max_new_tokens=4).token_ids == greedy_ids(reference, PROMPT, 4)
    wrapper.active_peft_config.is_prompt_learning = True
    with pytest.raises(HeadlongError, match="learn a prompt"):
        headlong.load(wrapper, tokenizer)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_object_stays_as_it_was(backend, tokenizer):
    reference = build_model("t5")
    expected = greedy_ids(reference, PROMPT, 8)
    reference.train()
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer("the cat sat", truncation=True, max_length=2)

    def state():
        modules = [
            (m.training, sorted(vars(m)), len(m._forward_hooks)) for m in reference.modules()
        ]
        weights = [(w._version, w.requires_grad, w.sum().item()) for w in reference.parameters()]
        settings = reference.config.to_dict(), tokenizer.backend_tokenizer.truncation
        return modules, weights, settings, torch.get_rng_state().tolist()

    before = state()
    model = headlong.load(reference, tokenizer, backend=backend)
    assert model.generate(PROMPT, max_new_tokens=8).token_ids == expected
    assert model.generate("the cat sat on the mat", max_new_tokens=1).stats.prompt_tokens > 2
    assert state() == before


def test_the_torch_back_end_follows_the_objects_weights(tokenizer):
    reference = build_model("llama")
    with torch.inference_mode():
        model = headlong.load(reference, tokenizer, backend="torch")
    model.generate(PROMPT, max_new_tokens=8)
    reference.model.layers[0].self_attn.k_proj.weight.data.neg_()
    assert model.generate(PROMPT, max_new_tokens=8).token_ids == greedy_ids(reference, PROMPT, 8)
    reference.bfloat16()
    with pytest.raises(HeadlongError, match="Load it again"):
        model.generate(PROMPT)


def test_a_decoder_without_a_start_token_begins_with_the_usual_first_one(tokenizer):
    reference = build_model("bart", {"decoder_start_token_id": None, "bos_token_id": 9})
    result = headlong.load(reference, tokenizer).generate(PROMPT, max_new_tokens=1, logprobs=0)
    logits = reference(torch.tensor([PROMPT]), decoder_input_ids=torch.tensor([[9]])).logits
    assert result.logprobs[0].logprob == pytest.approx(
        logits.log_softmax(-1).max().item(), abs=1e-4
    )


def test_objects_that_will_not_do(tokenizer):
    reference = build_model("llama")
    for model, options, message in [
        (reference, {"tokenizer": None}, "needs its tokenizer"),
        (reference, {"revision": "main"}, "no revisions"),
        (reference, {"device": "cuda"}, "is on cpu, not cuda"),
        (reference, {"precision": "bfloat16", "backend": "torch"}, "is in torch.float32"),
        (reference.model, {}, "LlamaModel is not a model .* that generates"),
        (torch.nn.Linear(2, 2), {}, "Linear is not a model"),
        (build_model("llama").to("meta"), {}, "meta device"),
    ]:
        with pytest.raises(HeadlongError, match=message):
            headlong.load(model, **{"tokenizer": tokenizer} | options)
