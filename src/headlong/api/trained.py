"""Loads a drafter that `headlong train` made, for the target that it was made for."""

from pathlib import Path

import numpy as np

from headlong.backends.base import Backend
from headlong.backends.draft_heads import build_draft_heads
from headlong.checkpoint.config import Config
from headlong.checkpoint.files import Files, missing
from headlong.checkpoint.tensors import Tensor
from headlong.core.errors import HeadlongError, brief
from headlong.models import design_files
from headlong.models import operations as op
from headlong.models.designs import SHARED, DrafterDesign
from headlong.speculative.trained.kinds import WITH_MASKS, networks_of
from headlong.speculative.trained.loaded import MAX_SPAN, LoadedDrafter
from headlong.speculative.trained.rescoring import NgramRescorer


def find_weights(files: Files, config: Config, target_fingerprint: str) -> Path:
    """Refuses a drafter for another model."""
    trained_for = design_files.read_target(config)
    if trained_for.fingerprint != target_fingerprint:
        raise HeadlongError(
            f"{files.name} was trained for {brief(trained_for.name)}, whose weights or shape are "
            "not this model's. Train a drafter for this one with headlong train."
        )
    if (path := files.find(design_files.WEIGHTS)) is None:
        raise missing(files, f"{files.name} has no {design_files.WEIGHTS}.")
    return path


def load_trained(files: Files, config: Config, target: Backend) -> LoadedDrafter:
    if (variants := target.variants) is None:
        raise HeadlongError(
            f"{files.name} is a trained drafter, and those do not run on the torch back end. Set "
            "backend to 'native' or 'triton'."
        )
    path = find_weights(files, config, variants.fingerprint())
    design = design_files.read_design(path, lambda name: Tensor(name, "F32", np.empty(0)))
    try:
        _check_fit(design, variants.decoder.program.hidden.width, target.encoder is not None)
        return LoadedDrafter(
            kind=design.kind,
            span=design.span,
            runners=build_draft_heads(variants.decoder, design),
            masks=design.masks,
            ngrams=NgramRescorer(design.ngrams),
        )
    except (ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
        raise design_files.damaged(path, error) from None


def _check_fit(design: DrafterDesign, width: int, has_encoder: bool) -> None:
    """The executor checks the operations. This checks their inputs and outputs."""
    if not isinstance(span := design.span, int) or not 2 <= span <= MAX_SPAN:
        raise ValueError("its span is out of range")
    if not (needed := networks_of(design.kind, span)):
        raise HeadlongError(f"This release lacks the kind {brief(design.kind)}. Upgrade Headlong.")
    if needed.keys() != design.networks.keys():
        raise ValueError(f"its networks are not those of the kind {design.kind}")
    for name, (taken, given) in needed.items():
        network = design.networks[name]
        fits = (network.spread, network.result.width) == (given, given * width)
        for one in network.operations:
            if isinstance(one, op.Load):
                fits &= one.out.width == taken * width
            elif isinstance(one, op.Embed):
                fits &= one.table.name == f"{SHARED}tokens"
            elif isinstance(one, op.Attend):
                fits &= has_encoder or not one.cross
            elif isinstance(one, op.AddPositions) and not one.table.name.startswith(SHARED):
                fits &= network.head is not None and one.table.shape[0] >= one.offset + span
        if not fits:
            raise ValueError(f"its network {name} does not fit the model")
    masks, ngrams = design.masks, design.ngrams
    if design.kind in WITH_MASKS and (
        masks is None or masks.shape != (span - 1, width) or masks.dtype != np.float32
    ):
        raise ValueError("its masks do not fit the model")
    if design.shortlist.dtype != np.int32:
        raise ValueError("its shortlist is not of tokens")
    if ngrams.dtype != np.int32 or (ngrams[:, 3] < 1).any():
        raise ValueError("its n-grams are not counts")
