"""Edits with a real tokenizer, and with answers that a test writes."""

import re
from dataclasses import dataclass, replace

from headlong import HeadlongError, Result, Stats
from headlong.api.model import Model


@dataclass
class _Runner:
    builder: object
    answer: object
    asked: list
    requests: list
    origin: object
    watch = None

    def prepare(self, prompt, options):
        self.builder.build(prompt, self.builder.options(options))
        self.requests.append((prompt, options))
        self.asked.append(_text_in(prompt, options))
        return self.asked[-1]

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


def _text_in(prompt, options):
    """Only a translation's prediction is not its own text."""
    last = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    found = re.match(r"translate English to \w+: |Translate this text from .*\n\n|>>\w+<< ", last)
    return last[found.end() :] if found else options.get("prediction", last)


def scripted(model, answer, remembers=False, **facts):
    """`answer` gives the reply to a piece's text, or None for one that is cut off."""
    fake = Model.__new__(Model)
    fake.asked, fake.requests = [], []
    origin = replace(model._runner.origin, remembers=remembers, **facts)
    fake._runner = _Runner(model._runner.builder, answer, fake.asked, fake.requests, origin)
    return fake


def replacing(*pairs):
    def answer(text):
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            text = text.replace(old, new)
        return text

    return answer
