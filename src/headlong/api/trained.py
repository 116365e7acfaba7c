"""Loads a trained drafter, for the target that it was made for."""

import warnings
from pathlib import Path

import numpy as np

from headlong.backends.base import Backend
from headlong.backends.draft_heads import (
    PRECISION,
    build_draft_heads,
    build_feature_heads,
    draft_target,
)
from headlong.backends.runner import PackedDecoder
from headlong.backends.variants import DecoderVariants
from headlong.checkpoint.config import Config
from headlong.checkpoint.files import Files, GgufFiles, missing
from headlong.checkpoint.opening import ModelCheckpoint
from headlong.checkpoint.tensors import Tensor
from headlong.checkpoint.weights import Weights
from headlong.core.errors import HeadlongError, HeadlongWarning, brief
from headlong.core.precision import Precision
from headlong.models import design_files
from headlong.models import operations as op
from headlong.models.designs import MAX_SPAN, SHARED, DrafterDesign
from headlong.models.drafters import check_drafter, describe_drafter
from headlong.models.drafters.config import drafter_kind
from headlong.models.drafters.design import FeatureDesign
from headlong.models.drafters.mtp import MTP_WEIGHT, declares_mtp, describe_mtp
from headlong.models.operations import Attend
from headlong.speculative.trained.kinds import WITH_MASKS, networks_of
from headlong.speculative.trained.loaded import (
    LoadedCacheDrafter,
    LoadedDrafter,
    LoadedFeatureDrafter,
    OwnDrafter,
)
from headlong.speculative.trained.rescoring import NgramRescorer


def _require_trained_for(files: Files, config: Config, target_fingerprint: str) -> None:
    trained_for = design_files.read_target(config)
    if trained_for.fingerprint != target_fingerprint:
        raise HeadlongError(
            f"{files.name} was trained for {brief(trained_for.name)}, whose weights or shape are "
            "not this model's. Train a drafter for this one with headlong train."
        )


def find_weights(files: Files, config: Config, target_fingerprint: str) -> Path:
    """Refuses a drafter for another model."""
    _require_trained_for(files, config, target_fingerprint)
    if (path := files.find(design_files.WEIGHTS)) is None:
        raise missing(files, f"{files.name} has no {design_files.WEIGHTS}.")
    return path


def is_trained(config: Config) -> bool:
    return design_files.is_drafter(config) or drafter_kind(config) is not None


def load_trained(files: Files, config: Config, target: Backend) -> LoadedDrafter:
    if (variants := target.variants) is None:
        raise HeadlongError(
            f"{files.name} is a trained drafter, and those do not run on the torch back end. Set "
            "backend to 'native' or 'triton'."
        )
    if (kind := drafter_kind(config)) is None:
        return _load_design(files, config, variants, target.encoder is not None)
    if design_files.is_drafter(config):
        _require_trained_for(files, config, variants.fingerprint())
    known = draft_target(variants.decoder, files.name)
    read = check_drafter(kind, config, known)
    return build_features(
        describe_drafter(read, Weights.read(files), known), variants.decoder, files.name
    )


def load_own_head(checkpoint: ModelCheckpoint, target: Backend) -> OwnDrafter:
    """The model runs without it, so a fault in it is only a warning."""
    if target.variants is None or not declares_mtp(checkpoint.config):
        return OwnDrafter()
    decoder, name = target.variants.decoder, f"The MTP head of {checkpoint.files.name}"
    try:
        if (weights := _mtp_weights(checkpoint.files)).has(MTP_WEIGHT):
            design = describe_mtp(checkpoint.config, weights, draft_target(decoder, name))
            return OwnDrafter(build_features(design, decoder, name))
    except (HeadlongError, MemoryError) as error:
        cause = str(error) or "Memory is short."
        warnings.warn(f"{name} is not used. {cause}", HeadlongWarning, stacklevel=2)
    return OwnDrafter()


def _mtp_weights(files: Files) -> Weights:
    if isinstance(files, GgufFiles):
        return Weights(files.name, files.gguf.mtp_tensors())
    return Weights.read(files)


def build_features(
    design: FeatureDesign, decoder: PackedDecoder, name: str, precision: Precision = PRECISION
) -> LoadedFeatureDrafter:
    try:
        runners = build_feature_heads(decoder, design, precision)
    except ValueError as error:
        raise HeadlongError(f"{name} cannot run on this back end: {error}.") from None
    size, head_rows = decoder.head.matrix.rows, None
    if len(design.shortlist):
        head_rows = np.zeros(size, np.intp)
        head_rows[design.shortlist] = np.arange(len(design.shortlist))
    # Its keys and values, and the hidden states that it has yet to read.
    floats = sum(2 * heads * width for heads, width in design.kv_shapes)
    floats += len(design.aux_layers) * decoder.program.hidden.width
    return LoadedFeatureDrafter(
        kind=design.kind,
        span=design.span,
        runners=runners,
        slot_bytes=floats * np.float32().nbytes,
        aux_layers=design.aux_layers,
        window=design.window,
        reads_all_keys=any(
            isinstance(one, Attend) and one.cross
            for network in design.networks.values()
            for one in network.operations
        ),
        block_size=design.block_size,
        mask_token=design.mask_token,
        rescoring=design.rescoring,
        confidence=design.confidence,
        vocabulary_size=size,
        head_rows=head_rows,
    )


def _load_design(
    files: Files, config: Config, variants: DecoderVariants, has_encoder: bool
) -> LoadedCacheDrafter:
    path = find_weights(files, config, variants.fingerprint())
    design = design_files.read_design(path, lambda name: Tensor(name, "F32", np.empty(0)))
    try:
        _check_fit(design, variants.decoder.program.hidden.width, has_encoder)
        return LoadedCacheDrafter(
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
    if not (needed := networks_of(design.kind, span, len(design.networks))):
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
