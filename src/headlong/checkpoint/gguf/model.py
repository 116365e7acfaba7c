"""A model in GGUF: a config, tensors, a vocabulary and defaults, all from the files' headers."""

import hashlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from headlong.checkpoint.block_formats import block_format
from headlong.checkpoint.config import Config
from headlong.checkpoint.gguf import dialects
from headlong.checkpoint.gguf.families import FAMILIES, GgufFamily
from headlong.checkpoint.gguf.generation import generation_config
from headlong.checkpoint.gguf.header import GgufHeader, TensorEntry, read_header
from headlong.checkpoint.gguf.hyperparameters import Hyperparameters
from headlong.checkpoint.gguf.ollama import Modelfile
from headlong.checkpoint.gguf.parts import GgufPart
from headlong.checkpoint.gguf.tensors import loaded_type, tensor_of
from headlong.checkpoint.gguf.vocabulary import GgufVocabulary
from headlong.checkpoint.tensors import Tensor
from headlong.core.errors import HeadlongError, HeadlongWarning, brief

NO_FALLBACK = "The torch back end does not read GGUF: it needs the original checkpoint."

# By general.type.
_NO_MODELS = {
    "adapter": "an adapter. Merge it into its model with llama-export-lora, or give lora= the "
    "folder that PEFT saved",
    "imatrix": "an importance matrix, not a model. Name the model's own file",
    "mmproj": "a projector for images or sound, not a language model. Name the model's own file",
}
_MTP_NAMES = {
    "blk.0.nextn.eh_proj.weight": "mtp.fc.weight",
    "blk.0.nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "blk.0.nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "blk.0.nextn.shared_head_norm.weight": "mtp.norm.weight",
}
# Tensors that the config stands for.
_SETTINGS = {"rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"}


class GgufModel:
    """Only `fetch`, or the values of a tensor, bring more than the headers from the hub."""

    def __init__(
        self, name: str, parts: Sequence[GgufPart], modelfile: Modelfile | None = None
    ) -> None:
        self.name, self.parts, self.modelfile = name, parts, modelfile or Modelfile()
        headers = [read_header(part) for part in parts]
        metadata = headers[0].metadata
        stated = _stated_architecture(Config(metadata, name))
        self.architecture = dialects.usual_architecture(stated)
        self._family = _family_of(self.architecture, name)
        entries = dialects.usual_tensors(self._joined(headers), self.architecture)
        # As they are stored, by their names in the file.
        self.entries = {entry.name: entry for entry in entries}
        if len(self.entries) < len(entries):
            raise parts[0].damaged("two of its tensors have the same name")
        self.metadata = Config(
            metadata | dialects.usual_tokenizer(metadata, self.architecture), name
        )
        keys = Config(dialects.usual_keys(metadata, stated), name)
        _refuse_variants(self.metadata, keys)
        self._hyperparameters = Hyperparameters(keys, self.entries)
        self.config = Config(self._family.config(self._hyperparameters), name)
        # By transformers' names, each with its shape and the type that it has once it is loaded.
        self.tensors = self._translated()

    @cached_property
    def vocabulary(self) -> GgufVocabulary:
        return GgufVocabulary(self.metadata, self.config.size("vocab_size"))

    @cached_property
    def generation(self) -> Config:
        return generation_config(self.vocabulary, self.modelfile.parameters)

    @property
    def widening(self) -> str | None:
        """For the user: which types take more memory than they do in the file."""
        entries = [e for e in self.entries.values() if loaded_type(e.format.name) != e.format.name]
        if not entries:
            return None
        types = sorted({entry.format.name for entry in entries})
        before = sum(entry.stop - entry.start for entry in entries)
        after = sum(_loaded_bytes(entry) for entry in entries)
        return (
            f"{self.name} has weights in types that Headlong does not multiply as they are. It "
            f"widens {', '.join(f'{name} to {loaded_type(name)}' for name in types)}, which keeps "
            f"their values and takes {after / 1e6:,.0f} MB in place of {before / 1e6:,.0f} MB. "
            "A file in Q4_K_M or Q8_0 runs at its stored size."
        )

    def digest(self) -> str:
        """Of the start of every tensor, which training or quantizing anew would change."""
        digest = hashlib.sha256(repr(self.modelfile).encode())
        for entry in self.entries.values():
            digest.update(entry.part.read(entry.start, min(entry.stop, entry.start + 1024)))
        return digest.hexdigest()

    def fetch(self) -> dict[str, Tensor]:
        """The tensors, once the files are on this machine."""
        if notice := self.widening:
            warnings.warn(notice, HeadlongWarning, stacklevel=2)
        for part in self.parts:
            _ = part.mapping
        return self.tensors

    def mtp_tensors(self) -> dict[str, Tensor]:
        """Those of the first layer after the model's own, by Qwen3.5's names. After `fetch`."""
        layer = f"blk.{self._hyperparameters.depth}."
        own = (entry for name, entry in self.entries.items() if name.startswith(layer))
        tensors = {entry.name.replace(layer, "blk.0."): tensor_of(entry) for entry in own}
        for restore in self._family.restorations:
            restore(tensors, self.config)
        names = {name: _MTP_NAMES.get(name) or self._family.name_of(name, 1) for name in tensors}
        return {new.replace("model.", "mtp.", 1): tensors[old] for old, new in names.items() if new}

    def _joined(self, headers: list[GgufHeader]) -> list[TensorEntry]:
        entries = [entry for header in headers for entry in header.tensors]
        for number, (part, header) in enumerate(zip(self.parts, headers, strict=True)):
            split = Config(header.metadata, part.name)
            count, place = split.token("split.count", 0) or 1, split.token("split.no", 0)
            if (count, place) != (len(headers), number):
                raise _part_of_split(part.name, place, count)
            if split.token("split.tensors.count", len(entries)) != len(entries):
                raise part.damaged("its other parts are not of the same model")
        return entries

    def _translated(self) -> dict[str, Tensor]:
        depth, blocks = self._hyperparameters.depth, self._hyperparameters.blocks
        unused = tuple(f"blk.{layer}." for layer in range(depth, blocks))
        tensors = {
            name: tensor_of(entry)
            for name, entry in self.entries.items()
            if name not in _SETTINGS and not name.startswith(unused)
        }
        for restore in self._family.restorations:
            restore(tensors, self.config)
        translated, layers = {}, max(depth, self.config.size("num_decoder_layers", depth))
        for name, tensor in tensors.items():
            if (theirs := self._family.name_of(name, layers)) is None:
                raise HeadlongError(
                    f"{self.name} has the tensor {brief(name)}, for which Headlong's "
                    f"{self.architecture} has no use. Without it the answers would be wrong."
                )
            translated[theirs] = replace(tensor, name=theirs)
        return translated


def _stated_architecture(metadata: Config) -> str:
    if number := metadata.token("split.no", 0):
        raise _part_of_split(metadata.where, number, metadata.token("split.count", 0))
    kind = metadata.text("general.type", "model")
    if kind not in _NO_MODELS and metadata.text("general.architecture") == "clip":
        kind = "mmproj"
    if kind in _NO_MODELS:
        raise HeadlongError(f"{metadata.where} is {_NO_MODELS[kind]}.")
    return metadata.text("general.architecture")


def _family_of(architecture: str, name: str) -> GgufFamily:
    if architecture not in FAMILIES:
        raise HeadlongError(
            f"{name} has the architecture {brief(architecture)}. From GGUF, Headlong runs "
            f"{', '.join(FAMILIES)}. {NO_FALLBACK}"
        )
    return FAMILIES[architecture]


def _refuse_variants(metadata: Config, keys: Config) -> None:
    """Models that share a family's name and tensors, and compute something else."""
    if keys.token("pooling_type", 0) or not keys.flag("attention.causal", True):
        raise HeadlongError(f"{keys.where} is a model for embeddings, not for generating text.")
    if metadata.has("prism.hadamard.version"):
        raise HeadlongError(f"{keys.where} needs a Hadamard transform, which Headlong lacks.")


def _part_of_split(name: str, place: int, count: int) -> HeadlongError:
    return HeadlongError(
        f"{name} is part {place + 1} of {count} of a model. Keep all parts in one folder, under "
        f"names that end like -00001-of-{count:05}.gguf."
    )


def _loaded_bytes(entry: TensorEntry) -> int:
    blocks = block_format(loaded_type(entry.format.name))
    weights = math.prod(entry.shape)
    return weights // blocks.weights * blocks.bytes if blocks else 4 * weights
