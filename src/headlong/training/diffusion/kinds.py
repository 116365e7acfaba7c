"""What `--kind diffusion` and `--kind filter` take."""

from dataclasses import dataclass

from headlong.core.method import choice_option, count_option, number_option
from headlong.models.diffusion import ATTENTIONS


@dataclass(frozen=True)
class Diffusion:
    attention: str = choice_option(
        ATTENTIONS,
        "In blocks; full, as in LLaDA; or causal, for a judge or a target to go with one.",
    )
    block: int = count_option(16, 1, 1024, "The tokens in a block.")
    width: int = count_option(128, 32, 4096, "Of the hidden state; rounded down to 32.")
    layers: int = count_option(4, 1, 64, "The layers.")
    rows: int = count_option(48, 1, 4096, "The examples in a step.")
    rate: float = number_option(0.002, 1e-9, 1, "The highest learning rate.")


@dataclass(frozen=True)
class Filter:
    width: int = count_option(32, 1, 4096, "The width of its hidden layer.")


KINDS: dict[str, type[Diffusion | Filter]] = {"diffusion": Diffusion, "filter": Filter}
