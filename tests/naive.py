"""Decoding at its plainest: transformers reads the whole text anew for every token."""

import functools

import numpy as np
import tiny
import torch
import transformers
from gumbel import gumbel_noise

from headlong.search.rollouts import SEED_STRIDE

PROMPT = "the cat sat on the mat"
# With so many, the answers of a random model end at all sorts of lengths.
ENDS = list(range(1, tiny.VOCABULARY, 12))


@functools.cache
def network(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return tiny.model_class(config).from_pretrained(folder, dtype=torch.float32)


class Naive:
    def __init__(self, folder, prompt=PROMPT, limit=12, ends=(tiny.END,)):
        self.model, self.tokenizer = network(folder), tiny.build_tokenizer()
        self.prompt = self.tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt
        self.limit, self.ends = limit, ends
        self.logprobs = functools.cache(self._logprobs)

    def _logprobs(self, path):
        with torch.no_grad():
            logits = self.model(torch.tensor([[*self.prompt, *path]])).logits
        return logits[0, -1].double().log_softmax(-1).numpy()

    def steps(self, path, start=0):
        return [self.logprobs(path[:at])[path[at]] for at in range(start, len(path))]

    def ended(self, path):
        return len(path) >= self.limit or (bool(path) and path[-1] in self.ends)

    def text(self, path):
        return self.tokenizer.decode([t for t in path if t not in self.ends], True)

    def write(self, path=(), seed=None, sample=0, logits=None, enough=lambda path: False):
        """Greedy without a seed, and otherwise at temperature 1."""
        while not (self.ended(path) or enough(path)):
            scores = (logits or self.logprobs)(path)
            if seed is not None:
                tokens = np.arange(len(scores))
                scores = scores + gumbel_noise(seed + sample * SEED_STRIDE, len(path), tokens)
            path = (*path, int(scores.argmax()))
        return path


def letters(prompt, answer):
    """A reward."""
    return sum(map(answer.count, "aeiot")) / (1 + len(answer))


def ids(result):
    return tuple(result.token_ids)


def save_judge(folder, kind=transformers.BertForSequenceClassification):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(
        vocab_size=tiny.VOCABULARY, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    kind(config).save_pretrained(folder)
    tokenizer = tiny.build_tokenizer()
    tokenizer.pad_token = "<s>"
    tokenizer.save_pretrained(folder)
    return folder
