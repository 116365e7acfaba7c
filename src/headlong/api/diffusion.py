"""The rules that a request names for a diffusion model, and what such a model cannot do."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from headlong.api.requests import RequestBuilder
from headlong.backends.base import Backend
from headlong.core.batch import Masking
from headlong.core.errors import HeadlongError
from headlong.core.method import Method
from headlong.core.options import CAUSAL, FIELDS, Options, tagged
from headlong.core.request import Request
from headlong.diffusion.commits import Stepwise
from headlong.diffusion.rules import CachePolicy, CommitRule, ScoreRule, StopRule, UnmaskingRules
from headlong.diffusion.self_speculation import SelfSpeculation
from headlong.engine import registry
from headlong.tokenizer.base import Tokenizer

# Every pass computes the whole answer, so its length is paid for whether or not it is used.
USUAL_MASKS = 128
_CAUSAL = tagged(FIELDS, CAUSAL)


def rules_for(options: Options, given: Mapping[str, object], masking: Masking) -> UnmaskingRules:
    refused = [name for name in _CAUSAL if getattr(options, name) != FIELDS[name].default]
    for name in refused + ["num_beams"] * ((options.num_beams or 1) > 1):
        refusal = f"A diffusion model fills masks in any order, so it cannot take {name}."
        hint = f" It is the checkpoint's: set it to {FIELDS[name].default}."
        raise HeadlongError(refusal if name in given else refusal + hint)
    if options.draft not in ("auto", "none"):
        raise HeadlongError("A diffusion model drafts for itself. Set draft to auto or none.")
    parts = registry.parse_unmasking(options)
    cache, score = _only(parts, CachePolicy), _only(parts, ScoreRule)
    drafts = options.draft == "auto" and (cache is None or cache.steady)
    commit = _only(parts, CommitRule) or (SelfSpeculation() if drafts else Stepwise())
    if cache and masking.block:
        raise HeadlongError(f"This model's cache is exact already. Leave out {cache.name}.")
    if cache and (commit.needs_exact_keys or (commit.has_branches and not cache.steady)):
        raise HeadlongError(
            f"{commit.name} chooses its own rows, so it cannot go with {cache.name}."
        )
    if cache and masking.fills_gaps and not cache.steady:
        raise HeadlongError(f"{cache.name} leaves masks out, and this model needs the whole text.")
    stops = [part for part in parts if isinstance(part, StopRule)]
    return UnmaskingRules(commit, score, cache, stops)


def _only(parts: Sequence[Method], kind: type) -> Any:
    rivals = [part for part in parts if isinstance(part, kind)]
    if len(rivals) > 1:
        raise HeadlongError(f"{rivals[0].name} and {rivals[1].name} do the same job. Choose one.")
    return rivals[0] if rivals else None


def for_masks(request: Request, builder: RequestBuilder, backend: Backend) -> Request:
    masking, options = backend.masking, request.options
    assert masking is not None
    assert masking.token is not None
    if masking.fills_gaps:
        return _for_gaps(request, builder.prompts.tokenizer, masking.token)
    if options.max_new_tokens is None:
        request = replace(request, max_new_tokens=min(request.max_new_tokens, USUAL_MASKS))
    return request


def _for_gaps(request: Request, tokenizer: Tokenizer, mask: int) -> Request:
    """The answer is the text itself, without the tokens that the tokenizer puts around it."""
    tokens, special = list(request.input), tokenizer.special_tokens - {mask}
    if mask not in tokens:
        written = tokenizer.decode([mask], special=True).strip()
        raise HeadlongError(f"This model fills gaps. Put {written} in the text for each token.")
    first, last = (int(tokens[end] in special) for end in (0, -1))
    banned = {*request.options.suppress_tokens, *special}
    options = replace(request.options, suppress_tokens=tuple(sorted(banned)), eos_token_id=())
    return replace(
        request,
        options=options,
        prompt=tokens[:first],
        continues_prompt=False,
        min_new_tokens=0,
        max_new_tokens=len(tokens) - first - last,
        ends_at_limit=True,
    )
