"""Where a checkpoint's files are: in a folder, in the hub's cache, or still on the hub."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from headlong.checkpoint import foreign
from headlong.checkpoint.config import Config
from headlong.checkpoint.gguf import local, ollama
from headlong.checkpoint.gguf.choosing import is_gguf
from headlong.checkpoint.gguf.hub import HubSnapshot, parts_on_hub
from headlong.checkpoint.gguf.model import GgufModel
from headlong.checkpoint.hub_failures import hub_failure
from headlong.checkpoint.lora_config import ADAPTER_CONFIG
from headlong.core.errors import HeadlongError, first_line

_HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?", re.ASCII)
_WEIGHTS = re.compile(r".*\.safetensors|pytorch_model.*\.bin")


class Files(ABC):
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        # Files that were not found and may yet exist, each with why the hub could not tell.
        self.unchecked: dict[str, str] = {}

    @abstractmethod
    def find(self, filename: str) -> Path | None:
        """A local path to the file, or None if the checkpoint has no such file."""


class Folder(Files):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))

    def find(self, filename: str) -> Path | None:
        path = Path(self.name, filename)
        return path if os.path.isfile(path) else None  # noqa: PTH113 (it never raises)


class GgufFiles(Files):
    """All that other checkpoints have in files of their own is in `gguf`."""

    def __init__(self, gguf: GgufModel) -> None:
        super().__init__(gguf.name)
        self.gguf = gguf

    def find(self, filename: str) -> Path | None:
        return None


class HubRepository(Files):
    """Asks the hub only about files of which its cache knows nothing."""

    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(name, revision)
        # Why the hub cannot be asked, once it has failed.
        self._failure: str | None = None
        self._asked_for_listing = False
        if config := self.find("config.json") or self.find(ADAPTER_CONFIG):
            # A snapshot's folder is named after its commit. All files must come from that one.
            self.revision = config.parent.name

    def find(self, filename: str) -> Path | None:
        import huggingface_hub as hub

        try:
            cached = hub.try_to_load_from_cache(self.name, filename, revision=self.revision)
        except (ValueError, OSError) as error:
            raise self._cannot_get(filename, first_line(error).rstrip(".")) from None
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        listing = self._listing()
        if listing is not None and filename not in listing:
            return None
        if self._failure is None:
            try:
                return self._download(filename)
            except Exception as error:  # The hub's client lets its transports' own errors through.
                self._failure = hub_failure(error, self.revision)
        if listing is not None or (filename == "config.json" and not self._has_adapter()):
            raise self._cannot_get(filename, self._failure)
        self.unchecked[filename] = self._failure
        return None

    def _has_adapter(self) -> bool:
        import huggingface_hub as hub

        return isinstance(
            hub.try_to_load_from_cache(self.name, ADAPTER_CONFIG, revision=self.revision), str
        )

    def would_download(self, filename: str) -> bool:
        """Whether `find` would ask the hub for it."""
        import huggingface_hub as hub

        cached = hub.try_to_load_from_cache(self.name, filename, revision=self.revision)
        listing = self._listing()
        return cached is None and self._failure is None and (listing is None or filename in listing)

    def _listing(self) -> set[str] | None:
        """The names of all the commit's files, which `hf download` leaves in the cache."""
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            return {file.path for file in get_cached_repo_tree(self.name, revision=self.revision)}
        except errors.CachedRepoTreeNotFoundError:
            return None

    def _download(self, filename: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import errors

        try:
            return Path(hub.hf_hub_download(self.name, filename, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            # A mirror's "no such file" lacks the headers by which the hub's client knows one.
            cause = error.__cause__
            absent = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404
            if not absent:
                raise
            self._ask_for_listing()
            # Such a mirror says the same of a repository that it lacks.
            if filename == "config.json" and not (
                self._listing() or self._download(ADAPTER_CONFIG)
            ):
                raise
        return None

    def _ask_for_listing(self) -> None:
        import huggingface_hub as hub
        from huggingface_hub.utils.tqdm import disable_progress_bars

        if not self._asked_for_listing:
            # The cache does not note what a mirror lacks, so a load offline needs the listing.
            self._asked_for_listing = True
            with suppress(Exception), disable_progress_bars():  # Not every mirror lists files.
                hub.snapshot_download(
                    self.name, revision=self.revision, allow_patterns="config.json"
                )

    def _cannot_get(self, filename: str, cause: str) -> HeadlongError:
        return HeadlongError(f"Cannot get {filename} of {self.name!r}: {cause}.")


def already_here(name: str) -> Folder | None:
    """The folder of that name, or the cached copy of that repository. The hub is not asked."""
    import huggingface_hub as hub

    if name and os.path.isdir(name):  # noqa: PTH112 (it never raises)
        return Folder(Path(name))
    try:
        config = hub.try_to_load_from_cache(name, "config.json")
    except ValueError:  # It is no hub name.
        return None
    return Folder(Path(config).parent) if isinstance(config, str) else None


def missing(files: Files, message: str) -> HeadlongError:
    """The error for a file that is needed and was not found."""
    if files.unchecked:
        filename, cause = next(iter(files.unchecked.items()))
        message = f"The cache holds only a part of {files.name}. Cannot get {filename}: {cause}."
    return HeadlongError(message)


def find_config(files: Files, filename: str) -> Config | None:
    if isinstance(files, GgufFiles) and filename == "config.json":
        return files.gguf.config
    if isinstance(files, GgufFiles) and filename == "generation_config.json":
        return files.gguf.generation
    return Config.read(path) if (path := files.find(filename)) else None


def model_config(files: Files) -> Config:
    if (config := find_config(files, "config.json")) is None:
        raise HeadlongError(f"{files.name} has no config.json, so it is not a Hugging Face model.")
    return config


def require_checked(files: Files, filenames: Iterable[str]) -> None:
    """For files that need not exist, but would change the answers if they did."""
    for filename in filenames:
        if filename in files.unchecked:
            raise HeadlongError(
                f"Cannot tell whether {files.name} has {filename}, which would change its answers: "
                f"{files.unchecked[filename]}. Run `hf download {files.name}` while the hub can be "
                "reached, or name the folder of a complete copy."
            )


def locate(model: object, revision: str | None) -> Files:
    if not isinstance(model, str | os.PathLike) or not str(model):
        raise HeadlongError("Name the model by its hub name or by its path.")
    if (files := _on_disk(model)) is not None:
        if revision is not None:
            kind = "a folder" if isinstance(files, Folder) else "on disk"
            raise HeadlongError(
                f"{files.name} is {kind}, so it has no revisions: leave revision out."
            )
        return files
    if url := foreign.of_url(str(model)):
        raise url.error(model)
    name, _, tag = str(model).partition(":")
    if is_gguf(name):
        raise HeadlongError(f"There is no file {name}. A file on the hub is OWNER/REPO:FILE.")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(name := name.removeprefix("hf.co/")):
        raise HeadlongError(f"There is no folder {model}, and that is not a hub name either.")
    if tag and "/" not in name:
        raise HeadlongError(
            f"There is no folder {name}. For a model of Ollama, write {ollama.PREFIX}{model}."
        )
    if tag or not (files := _checkpoint_on_hub(name, revision)):
        return GgufFiles(GgufModel(model, parts_on_hub(name, tag or None, revision)))
    return files


def gguf_digest(model: str) -> str | None:
    """None unless the name is that of a model in GGUF that can be read from disk."""
    with suppress(HeadlongError):
        if isinstance(files := _on_disk(model), GgufFiles):
            return files.gguf.digest()
    return None


def _on_disk(model: str | os.PathLike[str]) -> Files | None:
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (it never raises)
    if os.path.isdir(path):  # noqa: PTH112
        others = [one.name for one in path.glob("*")] if local.gguf_names(path) else None
        if others is None or _is_checkpoint(others):
            return Folder(path)
        return GgufFiles(GgufModel(str(path), local.parts_in_folder(path, None)))
    if local.is_gguf_file(path):
        return GgufFiles(GgufModel(str(path), local.parts_of_file(path)))
    if os.path.exists(path):  # noqa: PTH110
        raise foreign.of_file(path).error(path)
    if isinstance(model, str) and model.startswith(ollama.PREFIX):
        return GgufFiles(GgufModel(model, *ollama.find_in_ollama(model)))
    folder, _, tag = str(path).rpartition(":")
    if tag and os.path.isdir(folder):  # noqa: PTH112
        return GgufFiles(GgufModel(str(path), local.parts_in_folder(Path(folder), tag)))
    return None


def _checkpoint_on_hub(name: str, revision: str | None) -> HubRepository | None:
    """None for a repository of GGUF files. Many of those have a config.json too."""
    if "gguf" not in name.lower():
        files = HubRepository(name, revision)
        if files.find("config.json") or files.find(ADAPTER_CONFIG):
            return files
    snapshot = HubSnapshot.cached(name, revision)
    if snapshot is None or not any(
        is_gguf(one) or _WEIGHTS.fullmatch(one) for one in snapshot.names
    ):
        try:
            snapshot = HubSnapshot.listed(name, revision)
        except HeadlongError:
            with suppress(HeadlongError):  # Not every mirror lists files.
                return HubRepository(name, revision)
            raise
    if _is_checkpoint(snapshot.names) or not any(map(is_gguf, snapshot.names)):
        return HubRepository(name, revision)
    return None


def _is_checkpoint(names: Collection[str]) -> bool:
    """Weights for transformers, or an adapter, come before any GGUF files beside them."""
    has_weights = any(map(_WEIGHTS.fullmatch, names))
    return ADAPTER_CONFIG in names or ("config.json" in names and has_weights)
