"""From logits to a token: logits processors, the sampler and grammars."""
