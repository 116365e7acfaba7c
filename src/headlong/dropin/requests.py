"""From a call's tensors and prediction to a request for each sequence."""

from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral

import torch
from transformers import EosTokenCriteria

from headlong.api.prompts import PromptEncoder
from headlong.core import checks
from headlong.core.errors import HeadlongError
from headlong.core.options import Options
from headlong.core.request import Request
from headlong.dropin.call import Call
from headlong.dropin.engines import DropinEngine
from headlong.tokenizer.base import Tokenizer

# The tokens that a chat template puts between two special ones, as in a role's name.
_MAX_HEADER_LENGTH = 4


class _Unspelled:
    """A vocabulary without a tokenizer: each token is a word that is like no other."""

    starts_with_space = False

    def spell(self, token: int) -> str:
        return f"<{token}>"

    def split(self, spelling: str) -> list[int]:
        return []

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        return "".join(map(self.spell, tokens))


def requests_for(call: Call, engine: DropinEngine, prediction: object) -> list[Request]:
    inputs = call.unpadded_inputs()
    prompts: list[list[int]] = call.input_ids.tolist() if call.has_encoder else inputs
    size = engine.placed.backend.vocabulary_size
    for tokens in (*inputs, *prompts):
        checks.token_ids("input_ids", min(tokens))
        checks.in_vocabulary("input_ids", tokens, size)
    predictions = [
        _tokenized(one, call, engine) for one in _for_each(prediction, len(call.inputs_tensor))
    ]
    ends = [c.eos_token_id.flatten().tolist() for c in call.criteria if type(c) is EosTokenCriteria]
    options = Options(eos_token_id=tuple(token for tokens in ends for token in tokens))
    return [
        Request(
            options=options,
            vocabulary=engine.tokenizer or _Unspelled(),
            input=given,
            focus=0 if call.has_encoder else _last_message(given, engine.tokenizer),
            predictions=predictions[index // call.copies],
            prompt=prompt,
            max_new_tokens=call.max_new_tokens,
        )
        for index, (given, prompt) in enumerate(zip(inputs, prompts, strict=True))
    ]


def _last_message(tokens: list[int], tokenizer: Tokenizer | None) -> int:
    """Where the last long stretch without a special token starts. Only drafts depend on it."""
    if tokenizer is None or tokenizer.chat_template is None:
        return 0
    marks = [-1, *(at for at, token in enumerate(tokens) if token in tokenizer.special_tokens)]
    stretches = reversed(list(pairwise(marks)))
    return next((start + 1 for start, end in stretches if end - start > _MAX_HEADER_LENGTH), 0)


def _for_each(prediction: object, prompts: int) -> list[object]:
    if isinstance(prediction, torch.Tensor):
        prediction = prediction.tolist()
    if (
        not isinstance(prediction, list | tuple)
        or not prediction
        or isinstance(prediction[0], Integral)
    ):
        return [prediction] * prompts
    if len(prediction) != prompts:
        raise HeadlongError(f"There are {prompts} prompts but {len(prediction)} predictions.")
    return list(prediction)


def _tokenized(prediction: object, call: Call, engine: DropinEngine) -> list[list[int]]:
    if isinstance(prediction, torch.Tensor):
        prediction = prediction.tolist()
    if prediction is None or prediction == "":
        return []
    tokenizer = call.withheld.arguments.get("tokenizer")
    if isinstance(prediction, str) and engine.tokenizer is None and tokenizer:
        text = checks.text("prediction", prediction)
        prediction = tokenizer.encode(text, add_special_tokens=False)
    if not isinstance(prediction, str):
        given = checks.items("prediction", prediction, "a string or a list of token ids")
        size = engine.placed.backend.vocabulary_size
        tokens = [token for token in checks.token_ids("prediction", given) if token < size]
        return [tokens] if tokens else []
    if engine.tokenizer is None:
        raise HeadlongError(
            "There is no tokenizer beside this model's files to read the prediction with. Give it "
            "as token ids, or give generate the tokenizer."
        )
    encoder = PromptEncoder(engine.tokenizer, engine.placed.context_length, has_encoder=False)
    return encoder.predictions(checks.text("prediction", prediction))
