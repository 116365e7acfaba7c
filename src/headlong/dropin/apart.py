"""Greedy decoding in which no sequence waits for another."""

import copy
from typing import Any

import torch
import transformers

from headlong.backends.torch.scores import logits_of
from headlong.core.batch import Scores
from headlong.core.request import Request
from headlong.dropin.call import Call
from headlong.engine.answer import Answer
from headlong.engine.scheduler import Job, Scheduler
from headlong.engine.speculate import speculate
from headlong.speculative.drafter import DraftMethod
from headlong.speculative.verifiers.exact import ExactMatch

# These keep no state, and treat each row of a batch by itself.
_ROW_BY_ROW = {
    transformers.EosTokenCriteria,
    transformers.ForcedBOSTokenLogitsProcessor,
    transformers.ForcedEOSTokenLogitsProcessor,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.LogitNormalization,
    transformers.MaxLengthCriteria,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SequenceBiasLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
}


def can_run_apart(call: Call) -> bool:
    """Whether nothing in the call could tell in which order the tokens were found."""
    streams = call.withheld.arguments.get("streamer") is not None
    watched = streams or call.wants("scores") or call.wants("logits")
    kinds = [type(part) for part in (*call.processors, *call.criteria)]
    usual = _ROW_BY_ROW.issuperset(kinds) and kinds.count(transformers.MaxLengthCriteria) == 1
    return usual and not call.config.do_sample and not watched


def run_apart(
    call: Call, scheduler: Scheduler, requests: list[Request], drafter: DraftMethod
) -> torch.Tensor:
    answers = [_Answer(request, call, row) for row, request in enumerate(requests)]
    jobs = [
        Job(
            speculate(scheduler, request, drafter, ExactMatch(), answer),
            slots=len(request.input) + request.max_new_tokens,
        )
        for request, answer in zip(requests, answers, strict=True)
    ]
    scheduler.run_all(jobs)
    longest = max(len(answer.tokens) for answer in answers)
    # Answers differ in length only if there is an end token, and then there is a padding token.
    pad = call.config._pad_token_tensor
    padding = [] if pad is None else [int(pad)] * longest
    padded = [[*answer.tokens, *padding][:longest] for answer in answers]
    return torch.cat([call.input_ids, torch.tensor(padded, device=call.input_ids.device)], dim=1)


def _for_row(processor: Any, row: int) -> Any:
    """The repetition penalty holds the length of each row's padding."""
    if isinstance(lengths := getattr(processor, "prompt_ignore_length", None), torch.Tensor):
        processor = copy.copy(processor)
        processor.prompt_ignore_length = lengths[row : row + 1]
    return processor


class _NoText:
    stopped, stop_string = False, None

    def push(self, token: int) -> str:
        return ""

    def finish(self) -> str:
        return ""


class _Answer(Answer):
    def __init__(self, request: Request, call: Call, row: int) -> None:
        super().__init__(request, _NoText())
        self._processors: Any = transformers.LogitsProcessorList(
            _for_row(processor, row) for processor in call.processors
        )
        # With its padding, which transformers' processors count too.
        self._prompt = call.input_ids[row]

    def choose(self, scores: Scores, row: int) -> int:
        if not self._processors:
            return scores.best(row)
        history = torch.cat([self._prompt, self._prompt.new_tensor(self.tokens)])
        logits = logits_of(scores, row).to(history.device, torch.float32, copy=True)
        return int(self._processors(history[None], logits[None]).argmax())
