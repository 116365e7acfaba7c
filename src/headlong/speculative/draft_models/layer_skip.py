"""The target's own decoder without some of its layers or blocks."""

from weakref import WeakKeyDictionary

from headlong.core.backend import DecoderVariant, Variants
from headlong.core.batch import ModelRunner
from headlong.core.costs import CostCurve
from headlong.core.errors import HeadlongError
from headlong.speculative.draft_models.base import SelfDraftModel
from headlong.speculative.target import Target


def variants_of(target: Target) -> Variants:
    if (variants := target.backend.variants) is None:
        raise HeadlongError(
            "Only a model on the native back end can leave out layers. Choose another draft."
        )
    return variants


def layer_count(variants: Variants) -> int:
    return variants.block_layers[-1] + 1


class _Curves(WeakKeyDictionary[DecoderVariant, CostCurve]):
    pass


class VariantModel(SelfDraftModel):
    def __init__(self, variant: DecoderVariant, target: Target) -> None:
        self._variant = variant
        self._target = target
        self._curves = target.tenant_state.of(_Curves)

    @property
    def costs(self) -> CostCurve:
        ours, theirs = self._variant, self._target.backend
        return self._curves.get(ours) or self._target.curves[theirs.decoder].scaled(
            ours.pass_bytes / theirs.pass_bytes, ours.row_products / theirs.row_products
        )

    @property
    def runner(self) -> ModelRunner:
        self._target.curves[self._variant] = self._curves[self._variant] = self.costs
        return self._variant

    def close(self) -> None:
        super().close()
        # A curve would keep the stack in memory after the back end has let go of it.
        self._target.curves.pop(self._variant, None)
