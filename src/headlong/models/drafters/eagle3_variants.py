"""Other papers' ideas, as options of EAGLE-3's network. Only `headlong train` makes these."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from headlong.checkpoint.tensors import Tensor
from headlong.core.errors import HeadlongError
from headlong.models import operations as op
from headlong.models.designs import DraftNetwork
from headlong.models.drafters.eagle3 import Eagle3
from headlong.models.layers import Layers


class Eagle3Variant(Eagle3):
    def network(self, *, first: bool) -> DraftNetwork:
        layers, embedded = self.start()
        width, step = self.width, self.variant.text("step", "state")
        # Trigrams need the last two embeddings again. The target's first layer takes the older.
        widths = {"state": width, "cosine": width, "trigram": 2 * width}
        feedback = op.Buffer(widths[step]) if step in widths else None
        loaded = op.Buffer(len(self.aux_layers) * self.target.width) if first else feedback
        if loaded and step == "trigram":
            if self.aux_layers[0]:
                raise HeadlongError(f"{self.target.name} has trigrams, so it must read layer 0.")
            feedback = op.Buffer(2 * width)
        layers.add(*[op.Load(loaded)] if loaded else [])
        if loaded and feedback and step == "trigram":
            layers.add(
                op.Multiply(embedded.columns(), feedback.columns(0, width)),
                op.Multiply(loaded.columns(0, width), feedback.columns(width)),
            )
            layers.lasting.append(feedback)
        if first:
            assert loaded is not None
            self.add_fusion(layers, loaded)
        elif loaded is None or step == "trigram":
            self._add_tokens(layers, embedded, loaded)
        else:
            layers.add(op.Multiply(loaded.columns(), layers.hidden.columns()))
        if step == "cosine" and not first:
            self._add_regression(layers, embedded)
        else:
            self.add_layers(layers, embedded)
        self.finish(layers)
        feedback = layers.hidden if step in ("state", "cosine") else feedback
        return DraftNetwork(layers.program().operations, layers.hidden, feedback=feedback)

    def _add_tokens(self, layers: Layers, embedded: op.Buffer, earlier: op.Buffer | None) -> None:
        """A drafted token's state, from its embedding alone, or with the two before it."""
        width = self.width
        gram = op.Buffer(width + (earlier.width if earlier else 0))
        layers.add(op.Multiply(embedded.columns(), gram.columns(0, width)))
        layers.add(*[op.Multiply(earlier.columns(), gram.columns(width))] if earlier else [])
        norm = self.norm_named("tokens.norm", width)
        layers.add(op.Normalise(norm, gram, gram, groups=gram.width // width))
        layers.add(op.Linear(self.linear("tokens.proj", gram.width, width), gram, layers.hidden))
        if earlier:
            residual = replace(self.linear("tokens.residual", width, width), activation="silu")
            _add_to(layers, layers.project(residual).columns(), layers.hidden.columns())

    def _add_regression(self, layers: Layers, embedded: op.Buffer) -> None:
        """Each head takes in as much of the token as the cosine between it and the state says."""
        width, size = self.width, self._group
        norm = self.norm_named("regression.token_norm", width)
        queries = layers.project(self.linear("regression.q_proj", width, width), role="queries")
        keys, values = (
            layers.project(
                replace(self.linear(f"regression.{part}_proj", width, width), norm=norm),
                embedded,
                part,
            )
            for part in "kv"
        )
        unit = op.Norm(np.full(size, size**-0.5, np.float32), self.epsilon)
        layers.add(*(op.Normalise(unit, one, one, groups=width // size) for one in (queries, keys)))
        layers.add(op.Multiply(queries.columns(), queries.columns(), keys.columns()))
        cosines = layers.project(self._sums, queries, "cosines")
        layers.add(
            op.Multiply(
                values.columns(), layers.hidden.columns(), cosines.columns(), add_to_out=True
            )
        )
        norm = self.norm_named("regression.mlp_norm", width)
        up, down = self.mlp(0, "regression_mlp", width, norm)
        layers.residual(down, layers.project(up))

    def add_fusion(self, layers: Layers, states: op.Buffer) -> None:
        """Two layers' states attend to each other, and the results are averaged.

        A softmax of two scores is the sigmoid of their difference.
        """
        if self.variant.text("fusion", "linear") == "linear":
            super().add_fusion(layers, states)
            return
        width, hidden = self.width, layers.hidden.columns()
        self.target.require("numbers in two hidden states", states.width, 2 * width)
        parts = []
        for part in range(2):
            state = op.Buffer(width)
            layers.add(op.Multiply(states.columns(part * width, width), state.columns()))
            layer = self.linear(f"fusion.{part}", width, 3 * width)
            projected = layers.project(layer, state, f"fused {part}")
            parts.append([projected.columns(at * width, width) for at in range(3)])
        (_, keys, values), (_, other_keys, other_values) = parts
        _add_to(layers, other_keys, keys, -1.0)
        _add_to(layers, other_values, values, -1.0)
        layers.add(op.Multiply(other_values, hidden))
        for queries, _, _ in parts:
            products = layers.buffer("products", width)
            layers.add(op.Multiply(queries, products.columns(), keys, scale=self._group**-0.5))
            scores = layers.project(self._sums, products, "scores").columns()
            layers.add(op.Multiply(values, hidden, scores, "sigmoid", 0.5, add_to_out=True))

    def add_feed_forward(self, layers: Layers, index: int) -> None:
        """Two experts of half the size, weighted by a router."""
        if self.variant.size("experts", 1, high=2) == 1:
            super().add_feed_forward(layers, index)
            return
        norm, _ = self.feed_forward_norms(index)
        router = self.linear(self.name(index, "router"), self.width, 1)
        logit = layers.project(replace(router, norm=norm, quantizable=False), role="router")
        results = []
        for expert in range(2):
            up, down = self.mlp(index, f"experts.{expert}", self.mlp_size(index) // 2, norm)
            inner = layers.project(up, role=f"expert {expert}").columns()
            layers.add(op.Multiply(inner, inner, logit.columns(), "sigmoid"))
            layers.add(op.Multiply(logit.columns(), logit.columns(), scale=-1.0))
            results.append((down, inner.buffer))
        for down, result in results:
            layers.residual(down, result)

    @property
    def _group(self) -> int:
        """The columns of a head of the hidden state."""
        return int(np.gcd(self.width, self.heads.size))

    @cached_property
    def _sums(self) -> op.Projection:
        """Gives each column the sum of its head's."""
        heads = np.arange(self.width) // self._group
        same = Tensor("", "F32", (heads[:, None] == heads).astype(np.float32))
        return op.Projection((same,), quantizable=False)


def _add_to(layers: Layers, source: op.Columns, out: op.Columns, scale: float = 1.0) -> None:
    layers.add(op.Multiply(source, out, scale=scale, add_to_out=True))
