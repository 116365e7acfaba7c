"""Mistral: Llama with a sliding window."""

from headlong.models.llama import Llama


class Mistral(Llama):
    def window(self) -> int | None:
        return self.config.optional_size("sliding_window", 4096)
