"""Prints the logits that `speculators` gives for some drafts. It patches transformers, so it runs
in a process of its own.

The input lists drafters, each with its target and cases. A case is a text that ends with the
anchor, and a path of draft tokens.
"""

import json
import sys

import torch
import transformers
from speculators import SpeculatorModel, SpeculatorModelConfig


def outputs_of(module):
    found = []
    module.register_forward_hook(lambda _, inputs, output: found.append(output))
    return found


def states_of(target, tokens):
    """The input of each layer, the last one's output, and that output after the norm."""
    last = outputs_of(target.model.layers[-1])
    *inputs, normalised = target(tokens, output_hidden_states=True).hidden_states
    return [*inputs, last[0]], normalised


def eagle3(drafter, target, text, path):
    tokens, logits = torch.tensor([text + path]), outputs_of(drafter.lm_head)
    depth = target.config.num_hidden_layers
    layers = drafter.config.eagle_aux_hidden_state_layer_ids or [2, depth // 2, depth - 3]
    states = torch.cat([states_of(target, tokens)[0][layer] for layer in layers], -1)
    documents = torch.zeros_like(tokens[:, 1:])
    drafter(states[:, :-1], tokens[:, 1:], documents, ttt_steps=len(path) + 1)
    return logits[-1][0, len(text) - 2], None


def block(drafter, target, text, path):
    size, anchor = drafter.block_size, len(text) - 1
    tokens = torch.tensor([text + path + [0] * size])
    inputs = states_of(target, tokens)[0]
    states = torch.cat([inputs[layer] for layer in drafter.target_layer_ids], -1)
    anchors = (torch.arange(tokens.shape[1]) == anchor)[None]
    hidden, logits, *_ = drafter._backbone_forward(
        states, tokens, anchors, inputs[-1], torch.zeros_like(tokens), max_anchors=1
    )
    first = int(not drafter.config.sample_from_anchor)
    rows, previous = slice(first, first + len(path) + 1), tokens[:, anchor : len(text + path)]
    hidden, logits, confidence = hidden[:, rows], logits[0, rows][-1], None
    if markov := getattr(drafter, "markov_head", None):
        logits = logits + markov.block_bias(prev_token_ids=previous, hidden_states=hidden)[0, -1]
        features = [hidden[0, -1], markov.prev_embeddings(previous[0, -1])]
        features = features[: 1 + drafter.config.confidence_head_with_markov]
        confidence = drafter.confidence_head(torch.cat(features)).sigmoid().item()
    if selector := getattr(drafter, "candidate_selector", None):
        listed, scores = selector.select(logits, hidden[0, -1], previous[0, -1])
        logits = torch.full_like(logits, -torch.inf).scatter(0, listed, scores)
    return logits, confidence


def mtp(drafter, target, text, path):
    """Its own forward pass is for training, and runs each step on all positions."""
    states = states_of(target, torch.tensor([text]))[1][:, :-1]
    for step in range(len(path) + 1):
        tokens = torch.tensor([text[1:] + path[:step]])
        positions = torch.arange(count := tokens.shape[1])[None]
        is_multimodal = "3_5" in drafter.config.transformer_layer_config.model_type
        output = drafter.mtp_layers[0](
            hidden_states=states,
            token_embeddings=drafter.embed_tokens(tokens),
            attention_mask=torch.full((1, 1, count, count), -torch.inf).triu(1),
            position_embeddings=drafter.rotary_emb(
                states, positions.expand(3, 1, -1) if is_multimodal else positions
            ),
        )
        states = torch.cat([states, output[:, -1:]], 1)
    return drafter.lm_head(states[0, -1]), None


@torch.no_grad()
def answers(folder, target, cases):
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    drafter = SpeculatorModel.from_pretrained(folder, config=config).float().eval()
    target = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    run = {"eagle3": eagle3, "mtp": mtp}.get(config.speculators_model_type, block)
    for text, path in cases:
        logits, confidence = run(drafter, target, text, path)
        if drafter.use_draft_vocab:
            tokens = torch.arange(len(logits)) + drafter.d2t
            logits = torch.full(drafter.t2d.shape, -torch.inf).scatter(0, tokens, logits)
        yield logits.tolist(), confidence


if __name__ == "__main__":
    torch.set_num_threads(1)
    asked = json.load(sys.stdin)
    print(json.dumps({name: list(answers(*one)) for name, one in asked.items()}))
