"""Has the model rewrite another model's answer under a grammar."""

from dataclasses import dataclass

from headlong.core.errors import HeadlongError
from headlong.core.method import text_option
from headlong.core.options import Options
from headlong.search.context import RequestContext
from headlong.search.guides.base import Adjust, GuideMethod


@dataclass(frozen=True)
class SketchGuide(GuideMethod):
    name = "sgcd"
    summary = (
        "Shows the model a sketch, such as a closed model's answer, and has it rewrite that under "
        "the request's schema, regex or grammar. The sketch is also a draft. The wording is ours."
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

    def start(self, context: RequestContext) -> Adjust:
        if not (context.request.options.sketch and context.request.constraint):
            raise HeadlongError("sgcd needs a sketch, and a json_schema, a regex or a grammar.")
        return lambda logits, path: logits
