"""The pruned model of SCAP: its calibration, and its use as a drafter for the whole one."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import cast

from cachetools import LRUCache

from headlong.backends.pruned import calibrate, feed_forward_layers
from headlong.backends.runner import ProgramRunner
from headlong.core.batch import ModelRunner, Steps
from headlong.core.errors import HeadlongError
from headlong.core.method import count_option, model_option, number_option
from headlong.core.request import Request
from headlong.kvcache.sequence import CachedSequence
from headlong.speculative.draft_models.base import RoundStart, SelfDraftModel
from headlong.speculative.draft_models.fixed_shape import FixedShapeState
from headlong.speculative.drafter import DraftContext, DrafterState, DraftMethod
from headlong.speculative.target import Target

SCAP = "Chua et al. (2024), Post-Training Statistical Calibration for Higher Activation Sparsity"
_TEXT_TOKENS = 256
_MAX_KEPT = 4


def _cannot_read(path: str, tokens: int) -> Sequence[int]:
    raise HeadlongError("A calibration text needs a model from headlong.load.")


@dataclass(frozen=True)
class CalibrationTexts:
    # Given a file's path: its first so many tokens.
    read: Callable[[str, int], Sequence[int]] = _cannot_read
    # The model's context.
    longest: int = _TEXT_TOKENS


def _calibrated() -> LRUCache[object, ProgramRunner]:
    return LRUCache(_MAX_KEPT)


@dataclass(frozen=True)
class PruningOptions:
    up: float = number_option(0.3, 0.0, 1.0, "The share of inputs to prune before up and gate.")
    down: float = number_option(0.6, 0.0, 1.0, "The share to prune before down.")
    calibration: str = model_option(
        "A text file to calibrate on, once. By default each prompt's end."
    )
    texts: int = count_option(64, 1, 256, "The most texts of 256 tokens to take from that file.")


class Calibration:
    def __init__(
        self, name: str, options: PruningOptions, request: Request, target: Target
    ) -> None:
        backend = target.backend
        decoder = backend.variants and backend.variants.decoder
        if not (
            decoder
            and backend.traits.prunes
            and decoder.cache.direct
            and not backend.encoder
            and feed_forward_layers(decoder.program)
        ):
            raise HeadlongError(
                f"{name} needs a decoder-only model on the native back end, with dense "
                "feed-forward blocks, and without recurrent layers or LongRoPE."
            )
        self._decoder, self._shares = decoder, (options.up, options.down)
        self._head = cast("ProgramRunner", backend.decoder).head
        self._tokens, self._kept = request.prompt[-_TEXT_TOKENS:], _calibrated()
        self._length = len(self._tokens)
        if options.calibration:
            texts = target.supplies.of(CalibrationTexts)
            self._tokens = texts.read(options.calibration, options.texts * _TEXT_TOKENS)
            self._kept = target.supplies.of(_calibrated)
            self._length = min(_TEXT_TOKENS, len(self._tokens), texts.longest)

    def runner(self, sequence: CachedSequence) -> Steps[ProgramRunner]:
        tokens, length = self._tokens, self._length
        key = tuple(tokens), self._shares
        if (runner := self._kept.get(key)) is None:
            with closing(sequence.sibling()) as spare:
                rows = spare.rows(tokens[:length], scored=False)
                starts = range(0, len(tokens) - length + 1, length)
                texts = [replace(rows, tokens=tokens[at : at + length]) for at in starts]
                program = yield from calibrate(self._decoder, texts, *self._shares)
            runner = self._kept[key] = self._decoder.runner(program, self._head)
        return runner


@dataclass(frozen=True)
class ScapDraft(PruningOptions, DraftMethod):
    name = "scap-draft"
    summary = (
        "The model drafts for itself, with the inputs of its feed-forward layers pruned as in scap."
    )
    paper = SCAP
    gives_distributions = True

    length: int = count_option(4, 1, 32, "The tokens in a draft.")

    def prepare(self, request: Request, target: Target) -> None:
        Calibration(self.name, self, request, target)

    def start(self, request: Request, target: Target) -> DrafterState:
        model = _PrunedModel(Calibration(self.name, self, request, target), target)
        return FixedShapeState(request, model, self.length, 1)


class _PrunedModel(SelfDraftModel):
    def __init__(self, calibration: Calibration, target: Target) -> None:
        super().__init__(target, calibration, 1.0, 1.0)
        self._calibration = calibration
        self._runner: ModelRunner | None = None

    @property
    def runner(self) -> ModelRunner:
        assert self._runner is not None
        return self._runner

    def resume(self, context: DraftContext, answer: Sequence[int]) -> Steps[RoundStart | None]:
        if self._runner is None:
            self._runner = yield from self._calibration.runner(context.sequence)
        return (yield from super().resume(context, answer))
