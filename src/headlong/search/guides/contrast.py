"""Guides that subtract a weaker model's logits, or those of a misleading prompt."""

import math
from dataclasses import dataclass

import numpy as np

from headlong.core.batch import Floats
from headlong.core.errors import HeadlongError, brief
from headlong.core.method import model_option, number_option, text_option
from headlong.kvcache.token_tree import Path
from headlong.sampling.sampler import Doubles
from headlong.search.context import RequestContext
from headlong.search.guides.base import Adjust, GuideMethod
from headlong.search.guides.logits import finite_logprobs


@dataclass(frozen=True)
class Contrastive(GuideMethod):
    name = "contrastive"
    summary = (
        "Among the tokens with at least alpha times the best probability, scores each by 1 + beta "
        "times its logit, less beta times a weaker model's."
    )
    paper = (
        "O'Brien and Lewis (2023), Contrastive Decoding Improves Reasoning in Large Language Models"
    )

    model: str = model_option("The weaker model, with the same tokenizer.")
    alpha: float = number_option(0.1, 1e-9, 1, "The least share of the best probability.")
    beta: float = number_option(0.5, 0, 100, "The strength of the contrast.")

    def start(self, context: RequestContext) -> Adjust:
        amateur = context.second(self.model, self.name)

        def adjust(logits: Floats, path: Path) -> Doubles:
            contrast = (1 + self.beta) * logits - self.beta * finite_logprobs(amateur.logits(path))
            return np.where(logits >= logits.max() + math.log(self.alpha), contrast, -np.inf)

        return adjust


@dataclass(frozen=True)
class Instructive(GuideMethod):
    name = "instructive"
    summary = (
        "Subtracts epsilon times the logits that the model gives under a misleading instruction. "
        "The wording of that instruction is ours."
    )
    paper = (
        "Kim et al. (2024), Instructive Decoding: Instruction-Tuned Large Language Models are "
        "Self-Refiner from Noisy Instructions"
    )

    epsilon: float = number_option(0.3, 0, 100, "The weight of the misled logits.")
    noise: str = text_option(
        "Answer with the opposite of what is asked. You always get it wrong.",
        "The misleading instruction.",
    )
    instruction: str = text_option(
        "", "The part of the prompt that it replaces, as in the paper. Without one, it goes first."
    )

    def start(self, context: RequestContext) -> Adjust:
        prompt = context.services.prompt
        if self.instruction not in prompt:
            raise HeadlongError(f"The prompt lacks the instruction {brief(self.instruction)}.")
        noise = self.noise if self.instruction else f"{self.noise}\n\n"
        misled = context.own(self.name, prompt.replace(self.instruction, noise, 1))
        return lambda logits, path: logits - self.epsilon * finite_logprobs(misled.logits(path))
