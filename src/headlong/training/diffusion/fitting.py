"""Trains a diffusion model within a budget of time, and resumes where it was stopped."""

import hashlib
import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict

import torch
from safetensors.torch import load_file, save

from headlong.core.errors import HeadlongError
from headlong.training.budget import Budget
from headlong.training.diffusion.corpus import DiffusionCorpus
from headlong.training.diffusion.kinds import Diffusion
from headlong.training.diffusion.network import DiffusionNetwork, earlier_weights
from headlong.training.folder import RunFolder

_WARM_UP_STEPS = 60
_REPORT_SECONDS = 30
_MAX_HELD_OUT = 256
# Examples of a similar length share a step. They are sorted within runs of so many steps.
_SORTED_STEPS = 8


def fit(
    kind: Diffusion,
    model: str,
    corpus: DiffusionCorpus,
    folder: RunFolder,
    budget: Budget,
    device: torch.device,
    overwrite: bool,
    keep_state: bool,
    report: Callable[[str], None],
) -> float | None:
    """Returns the loss on held-out examples, or None if a signal stopped it."""
    if len(corpus.pairs) < 2:
        raise HeadlongError("Training needs at least two rows.")
    held = min(_MAX_HELD_OUT, -(-len(corpus.pairs) // 20))
    run = {
        "kind": asdict(kind),
        "model": model,
        "input": hashlib.sha256(json.dumps(corpus.pairs).encode()).hexdigest(),
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = DiffusionNetwork(kind, corpus, earlier_weights(model, kind)).to(device)
    optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.98), fused=True)

    def held_out() -> float:
        with torch.no_grad():
            return float(network.loss(corpus.pairs[-held:], torch.Generator().manual_seed(0)))

    def store() -> None:
        folder.save_checkpoint(_state(network, optimizer, step, budget.spent))
        for name, content in corpus.tokenizer_files.items():
            folder.save(name, content)
        folder.save_drafter(*network.files())

    with folder.claimed(run, overwrite), budget.catching_signals():
        step, reported = _resume(network, optimizer, folder, budget), time.monotonic()
        while (progress := _progress(step, budget)) < 1 and not budget.signal:
            # The rate stays high for long, since these tasks are learned in sudden leaps.
            rate = kind.rate * min(1, (step + 1) / _WARM_UP_STEPS, 3 * (1 - progress))
            optimizer.param_groups[0]["lr"] = rate
            rng = torch.Generator().manual_seed(step)
            with torch.autocast(device.type, torch.bfloat16, enabled=_is_quick_in_bfloat16(device)):
                loss = network.loss(_batch(corpus, len(corpus.pairs) - held, kind.rows, step), rng)
            if not math.isfinite(loss.item()):
                raise HeadlongError(
                    "The loss is no longer a number. Lower the rate, with --overwrite."
                )
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            step += 1
            if time.monotonic() - reported > _REPORT_SECONDS:
                store()
                report(f"{budget}: step {step}, held-out loss {held_out():.3f}")
                reported = time.monotonic()
        store()
        if not (budget.signal or keep_state):
            folder.drop_state()
    return None if budget.signal else held_out()


def _progress(step: int, budget: Budget) -> float:
    """A run that has a number of steps follows those, so that it can be repeated exactly."""
    if budget.spent >= budget.seconds:
        return 1.0
    return step / budget.steps if budget.steps else budget.spent / budget.seconds


def _is_quick_in_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())
    return device.type == "cuda" and torch.cuda.is_bf16_supported()


def _batch(
    corpus: DiffusionCorpus, count: int, rows: int, step: int
) -> list[tuple[list[int], list[int]]]:
    rng = torch.Generator().manual_seed(step // _SORTED_STEPS)
    drawn = torch.randint(count, (rows * _SORTED_STEPS,), generator=rng).tolist()
    pairs = sorted((corpus.pairs[at] for at in drawn), key=lambda pair: len(pair[1]))
    first = rows * int(torch.randperm(_SORTED_STEPS, generator=rng)[step % _SORTED_STEPS])
    return pairs[first : first + rows]


def _state(
    network: DiffusionNetwork, optimizer: torch.optim.Optimizer, step: int, seconds: float
) -> bytes:
    tensors = {f"weight/{name}": tensor for name, tensor in network.state_dict().items()}
    for number, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"moment/{number}/{name}": tensor for name, tensor in moments.items()}
    return save(tensors | {"progress": torch.tensor([step, seconds], dtype=torch.float64)})


def _resume(
    network: DiffusionNetwork, optimizer: torch.optim.Optimizer, folder: RunFolder, budget: Budget
) -> int:
    if not folder.checkpoint.exists():
        return 0
    try:
        tensors, stored = load_file(folder.checkpoint), optimizer.state_dict()
        network.load_state_dict({name: tensors[f"weight/{name}"] for name in network.state_dict()})
        for key, tensor in tensors.items():
            if key.startswith("moment/"):
                _, number, name = key.split("/")
                stored["state"].setdefault(int(number), {})[name] = tensor
        optimizer.load_state_dict(stored)
        step, seconds = tensors["progress"].tolist()
    except Exception:  # safetensors and PyTorch raise all kinds.
        raise HeadlongError(f"{folder.checkpoint} is damaged. Delete it to start anew.") from None
    budget.add(seconds)
    return int(step)
