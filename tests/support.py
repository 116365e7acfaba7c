"""Names and small helpers that several test files share."""

import numpy as np
import torch

from headlong.backends.base import Backend
from headlong.backends.torch import limits
from headlong.core.batch import Scores
from headlong.core.costs import CostCurve
from headlong.core.draft import NO_DRAFT, ROOT, Draft, Origin
from headlong.engine.registry import parse_drafter
from headlong.speculative.drafter import DraftContext
from headlong.speculative.target import Target, TenantState

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
GPT2 = "openai-community/gpt2"
BART = "facebook/bart-large-cnn"
T5 = "google-t5/t5-small"
FLAN = "google/flan-t5-small"


def scheduler_of(model):
    return model._runner.scheduler


def request_for(model, prompt, **options):
    builder = model._runner.builder
    return builder.build(prompt, builder.options(options))


def run_rows(*batch):
    """The logits of each sequence's output rows."""
    scores = batch[0].runner.run(batch)
    return [
        np.array([one.logits(row) for row in range(rows.outputs)])
        for rows, one in zip(batch, scores, strict=True)
    ]


def open_sequence(model, source):
    scheduler = scheduler_of(model)
    sequence = scheduler.new_sequence()
    if encoder := scheduler.backend.encoder:
        run_rows(sequence.encoder_rows(encoder, source))
    return sequence


def stepwise_logits(model, source, tokens):
    """The logits after each token, from passes of one row."""
    sequence = open_sequence(model, source)
    logits = []
    for token in tokens:
        logits.append(run_rows(sequence.rows([token], NO_DRAFT))[0][0])
        sequence.accept()
    sequence.close()
    return np.array(logits)


def chain_logits(model, source, tokens):
    sequence = open_sequence(model, source)
    (logits,) = run_rows(sequence.rows(tokens[:1], Draft.chain(tokens[1:], Origin.INPUT)))
    sequence.close()
    return logits


def random_tree(rng, size, vocabulary):
    parents = [rng.choice([node - 1, rng.randint(ROOT, node - 1)]) for node in range(size)]
    return Draft([rng.randrange(vocabulary) for _ in range(size)], parents, [Origin.INPUT] * size)


def path_to(draft, node):
    return [] if node == ROOT else [*path_to(draft, draft.parents[node]), node]


def answer_of(result):
    """All of a result that drafting must not change."""
    return result.text, result.token_ids, result.finish_reason, result.logprobs


def greedy_ids(model, prompt, count):
    """What a model of transformers generates by itself."""
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return ids[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def reference_logits(model, source, text):
    """Those of a model of transformers after each token."""
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": torch.tensor([source]), "decoder_input_ids": torch.tensor([text])}
    else:
        inputs = {"input_ids": torch.tensor([text])}
    with torch.no_grad():
        logits = model(**inputs).logits[0].numpy()
    # With LongRoPE, a longer text changes the logits of its start, which are never used.
    if len(text) > (steady := limits.steady_length(model.config) or len(text)):
        logits[:steady] = reference_logits(model, source, text[:steady])
    return logits


def target_of(tenant_state=None):
    """A target that cannot be run, for drafters that need no model."""
    backend = Backend(None, None, 2**16, 1, 1, 2, 1, 0.1)
    return Target(backend, tenant_state=tenant_state or TenantState())


def draft_context(depth, costs=None, prefill_rows=0, requests=1):
    return DraftContext(depth, costs or CostCurve(2, 0.1), None, [0] * (prefill_rows + 1), requests)


def finished(proposal):
    """A drafter's draft, after any passes that it asks for."""
    if isinstance(proposal, Draft):
        return proposal
    scores = None
    try:
        while True:
            rows = proposal.send(scores)
            (scores,) = rows.runner.run([rows])
    except StopIteration as stop:
        return stop.value


def replay(draft, request, answer, costs=None, tenant_state=None, **context):
    """The size of each draft for a known answer, and how much of it was right."""
    drafting = parse_drafter(draft).start(request, target_of(tenant_state))
    passes, done = [], 0
    while done < len(answer):
        tree = finished(drafting.propose(draft_context(999, costs, **context)))
        node, right = ROOT, 0
        while (
            done + right < len(answer)
            and (node := tree.child(node, answer[done + right])) is not None
        ):
            right += 1
        drafting.advance(answer[done : done + right + 1])
        passes.append((len(tree), right))
        done += right + 1
    drafting.close()
    return passes


class ListScores(list, Scores):
    """Scores from a list of rows of logits."""

    def best(self, row):
        return int(self[row].argmax())

    def top(self, row, count):
        return sorted(enumerate(self[row].tolist()), key=lambda pair: -pair[1])[:count]

    def logits(self, row):
        return self[row].copy()

    def log_sum_exp(self, row):
        return float(np.logaddexp.reduce(self[row]))
