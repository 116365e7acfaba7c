"""Each approximation against its paper's rule, written out on a model of transformers."""

import json
import random
from collections import defaultdict

import numpy as np
import pytest
import tiny
import torch
from support import CHAT, answer_of
from transformers import AttentionInterface

import headlong
from headlong import HeadlongError
from headlong.approximations.leank import mask_config

PROMPT = random.Random(0).choices(range(3, 300), k=150)
OPTIONS = {"max_new_tokens": 40, "eos_token_id": [], "logprobs": 0, "temperature": 1, "seed": 1}


class Reference:
    """Keeps every key. `view` gives what one key head's queries see after the prompt."""

    def __init__(self, kind="llama"):
        self.model, self.keys, self.values = tiny.build_model(kind), {}, {}
        AttentionInterface.register("reference", self.attend)
        self.model.set_attn_implementation("reference")
        self.first = self.answered = 0

    def attend(self, module, queries, keys, values, _, scaling=None, **__):
        layer, rows, mixed = module.layer_idx, queries.shape[2], []
        self.scale = scaling or queries.shape[-1] ** -0.5
        for held, new in (self.keys, keys[0]), (self.values, values[0]):
            held[layer] = torch.cat([held[layer][:, : self.first], new], 1) if self.first else new
        for head, own in enumerate(queries[0].unflatten(0, (keys.shape[1], -1))):
            keys, values = self.keys[layer][head], self.values[layer][head]
            if self.answered:
                keys, values = self.view((layer, head), own, keys.clone(), values.clone())
            seen = torch.ones(rows, len(keys), dtype=torch.bool).tril(len(keys) - rows)
            mixed.append((own @ keys.T * self.scale).where(seen, -torch.inf).softmax(-1) @ values)
        return torch.cat(mixed).transpose(0, 1)[None].contiguous(), None

    def view(self, head, queries, keys, values):
        return keys, values

    def start(self, length):
        """The first position that the pass runs, for a text of this length."""
        return length - 1

    @torch.no_grad()
    def logprobs(self, answer):
        found = []
        for self.answered, token in enumerate(answer):
            text = PROMPT + answer[: self.answered]
            self.first = self.start(len(text)) if self.answered else 0
            positions = torch.arange(self.first, len(text))[None]
            ids = torch.tensor([text[self.first :]])
            logits = self.model(ids, position_ids=positions, use_cache=False).logits[0, -1]
            found.append(logits.log_softmax(-1)[token].item())
        return found


def agrees(folder, spec, make_reference, kind="llama", tolerance=2e-3):
    model = headlong.load(folder)
    result = model.generate(PROMPT, approximation=spec, draft="none", **OPTIONS)
    found = [one.logprob for one in result.logprobs]
    assert found == pytest.approx(make_reference().logprobs(result.token_ids), abs=tolerance)
    assert found != pytest.approx(Reference(kind).logprobs(result.token_ids), abs=10 * tolerance)
    for draft in ("model:width=2", "copy", "del"):
        again = model.generate(
            PROMPT, approximation=spec, draft=draft, prediction=result.text, **OPTIONS
        )
        assert answer_of(again) == answer_of(result)
    # What it left in the prefix cache is exact.
    longer, fresh = PROMPT + result.token_ids, headlong.load(folder)
    assert answer_of(model.generate(longer, **OPTIONS)) == answer_of(
        fresh.generate(longer, **OPTIONS)
    )


def quantized(rows, bits):
    low = rows.amin(1, keepdim=True)
    step = ((rows.amax(1, keepdim=True) - low) / (2**bits - 1)).bfloat16().float()
    low = low.bfloat16().float()
    return ((rows - low) / step).round().clamp(0, 2**bits - 1) * step + low


@pytest.mark.parametrize(("key_bits", "value_bits"), [(4, 2), (2, 8), (8, 4)])
def test_kv_adaquant(checkpoint, key_bits, value_bits):
    class Quantizing(Reference):
        def view(self, head, queries, keys, values):
            old = len(PROMPT) + (self.answered - 1) // 7 * 7
            keys[:old], values[:old] = (
                quantized(keys[:old], key_bits),
                quantized(values[:old], value_bits),
            )
            return keys, values

    spec = f"kv-adaquant:keys={key_bits},values={value_bits},buffer=7"
    # A number on the edge may round the other way.
    agrees(checkpoint(), spec, Quantizing, tolerance=0.01)


@pytest.mark.parametrize("policy", ["slide", "adaptive", "discontinuous"])
def test_scope(checkpoint, policy):
    budget, recent, delta = 10, 4, 3

    class Evicting(Reference):
        evicted = defaultdict(set)  # noqa: RUF012

        def view(self, head, queries, keys, values):
            kept = [at for at in range(len(keys)) if at not in self.evicted[head]]
            weights = (queries[:, -1] @ keys[kept].T * self.scale).softmax(-1).sum(0)
            older = sorted(zip(weights.tolist(), kept, strict=True), reverse=True)
            older = [at for _, at in older if len(PROMPT) <= at < len(keys) - recent]
            steps = self.answered - recent
            share = budget if policy == "slide" else min(budget, recent + steps // delta)
            if steps > 0 and (policy != "discontinuous" or steps % delta == 0):
                self.evicted[head].update(older[share - recent :])
            return keys[kept], values[kept]

    agrees(
        checkpoint(),
        f"scope:policy={policy},budget={budget},recent={recent},delta={delta}",
        Evicting,
    )


CHANNELS = [[[0, 3, 4, 11, 19], []], [list(range(20)), [7, 2]]]


@pytest.fixture
def mask(tmp_path):
    (tmp_path / "config.json").write_text(mask_config(CHANNELS, "tiny"))
    return tmp_path


def test_leank(checkpoint, mask):
    class Pruning(Reference):
        def view(self, head, queries, keys, values):
            end, channels = 5 + (len(keys) - 1 - 5 - 9) // 8 * 8, CHANNELS[head[0]][head[1]]
            keys[5:end, [at for at in range(20) if at not in channels]] = 0
            kept = [at for at in range(len(keys)) if channels or not 5 <= at < end]
            return keys[kept], values[kept]

    agrees(checkpoint(), f"leank:mask={mask},sink=5,recent=9,step=8", Pruning)


def test_specpv(checkpoint):
    refresh = 6

    class Partial(Reference):
        dropped = {}  # noqa: RUF012

        def start(self, length):
            self.full = (self.answered - 1) % refresh == 0
            return length - (refresh if self.full and self.answered > 1 else 1)

        def view(self, head, queries, keys, values):
            if self.full:
                count = min(self.first, len(keys) - 1 - 16) // 16
                blocks = keys[: 16 * count].unflatten(0, (count, 16))
                # Of the last layer, only the row that gives a token is computed.
                queries = queries[:, -1:] if head[0] == 1 else queries
                low, high = (queries @ one.bfloat16().float().T for one in blocks.aminmax(dim=1))
                scores = torch.maximum(low, high).mean((0, 1))
                self.dropped[head] = set((1 + scores[1:].argsort(descending=True)[2:]).tolist())
                return keys, values
            kept = [at for at in range(len(keys)) if at // 16 not in self.dropped[head]]
            return keys[kept], values[kept]

    agrees(checkpoint(), f"specpv:blocks=2,sink=1,recent=1,refresh={refresh}", Partial)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_scap(checkpoint, kind):
    class Pruned(Reference):
        def __init__(self):
            super().__init__(kind)
            self.settled, self.calibrating = {}, True
            for name, module in self.model.named_modules():
                if name.endswith(".mlp"):
                    module.register_forward_pre_hook(self.pruning(0.3, False))
                elif name.endswith(("mlp.down_proj", "mlp.c_proj")):
                    module.register_forward_pre_hook(self.pruning(0.6, kind == "gpt2"))
            with torch.no_grad():
                self.model(torch.tensor([PROMPT]), use_cache=False)
            self.calibrating = False

        def pruning(self, share, centred):
            def hook(module, given):
                if self.calibrating:
                    centre = given[0].quantile(0.5) * centred
                    self.settled[module] = centre, (given[0] - centre).abs().quantile(share)
                centre, threshold = self.settled[module]
                small = (given[0] - centre).abs() <= threshold
                return given[0].where(~small, centre) if self.calibrating or self.answered else None

            return hook

    agrees(checkpoint(kind), "scap", Pruned, kind)


@pytest.mark.parametrize("saved", ["utf-8", "utf-8-sig", "utf-16"])
def test_scap_calibrates_once_on_a_file(llama, tmp_path, saved):
    (path := tmp_path / "text.txt").write_text("the cat sat on the mat\n" * 99, saved)
    (clean := tmp_path / "clean.txt").write_text("the cat sat on the mat\n" * 99)
    scheduler, passes = llama._runner.scheduler, []
    forward, scheduler._forward = (
        scheduler._forward,
        lambda batch: passes.append(1) or forward(batch),
    )
    answers, counts = [], []
    for spec in (f"scap:calibration={path}", f"scap:calibration={clean}", "scap"):
        passes.clear()
        answers.append(
            answer_of(llama.generate(PROMPT, approximation=spec, draft="none", **OPTIONS))
        )
        counts.append(len(passes))
    assert answers[0] == answers[1] != answers[2]
    assert counts[0] > counts[1] == OPTIONS["max_new_tokens"]


def test_a_pruned_request_streams_and_lets_others_go_on(llama):
    runner = llama._runner
    tasks = [
        runner.prepare(PROMPT, OPTIONS | {"draft": "none"} | more)
        for more in ({"approximation": "scap"}, {})
    ]
    for task in tasks:
        runner.scheduler.submit(task.job)
    for _ in range(40):
        runner.scheduler.step()
    assert all(10 < len(task.answer.tokens) < 30 for task in tasks)


@pytest.mark.parametrize("spec", ["kv-adaquant", "leank:mask={},sink=4,recent=4"])
def test_compressed_tokens_give_their_slots_back(llama, mask, spec):
    stream = llama.stream(PROMPT, approximation=spec.format(mask), draft="none", **OPTIONS)
    for _ in range(3):
        next(stream)
    assert llama._runner.scheduler.slots.in_use < len(PROMPT) / 3


@pytest.mark.parametrize(
    "spec",
    [
        "kv-adaquant:keys=8,values=4",
        "scope:budget=8,recent=4",
        "specpv:blocks=2,recent=1",
        "scap:up=0.1,down=0.3",
    ],
)
def test_a_real_model_still_answers(real, spec):
    prompt = "Some notes on boats and the weather. " * 12 + "What is the capital of France?"
    assert "Paris" in real(CHAT).generate(prompt, approximation=spec, max_new_tokens=12).text


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("t5", {"approximation": "specpv"}, "decoder-only"),
        ("t5", {"approximation": "scap"}, "decoder-only"),
        ("lfm2", {"approximation": "scope"}, "recurrent"),
        ("granitemoe", {"approximation": "scap"}, "dense"),
        ("mistral", {"approximation": "kv-adaquant"}, "sliding windows"),
        ("llama", {"approximation": "scope", "num_beams": 2}, "Leave out approximation"),
        ("llama", {"approximation": "scope:budget=3,recent=4"}, "more than its budget"),
        ("llama", {"approximation": "leank"}, "needs the folder"),
        ("llama", {"approximation": "scap:calibration=-"}, "path of a file"),
        ("llama", {"approximation": "scap:calibration=missing.txt"}, "missing.txt"),
    ],
)
def test_what_cannot_work_is_refused(checkpoint, kind, options, message):
    with pytest.raises(HeadlongError, match=message):
        headlong.load(checkpoint(kind)).generate([5, 6], **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "is no mask"),
        ({"format_version": 2}, "later release"),
        ({"channels": CHANNELS[:1]}, "another shape"),
        ({"channels": [[[0], [20]]] * 2}, "another shape"),
        ({"channels": [[[0], [1, 1]]] * 2}, "damaged"),
        ({"channels": [[[0], [[1]]]] * 2}, "damaged"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(llama, mask, change, message):
    path = mask / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(HeadlongError, match=message):
        llama.generate([5, 6], approximation={"name": "leank", "mask": mask})


def test_a_mask_of_version_1_opens(llama, tmp_path):
    stored = (
        '{"format": "headlong-channel-mask", "format_version": 1, "model": "tiny", "channels": '
    )
    (tmp_path / "config.json").write_text(stored + json.dumps([[[*range(20)]] * 2] * 2) + "}")
    found, exact = (
        llama.generate(PROMPT, approximation=one, **OPTIONS)
        for one in (f"leank:mask={tmp_path},recent=9", None)
    )
    np.testing.assert_allclose(
        *([one.logprob for one in r.logprobs] for r in (found, exact)), atol=1e-4
    )


def test_no_owner_starves_when_both_kinds_of_pass_take_turns(llama):
    runner, scheduler = llama._runner, llama._runner.scheduler
    scheduler.max_requests, scheduler.takes_turns = 2, True
    options = OPTIONS | {"draft": "none", "max_new_tokens": 400}
    tasks = [runner.prepare([5, 6], options | {"approximation": one}) for one in ("scap", None) * 2]
    for owner, task in enumerate(tasks):
        task.job.owner = owner
        scheduler.submit(task.job)
    for _ in range(200):
        scheduler.step()
    assert min(len(task.answer.tokens) for task in tasks) > 30


@pytest.mark.parametrize("spec", ["kv-adaquant", "scap"])
def test_a_drafter_that_would_lose_its_hidden_states_is_refused(
    checkpoint, drafter_for, llama, spec
):
    with pytest.raises(HeadlongError, match="reads hidden states"):
        llama.generate(PROMPT, approximation=spec, draft=drafter_for(checkpoint(), "eagle3"))
