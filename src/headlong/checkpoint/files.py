"""Where a checkpoint's files are: in a folder, in the hub's cache, or still on the hub."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from headlong.checkpoint.config import Config
from headlong.core.errors import HeadlongError, first_line

_HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?", re.ASCII)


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


class HubRepository(Files):
    """Asks the hub only about files of which its cache knows nothing."""

    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(name, revision)
        # Why the hub cannot be asked, once it has failed.
        self._failure: str | None = None
        self._asked_for_listing = False
        if config := self.find("config.json"):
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
                self._failure = self._cause(error)
        if filename == "config.json" or listing is not None:
            raise self._cannot_get(filename, self._failure)
        self.unchecked[filename] = self._failure
        return None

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
        from huggingface_hub.utils.tqdm import disable_progress_bars

        try:
            return Path(hub.hf_hub_download(self.name, filename, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            # A mirror's "no such file" lacks the headers by which the hub's client knows one.
            cause = error.__cause__
            absent = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404
            if not absent or filename == "config.json":
                raise
        if not self._asked_for_listing:
            # Nor does the cache then note the absence, so a later load offline needs the listing.
            self._asked_for_listing = True
            with suppress(Exception), disable_progress_bars():  # Not every mirror lists files.
                hub.snapshot_download(
                    self.name, revision=self.revision, allow_patterns="config.json"
                )
        return None

    def _cause(self, error: Exception) -> str:
        from huggingface_hub import errors

        match error:
            case errors.LocalEntryNotFoundError():
                cause = first_line(error.__cause__ or error).rstrip(".")
                return f"it is not in the cache, and the hub did not give it ({cause})"
            case errors.GatedRepoError():
                return "the model is gated. Accept its terms on the hub, then run `hf auth login`"
            case errors.RepositoryNotFoundError():
                return "there is no such folder, and the hub has no such public model"
            case errors.RevisionNotFoundError():
                return f"the hub has no revision {self.revision!r} of it"
        return first_line(error).rstrip(".")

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
        raise HeadlongError("Name the model by its hub name or by the path of its folder.")
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (it never raises)
    if os.path.isdir(path):  # noqa: PTH112
        if revision is not None:
            raise HeadlongError(f"{path} is a folder, so it has no revisions: leave revision out.")
        return Folder(path)
    if os.path.exists(path):  # noqa: PTH110
        raise HeadlongError(
            f"{path} is a file. Name the folder that holds the model's config.json."
        )
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model):
        raise HeadlongError(f"There is no folder {path}, and that is not a hub name either.")
    return HubRepository(model, revision)
