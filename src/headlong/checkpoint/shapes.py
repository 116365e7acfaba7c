"""A checkpoint's weights as their headers describe them, while they are still on the hub."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from headlong.checkpoint.block_formats import block_format
from headlong.checkpoint.config import MAX_FILE_BYTES, Config
from headlong.checkpoint.files import Files, GgufFiles, HubRepository, model_config
from headlong.checkpoint.gguf.parts import LocalPart
from headlong.checkpoint.hub_failures import hub_failure
from headlong.checkpoint.hub_ranges import read_range
from headlong.checkpoint.tensors import MAPPED_TYPES, Tensor, read_pickled, read_safetensors
from headlong.checkpoint.weights import Weights, fetch_weights
from headlong.core.errors import HeadlongError

_CONFIG_TYPES = {"bfloat16": "BF16", "float16": "F16"}


class WithoutDownloads(Files):
    """Finds a file of weights that is only on the hub, and reads no more than its header."""

    def __init__(self, files: Files) -> None:
        super().__init__(files.name, files.revision)
        self.files, self.unchecked = files, files.unchecked
        # Those that were found, by the paths that stand for them, with their sizes.
        self.remote: dict[Path, int] = {}

    def find(self, filename: str) -> Path | None:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        files = self.files
        heavy = filename.endswith((".safetensors", ".bin"))
        if not (heavy and isinstance(files, HubRepository) and files.would_download(filename)):
            return files.find(filename)
        try:
            url = hf_hub_url(self.name, filename, revision=self.revision)
            self.remote[Path(filename)] = get_hf_file_metadata(url).size or 0
        except Exception as error:  # The hub's client lets its transports' own errors through.
            if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404:
                return None
            raise self._cannot_get(filename, hub_failure(error, self.revision)) from None
        return Path(filename)

    def read(self, path: Path) -> list[Tensor]:
        if path not in self.remote:
            return (read_pickled if path.suffix == ".bin" else read_safetensors)(path)
        try:
            size = int.from_bytes(read_range(self.name, str(path), self.revision, 0, 8), "little")
            if not 0 < size <= MAX_FILE_BYTES:
                raise ValueError("its header is damaged")
            header = json.loads(read_range(self.name, str(path), self.revision, 8, 8 + size))
            header.pop("__metadata__", None)
            return [placeholder(name, one["dtype"], one["shape"]) for name, one in header.items()]
        except Exception as error:
            raise self._cannot_get(str(path), hub_failure(error, self.revision)) from None

    def _cannot_get(self, filename: str, cause: str) -> "UnknownShapesError":
        return UnknownShapesError(f"Cannot get {filename} of {self.name!r}: {cause}.")


class UnknownShapesError(HeadlongError):
    """The hub did not give a header. Nothing is known against the model."""


class _AssumedWeights(Weights):
    """Has whatever it is asked for, in the config's type. A pickle has no header to tell more."""

    def __init__(self, name: str, config: Config) -> None:
        super().__init__(name, {})
        stated = config.values.get("dtype") or config.values.get("torch_dtype")
        self._dtype, self._made = _CONFIG_TYPES.get(str(stated), "F32"), dict[str, Tensor]()
        self._ties = config.values.get("tie_word_embeddings") is not False

    def renamed(self, rename: object) -> Weights:
        return self

    def tied(self, name: str, group: Sequence[str], *shape: int) -> Tensor:
        apart = not group or (not self._ties and name.startswith("lm_head"))
        return self.tensor(name if apart else group[0], *shape)

    def tensor(self, name: str, *shape: int, dtype: str | None = None) -> Tensor:
        return self._made.setdefault(name, placeholder(name, dtype or self._dtype, shape))


def read_shapes(files: Files) -> tuple[Weights, int]:
    """The weights, and the bytes that loading would download. Those on disk are the real ones."""
    config = model_config(files)
    if isinstance(files, GgufFiles):
        remote = [part.size for part in files.gguf.parts if not isinstance(part, LocalPart)]
        tensors = files.gguf.tensors
        if remote:
            tensors = _named(placeholder(n, one.dtype, one.shape) for n, one in tensors.items())
        return Weights(files.name, tensors), sum(remote)
    headers = WithoutDownloads(files)
    read, paths = fetch_weights(headers)
    download = sum(headers.remote.get(path, 0) for path in paths)
    if read is read_pickled and headers.remote:
        return _AssumedWeights(files.name, config), download
    tensors = _named(tensor for path in paths for tensor in headers.read(path))
    if headers.remote and config.values.get("tie_word_embeddings") is False:
        # Or the head would pass for a copy of the embedding.
        for name in filter(lambda name: name.endswith("lm_head.weight"), tensors):
            tensors[name] = placeholder(name, tensors[name].dtype, tensors[name].shape, 1)
    return Weights(files.name, tensors), download


def placeholder(name: str, dtype: str, shape: Sequence[int], value: int = 0) -> Tensor:
    """All of its weights are one number in memory."""
    if blocks := block_format(dtype):
        one, shape = np.zeros((), blocks.dtype), (*shape[:-1], shape[-1] // blocks.weights)
    else:
        one = np.array(value, MAPPED_TYPES.get(dtype, np.uint8))
    return Tensor(name, dtype, np.broadcast_to(one, shape))


def _named(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    return {tensor.name: tensor for tensor in tensors}
