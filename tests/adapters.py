"""LoRA adapters that peft itself has saved, and what peft computes with them."""

import warnings

import peft
import tiny
import torch
import transformers

PROMPT = [5, 17, 30, 8, 250, 9]


def save_adapter(base, folder, vocabulary=None, seed=1, model_class=None, **settings):
    """Returns the model in float32, as if training had just ended."""
    kind = model_class or tiny.model_class(transformers.AutoConfig.from_pretrained(base))
    model = kind.from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(seed)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(model, config).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
        model.save_pretrained(folder)
    return model


def assert_as_peft(model, reference, prompt=PROMPT, count=5, tolerance=2e-4):
    """The best tokens' log-probabilities, along our own answer."""
    result = model.generate(prompt, max_new_tokens=count, min_new_tokens=count, logprobs=20)
    answer, config = result.token_ids[:-1], reference.config
    with torch.no_grad():
        if config.is_encoder_decoder:
            start = reference.generation_config.decoder_start_token_id
            start = reference.generation_config.bos_token_id if start is None else start
            written = torch.tensor([[start, *answer]])
            logits = reference(input_ids=torch.tensor([prompt]), decoder_input_ids=written).logits
        else:
            logits = reference(input_ids=torch.tensor([prompt + answer])).logits
    for ours, theirs in zip(result.logprobs, logits[0, -count:].log_softmax(-1), strict=True):
        tokens, values = zip(*((one.token_id, one.logprob) for one in ours.top), strict=True)
        torch.testing.assert_close(
            torch.tensor(values), theirs[list(tokens)], atol=tolerance, rtol=0
        )
        assert values[0] >= theirs.max() - tolerance
