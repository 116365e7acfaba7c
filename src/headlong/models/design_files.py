"""A trained drafter's two files. docs/reference/formats.md gives the format."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from headlong.checkpoint.config import Config
from headlong.checkpoint.tensors import Tensor
from headlong.core.errors import HeadlongError, first_line
from headlong.models import operations as op
from headlong.models.designs import SHARED, DrafterDesign, DraftNetwork, DraftNetworks

Arrays: TypeAlias = dict[str, npt.NDArray[Any]]

FORMAT, CONFIG = "headlong-drafter", "config.json"
# A drafter is stored as its operations, or in the layout of `speculators`.
DESIGN_VERSION, WEIGHTS = 1, "drafter.safetensors"
FEATURES_VERSION, FEATURES = 2, "model.safetensors"
FORMAT_VERSION = FEATURES_VERSION


def _fields(same: str, **renamed: str) -> dict[str, str]:
    """From each field's name in a file to its name in the code."""
    return {name: name for name in same.split()} | renamed


# The format's own names, which must never change: they also name the tensors of a training run.
_STORED: dict[str, tuple[type, dict[str, str]]] = {
    "Design": (DrafterDesign, _fields("kind span networks masks head shortlist ngrams")),
    "Network": (DraftNetwork, _fields("operations result spread head")),
    "Projection": (op.Projection, _fields("weights norm bias activation gated")),
    "Norm": (op.Norm, _fields("weight epsilon bias")),
    "Embed": (op.Embed, _fields("table scale out")),
    "Load": (op.Load, _fields("out")),
    "AddPositions": (op.AddPositions, _fields("table offset out")),
    "Normalise": (op.Normalise, _fields("norm source out add_to_out offset groups")),
    "Linear": (op.Linear, _fields("projection source out add_to_out")),
    "Angles": (op.RopeTable, _fields("frequencies out")),
    "Rotate": (op.Rope, _fields("buffer heads angles")),
    "Store": (op.StoreKV, _fields("buffer offset", plane="kv_layer")),
    "Attend": (
        op.Attend,
        _fields("queries out heads scale cross distance_bias window radius", plane="kv_layer"),
    ),
    "KeepOutputs": (op.KeepOutputs, _fields("buffers")),
}
_STORED_NAMES = {kind: name for name, (kind, _) in _STORED.items()}


@dataclass(frozen=True)
class TargetName:
    name: str
    fingerprint: str


def can_store(part: object) -> bool:
    """Whether the format has an operation or a projection, with every field that it sets."""
    if type(part) not in _STORED_NAMES:
        return False
    kind, stored = _STORED[_STORED_NAMES[type(part)]]
    others = (one for one in fields(kind) if one.name not in stored.values())
    return all(_is_default(getattr(part, one.name), one.default) for one in others) and (
        not isinstance(part, op.Linear) or can_store(part.projection)
    )


def _is_default(value: object, default: object) -> bool:
    return value is None if default is None else value == default


def is_drafter(config: Config) -> bool:
    return config.values.get("format") == FORMAT


def config_values(
    kind: str, target: TargetName, training: Mapping[str, object], version: int = DESIGN_VERSION
) -> dict[str, object]:
    return {
        "format": FORMAT,
        "format_version": version,
        "kind": kind,
        "target": {"name": target.name, "fingerprint": target.fingerprint},
        "training": training,
    }


def read_target(config: Config) -> TargetName:
    if (version := config.size("format_version")) > FORMAT_VERSION:
        raise HeadlongError(
            f"{config.where} has version {version} of the drafters' format, and this release "
            f"reads up to version {FORMAT_VERSION}. Upgrade Headlong."
        )
    target = config.section("target")
    return TargetName(target.text("name"), target.text("fingerprint"))


def flatten(design: DraftNetworks) -> tuple[object, Arrays]:
    """The design as JSON, and its own arrays by the names that they have there."""
    arrays: Arrays = {}
    names: dict[int, str] = {}
    buffers: dict[op.Buffer, int] = {}

    def name_of(array: npt.NDArray[Any], path: str) -> str:
        name = names.setdefault(id(array), path)
        arrays[name] = array
        return name

    def encode(value: Any, path: str) -> object:
        if isinstance(value, op.Buffer):
            number = buffers.setdefault(value, len(buffers))
            return {"type": "Buffer", "number": number, "width": value.width}
        if isinstance(value, Tensor):
            shared = value.name.startswith(SHARED)
            return {"type": "Matrix", "name": value.name if shared else name_of(value.stored, path)}
        if isinstance(value, np.ndarray):
            return {"type": "Array", "name": name_of(value, path)}
        if isinstance(value, list | tuple):
            return [encode(item, f"{path}.{index}") for index, item in enumerate(value)]
        if isinstance(value, dict):
            return {key: encode(item, f"{path}.{key}".lstrip(".")) for key, item in value.items()}
        if kind := _STORED_NAMES.get(type(value)):
            members = {stored: getattr(value, name) for stored, name in _STORED[kind][1].items()}
            return {"type": kind, "fields": encode(members, path)}
        return value

    return encode(design, ""), arrays


def weights_bytes(description: object, arrays: Arrays) -> bytes:
    """The description goes with the weights, so that one file is replaced to save both."""
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return save(contiguous, {"design": json.dumps(description)})


def read_design(path: Path, shared: Callable[[str], Tensor]) -> DrafterDesign:
    """`shared` is asked for each of the target's tensors that the design names."""
    try:
        with safe_open(path, framework="numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            description = json.loads(file.metadata()["design"])
        if empty := [name for name, one in arrays.items() if not one.size and name != "ngrams"]:
            raise ValueError(f"{empty[0]} is empty")
        design = _decode(description, arrays, shared)
        if not isinstance(design, DrafterDesign):
            raise TypeError("it describes no drafter")
    except (SafetensorError, OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise damaged(path, error) from None
    return design


def damaged(path: Path, error: Exception) -> HeadlongError:
    return HeadlongError(
        f"Cannot read the drafter in {path}: {first_line(error).rstrip('.')}. If the file is "
        "damaged or incomplete, copy or train it again."
    )


def _decode(description: object, arrays: Arrays, shared: Callable[[str], Tensor]) -> object:
    buffers: dict[int, op.Buffer] = {}

    def decode(value: Any) -> Any:
        match value:
            case {"type": "Buffer", "number": int(number), "width": int(width)}:
                return buffers.setdefault(number, op.Buffer(width))
            case {"type": "Matrix", "name": str(name)}:
                if name.startswith(SHARED):
                    return shared(name)
                if arrays[name].dtype != np.float32:
                    raise ValueError(f"{name} is not in float32")
                return Tensor(name, "F32", arrays[name])
            case {"type": "Array", "name": str(name)}:
                return arrays[name]
            case {"type": str(kind), "fields": dict(members)}:
                build, names = _STORED[kind]
                return build(**{names[stored]: decode(item) for stored, item in members.items()})
            case dict():
                return {key: decode(item) for key, item in value.items()}
            case []:
                raise ValueError("one of its lists is empty")
            case list():
                return tuple(map(decode, value))
        return value

    return decode(description)
