"""Edits with a real tokenizer, and with answers that a test writes."""

from dataclasses import dataclass

from headlong import HeadlongError, Result, Stats
from headlong.api.model import Model


@dataclass
class _Runner:
    builder: object
    answer: object
    asked: list

    def prepare(self, prompt, options):
        self.builder.build(prompt, self.builder.options(options))
        self.asked.append(options["prediction"])
        return options["prediction"]

    def in_order(self, tasks, batch_size):
        for shown in tasks:
            if isinstance(shown, HeadlongError):
                yield shown
                continue
            text = self.answer(shown)
            reason = "length" if text is None else "stop"
            text = shown if text is None else text
            yield Result(
                text=text, token_ids=[], finish_reason=reason, logprobs=None, stats=Stats()
            )


def scripted(model, answer):
    """`answer` gives the reply to a piece's text, or None for one that is cut off."""
    fake = Model.__new__(Model)
    fake.asked = []
    fake._runner = _Runner(model._runner.builder, answer, fake.asked)
    return fake


def replacing(*pairs):
    def answer(text):
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            text = text.replace(old, new)
        return text

    return answer
