"""A trained drafter, by itself or as a proposer of `auto`."""

from dataclasses import dataclass

from headlong.core.errors import HeadlongError, brief
from headlong.core.method import choice_option, count_option, number_option, text_option
from headlong.core.request import Request
from headlong.models.drafters.design import STEP
from headlong.speculative.draft_models.assistants import find_trained
from headlong.speculative.draft_models.selection import names_trained
from headlong.speculative.drafter import DrafterState, DraftMethod
from headlong.speculative.proposer import Proposer, ProposerState
from headlong.speculative.target import Target
from headlong.speculative.trained.base import TrainedOptions
from headlong.speculative.trained.features import AutoregressiveProposer, BlockProposer
from headlong.speculative.trained.loaded import (
    LoadedCacheDrafter,
    LoadedDrafter,
    LoadedFeatureDrafter,
    OwnDrafter,
)
from headlong.speculative.trained.probing import PromptTokenProposer
from headlong.speculative.trained.proposer import TrainedProposer
from headlong.speculative.trained.stopping import RULES

_BY_COST, _BY_CONFIDENCE = "cost", "dspark"
_USUAL_CONFIDENCE, _CAPE_LENGTH = 0.5, 5


@dataclass(frozen=True)
class TrainedDrafter(DraftMethod):
    name = "trained"
    summary = (
        "A published drafter, or one that headlong train made, by itself. With the kind block, "
        "this is Generalized Aggressive Decoding."
    )
    paper = (
        "Ge et al. (2022), Lossless Acceleration for Seq2seq Generation with Aggressive Decoding"
    )

    model: str = text_option("", "Its folder or hub name. By default, the target's own MTP head.")
    shape: str = choice_option(
        ["tree", "chain", "cape"],
        "A tree that is sized to the cost of a pass, or the best chain, with or without leaves.",
    )
    length: int = count_option(TrainedOptions.length, 1, 64, "The furthest that it drafts ahead.")
    rescore: float = number_option(
        TrainedOptions.ngram_weight, 0.0, 4.0, "The n-grams' weight, for guesses made side by side."
    )
    stop: str = choice_option(
        [_BY_COST, *RULES, _BY_CONFIDENCE],
        f"For the stepwise kinds: {_BY_COST}, or a chain by {', '.join(RULES)}. "
        "For DSpark: dspark.",
    )
    threshold: float = number_option(0.0, 0.0, 1.0, "Of that rule; 0 is its usual one.")
    schedule: str = choice_option(
        ["ppd", "pass"], "For the kind prompt: ppd drafts during verification, pass before it."
    )

    def prepare(self, request: Request, target: Target) -> None:
        trained = self._find(target)
        if self.shape == "cape" and (self.stop != _BY_COST or STEP not in trained.runners):
            raise HeadlongError("shape=cape needs an autoregressive drafter, and no option stop.")
        if self.stop == _BY_CONFIDENCE:
            fits = isinstance(trained, LoadedFeatureDrafter) and trained.confidence is not None
            kinds = "dspark, with a confidence head"
        elif rule := RULES.get(self.stop):
            fits = trained.stepwise is not None and (rule.judge or "step") in trained.runners
            kinds = "lengths" if rule.judge else "adapter, small or lengths"
        else:
            return
        if not fits:
            raise HeadlongError(
                f"stop={self.stop} needs a drafter of the kind {kinds}, and {brief(self.model)} is "
                f"of the kind {trained.kind}."
            )

    def start(self, request: Request, target: Target) -> DrafterState:
        trained, rule, length = self._find(target), RULES.get(self.stop), self.length
        if self.shape == "cape":
            options = TrainedOptions(True, min(length, _CAPE_LENGTH), cape=True)
            return ProposerState([_proposer(trained, request, target, options)])
        chain = self.shape == "chain" or self.stop != _BY_COST
        # A whole chain is as long as in training, and the judges of a block or a round know no
        # longer one.
        if chain and self.stop in (_BY_COST, "adaeagle", "pacer"):
            length = min(length, trained.span)
        if chain and rule is None:
            rule = RULES["fixed"]
        if rule is not None and self.threshold:
            rule = rule._replace(threshold=self.threshold)
        least = (self.threshold or _USUAL_CONFIDENCE) * (self.stop == _BY_CONFIDENCE)
        options = TrainedOptions(chain, length, self.rescore, rule, least)
        probes = self.schedule == "ppd" and not chain
        return ProposerState([_proposer(trained, request, target, options, probes)])

    def _find(self, target: Target) -> LoadedDrafter:
        trained = find_trained(self.model, target) if self.model else _own_head(target)
        if trained is None:
            raise HeadlongError(
                f"{brief(self.model)} is no drafter that headlong train made, and no published "
                "one. Name the folder of one, as in trained:model=my-drafter."
            )
        return trained


def _own_head(target: Target) -> LoadedDrafter | None:
    return target.supplies.of(OwnDrafter).loaded


def _proposer(
    trained: LoadedDrafter,
    request: Request,
    target: Target,
    options: TrainedOptions,
    probes: bool = True,
) -> Proposer:
    if isinstance(trained, LoadedFeatureDrafter):
        reading = BlockProposer if trained.block_size else AutoregressiveProposer
        return reading(trained, request, target, options)
    assert isinstance(trained, LoadedCacheDrafter)
    kind = PromptTokenProposer if probes and trained.kind == "prompt" else TrainedProposer
    return kind(trained, request, target, options)


def trained_proposer(request: Request, target: Target, model: str) -> Proposer | None:
    trained = _own_head(target) if model == "auto" else names_trained(model, target)
    return _proposer(trained, request, target, TrainedOptions()) if trained else None
