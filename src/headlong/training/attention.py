"""Attention in training: each anchor's rows see the context up to the anchor, and each other."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch.nn import functional

from headlong.models import operations as op
from headlong.training.batches import Batch


@dataclass
class AttentionMask:
    batch: Batch
    bidirectional: bool = False
    # Whether they see only each other, from position 0.
    apart: bool = False
    # By KV layer, the drafter's own keys and values for the context, in place of the target's.
    own: dict[int, torch.Tensor] | None = None
    # The first row stands so far before the anchor.
    lag: int = 0
    # How many rows of each anchor have been run, and their keys and values by KV layer.
    done: int = 0
    written: dict[int, torch.Tensor] = field(default_factory=dict)
    # What the last of them gave the next.
    feedback: torch.Tensor | None = None

    @property
    def cached(self) -> torch.Tensor:
        return torch.zeros_like(self.batch.cached) if self.apart else self.batch.cached - self.lag

    def positions(self, count: int) -> torch.Tensor:
        """[B, N, count]: those of the next rows."""
        cached = self.cached
        return cached[..., None] + torch.arange(self.done, self.done + count, device=cached.device)

    def attend(
        self, attend: op.Attend, queries: torch.Tensor, distance_bias: torch.Tensor | None
    ) -> torch.Tensor:
        """From [B, N, K, heads, size] to [B, N, K, heads * size].

        It is in float32: on a CPU, the gradients of such small products are slower in bfloat16.
        """
        if attend.cross:
            keys, mask = self._source(attend.kv_layer, queries.shape[2])
        else:
            keys = self.written[attend.kv_layer].flatten(1, 2).float()
            context = None if self.apart else (self.own or self.batch.kv)[attend.kv_layer]
            if context is not None:
                keys = torch.cat([context.float(), keys], 1)
            length = 0 if context is None else context.shape[1]
            distances, mask = self._view(queries.shape[2], length, attend.window)
            if distance_bias is not None:
                reach = distance_bias.shape[1] // 2
                entries = distances[:, 0].clamp(-reach, reach) + reach
                bias = functional.embedding(entries, distance_bias.T).permute(0, 3, 1, 2)
                mask = bias.masked_fill(~mask, -torch.inf)
        keys, values = keys.float().permute(2, 0, 3, 1, 4).unbind()
        mixed = functional.scaled_dot_product_attention(
            queries.float().flatten(1, 2).transpose(1, 2),
            keys,
            values,
            attn_mask=mask,
            scale=attend.scale,
            enable_gqa=attend.heads > keys.shape[1],
        )
        return mixed.transpose(1, 2).reshape(*queries.shape[:3], -1)

    def _source(self, kv_layer: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The encoder's keys and values. Without one, the target's up to each anchor."""
        batch = self.batch
        keys = (batch.source or batch.kv)[kv_layer]
        lengths = batch.cached.repeat_interleave(count, 1)
        lengths = batch.source_lengths[:, None] if batch.source else lengths
        return keys, (torch.arange(keys.shape[1], device=keys.device) < lengths[..., None])[:, None]

    def _view(
        self, count: int, context: int, window: int | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """[B, 1, rows, keys]: how far each key is ahead of each row, and whether the row sees it.

        The keys are so many of the context, and then those of every anchor's rows so far.
        """
        cached, positions = self.cached, self.positions(count)
        examples, anchors = cached.shape
        numbers = partial(torch.arange, device=cached.device)
        earlier = numbers(context) + (self.batch.start if self.own else 0)
        known = earlier < cached[..., None]
        if self.own:
            known &= earlier >= self.batch.first[:, None, None]
        own = cached[..., None] + numbers(self.done + count)
        places = torch.cat([earlier.expand(examples, -1), own.flatten(1)], 1)[:, None]
        owners = numbers(anchors).repeat_interleave(own.shape[-1])
        mine = (numbers(anchors)[:, None] == owners).expand(examples, -1, -1)
        seen = torch.cat([known, mine], -1).repeat_interleave(count, 1)
        last = positions[..., -1:].expand_as(positions)
        newest = (last if self.bidirectional else positions).flatten(1)[..., None]
        seen &= places <= newest
        if window is not None:
            seen &= places > newest - window
        return (places - positions.flatten(1)[..., None])[:, None], seen[:, None]
