"""Has the model rewrite another model's answer under a grammar."""

from dataclasses import dataclass

from headlong.core.errors import HeadlongError
from headlong.core.method import text_option
from headlong.core.options import Options
from headlong.search.context import Kit
from headlong.search.guides.base import Adjust, Guide


@dataclass(frozen=True)
class Sketching(Guide):
    name = "sgcd"
    summary = (
        "Shows the model a sketch from a model whose logits are hidden, and has it rewrite that "
        "under the request's schema, regex or grammar. The sketch also drafts. The wording is ours."
    )
    paper = (
        "Geng et al. (2024), Sketch-Guided Constrained Decoding for Boosting Blackbox Large "
        "Language Models without Logit Access"
    )
    uses = ("sketch",)

    instruction: str = text_option(
        "Rewrite that answer in the required form.", "What follows the sketch."
    )

    def reword(self, prompt: str, options: Options) -> str:
        return f"{prompt}\n\nA first answer: {options.sketch}\n\n{self.instruction}"

    def start(self, kit: Kit) -> Adjust:
        if not (kit.request.options.sketch and kit.request.constraint):
            raise HeadlongError("sgcd needs a sketch, and a json_schema, a regex or a grammar.")
        return lambda logits, path: logits
