"""Trains LeanK's mask of key channels, on made-up tasks of retrieval.

Only the answer's queries see the scaled keys. So each context is run once, and a step is short.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface

from headlong.approximations.leank import RECENT, SINK, Channels
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option, number_option
from headlong.models.operations import KVShape
from headlong.training.budget import Budget

_ATTENTION = "headlong-leank"
_USUAL_STEPS, _RATE, _PENALTY = 2000, 0.02, 0.06
# The share of the steps, and of the time, that go through the hard mask.
_SECOND_STAGE = 1 / 11
_ASKED = 3
_SYLLABLES = [first + second for first in "bdfgklmnprstvz" for second in "aeiou"]


@dataclass(frozen=True)
class LeanKMask:
    prune: float = number_option(0.7, 0.0, 1.0, "The share of the key channels to leave out.")
    multiple: int = count_option(8, 1, 4096, "Each head keeps a multiple of so many channels.")
    tokens: int = count_option(1024, 32, 2**17, "The length of a context.")
    contexts: int = count_option(8, 1, 1024, "How many contexts it learns from.")
    sink: int = count_option(SINK, 1, 2**16, "As in leank.")
    recent: int = count_option(RECENT, 0, 2**16, "As in leank.")


@dataclass
class _Context:
    length: int
    # The lines that lie between the sink and the recent tokens.
    facts: list[list[int]]
    # By layer, once it has been run.
    keys_values: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)


class _Trainer:
    def __init__(self, model: Any, kind: LeanKMask) -> None:
        self._model, self._kind = model.requires_grad_(False), kind
        self._context, self._factors = _Context(0, []), list[torch.Tensor]()
        AttentionInterface.register(_ATTENTION, self._attend)
        model.set_attn_implementation(_ATTENTION)

    def states(
        self, context: _Context, tokens: Sequence[int], factors: Sequence[torch.Tensor] = ()
    ) -> torch.Tensor:
        """The last hidden states of the context's own tokens, and after that of an answer's."""
        self._context, self._factors, device = context, list(factors), self._model.device
        first = context.length if context.keys_values else 0
        positions = torch.arange(first, first + len(tokens), device=device)[None]
        ids = torch.tensor([tokens], device=device)
        found = self._model.base_model(input_ids=ids, position_ids=positions, use_cache=False)
        return torch.as_tensor(found.last_hidden_state).float()

    def _attend(
        self,
        module: Any,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        _mask: object,
        scaling: float | None = None,
        **_: object,
    ) -> tuple[torch.Tensor, None]:
        """All are [1, heads, tokens, channels]."""
        layer, kind, context = module.layer_idx, self._kind, self._context
        if layer in context.keys_values:
            old_keys, old_values = context.keys_values[layer]
            if self._factors:
                ends = [kind.sink, context.length - kind.recent]
                first, middle, last = old_keys.tensor_split(ends, 2)
                scaled = middle * self._factors[layer][:, None].to(middle.dtype)
                old_keys = torch.cat([first, scaled, last], 2)
            keys, values = torch.cat([old_keys, keys], 2), torch.cat([old_values, values], 2)
        else:
            context.keys_values[layer] = keys, values
        rows, length = queries.shape[2], keys.shape[2]
        seen = torch.ones(rows, length, dtype=torch.bool, device=keys.device).tril(length - rows)
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, seen, scale=scaling, enable_gqa=True
        )
        return mixed.transpose(1, 2).contiguous(), None


def fit_mask(
    kind: LeanKMask,
    model: Any,
    encode: Callable[[str], list[int]],
    shapes: Sequence[KVShape],
    budget: Budget,
    report: Callable[[str], None],
) -> Channels:
    rng, trainer = random.Random(0), _Trainer(model, kind)
    contexts: list[_Context] = []
    with torch.no_grad():
        while len(contexts) < kind.contexts and not (
            contexts and budget.spent > budget.seconds / 3
        ):
            context, tokens = _make_context(kind, encode, rng)
            trainer.states(context, tokens)
            contexts.append(context)
    factors = [torch.ones(shape, device=model.device, requires_grad=True) for shape in shapes]
    optimizer, steps = torch.optim.Adam(factors, _RATE), budget.steps or _USUAL_STEPS
    started = budget.spent
    for step in count():
        timed = (budget.spent - started) / max(budget.seconds - started, 1e-9)
        if (done := max(step / steps, timed if step else 0)) >= 1:
            break
        context, is_hard = rng.choice(contexts), done >= 1 - _SECOND_STAGE
        answer = [token for fact in rng.choices(context.facts, k=_ASKED) for token in fact]
        with torch.no_grad():
            wanted = trainer.states(context, answer)
        used: Sequence[torch.Tensor] = factors
        if is_hard:
            masks = zip(hard_masks(factors, kind.prune, kind.multiple), factors, strict=True)
            used = [mask + one - one.detach() for mask, one in masks]
        error = functional.mse_loss(trainer.states(context, answer, used), wanted)
        mean = torch.cat([one.flatten() for one in factors]).mean()
        optimizer.param_groups[0]["lr"] = _RATE / 2 if is_hard else _RATE
        optimizer.zero_grad()
        (error if is_hard else error + _PENALTY * mean).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        for one in factors:
            one.detach().clamp_(0, 1)
        if step % 100 == 0:
            report(
                f"{budget}: step {step}, error {error.item():.4f}, mean factor {mean.item():.2f}"
            )
    masks_now = hard_masks(factors, kind.prune, kind.multiple)
    return [[head.nonzero()[:, 0].tolist() for head in layer] for layer in masks_now]


def hard_masks(factors: Sequence[torch.Tensor], prune: float, multiple: int) -> list[torch.Tensor]:
    """Cuts the lowest of all factors, and then rounds each head's count of the others."""
    flat = torch.cat([one.detach().flatten() for one in factors])
    kept = flat.argsort(descending=True, stable=True).argsort() < round(len(flat) * (1 - prune))
    masks = []
    for one, own in zip(factors, kept.split_with_sizes([f.numel() for f in factors]), strict=True):
        counts = (own.view_as(one).sum(1, keepdim=True) / multiple + 0.5).floor() * multiple
        ranks = one.detach().argsort(dim=1, descending=True, stable=True).argsort(1)
        masks.append((ranks < counts).float())
    return masks


def _make_context(
    kind: LeanKMask, encode: Callable[[str], list[int]], rng: random.Random
) -> tuple[_Context, list[int]]:
    """A list of passkeys. Its answers repeat some of them."""
    tokens, facts = encode("These are the passkeys.\n"), []
    ending = encode("\nHere are some of them again.\n")
    while True:
        name = "".join(rng.choices(_SYLLABLES, k=3)).title()
        fact = encode(f"The passkey of {name} is {rng.randrange(10**4, 10**5)}.\n")
        if len(tokens) + len(fact) + len(ending) > kind.tokens:
            break
        facts.append((len(tokens), fact))
        tokens += fact
    tokens += ending
    end = len(tokens) - kind.recent
    if not (middle := [fact for at, fact in facts if kind.sink <= at <= end - len(fact)]):
        raise HeadlongError("leank's tokens leave no passkey between its sink and its recent ones.")
    return _Context(len(tokens), middle), tokens
