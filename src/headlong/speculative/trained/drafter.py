"""A drafter that `headlong train` made, by itself."""

from dataclasses import dataclass

from headlong.core.errors import HeadlongError, brief
from headlong.core.method import choice_option, count_option, number_option, text_option
from headlong.core.request import Request
from headlong.speculative.draft_models.assistants import find_trained
from headlong.speculative.draft_models.selection import names_trained
from headlong.speculative.drafter import DrafterState, DraftMethod
from headlong.speculative.proposer import Proposer, ProposerState
from headlong.speculative.target import Target
from headlong.speculative.trained.loaded import LoadedDrafter
from headlong.speculative.trained.probing import PromptTokenProposer
from headlong.speculative.trained.proposer import TrainedOptions, TrainedProposer
from headlong.speculative.trained.stopping import RULES

_BY_COST = "cost"


@dataclass(frozen=True)
class TrainedDrafter(DraftMethod):
    name = "trained"
    summary = (
        "A drafter that headlong train made, by itself. With the kind block, this is Generalized "
        "Aggressive Decoding."
    )
    paper = (
        "Ge et al. (2022), Lossless Acceleration for Seq2seq Generation with Aggressive Decoding"
    )

    model: str = text_option("", "Its folder or hub name.")
    shape: str = choice_option(
        ["tree", "chain"], "A tree that is sized to the cost of a pass, or the whole best chain."
    )
    length: int = count_option(TrainedOptions.length, 1, 64, "The furthest that it drafts ahead.")
    rescore: float = number_option(
        TrainedOptions.ngram_weight, 0.0, 4.0, "The n-grams' weight, for guesses made side by side."
    )
    stop: str = choice_option(
        [_BY_COST, *RULES], f"For the stepwise kinds: {_BY_COST}, or a chain by {', '.join(RULES)}."
    )
    threshold: float = number_option(0.0, 0.0, 1.0, "Of that rule; 0 is its usual one.")
    schedule: str = choice_option(
        ["ppd", "pass"], "For the kind prompt: ppd drafts during verification, pass before it."
    )

    def prepare(self, request: Request, target: Target) -> None:
        trained = self._find(target)
        if self.stop == _BY_COST:
            return
        judge = RULES[self.stop].judge
        if trained.stepwise is None or (judge and judge not in trained.runners):
            kinds = "lengths" if judge else "adapter, small or lengths"
            raise HeadlongError(
                f"stop={self.stop} needs a drafter of the kind {kinds}, and {brief(self.model)} is "
                f"of the kind {trained.kind}."
            )

    def start(self, request: Request, target: Target) -> DrafterState:
        trained, rule, length = self._find(target), RULES.get(self.stop), self.length
        chain = self.shape == "chain" or rule is not None
        # A whole chain is as long as in training, and the judges of a block or a round know no
        # longer one.
        if chain and self.stop in (_BY_COST, "adaeagle", "pacer"):
            length = min(length, trained.span)
        if chain and rule is None:
            rule = RULES["fixed"]
        if rule is not None and self.threshold:
            rule = rule._replace(threshold=self.threshold)
        kind = TrainedProposer if self.schedule == "pass" or chain else _proposer_for(trained)
        options = TrainedOptions(chain, length, self.rescore, rule)
        return ProposerState([kind(trained, request, target, options)])

    def _find(self, target: Target) -> LoadedDrafter:
        if (trained := find_trained(self.model, target)) is None:
            raise HeadlongError(
                f"{brief(self.model)} is no drafter that headlong train made. Name the folder of "
                "one, as in trained:model=my-drafter."
            )
        return trained


def _proposer_for(trained: LoadedDrafter) -> type[TrainedProposer]:
    return PromptTokenProposer if trained.kind == "prompt" else TrainedProposer


def trained_proposer(request: Request, target: Target, model: str) -> Proposer | None:
    if (trained := names_trained(model, target)) is None:
        return None
    return _proposer_for(trained)(trained, request, target, TrainedOptions())
