"""GGUF files on the hub. It is asked only about what its cache lacks."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from headlong.checkpoint.gguf.choosing import choose, listed, split_names
from headlong.checkpoint.gguf.parts import GgufPart, LocalPart
from headlong.checkpoint.hub_failures import hub_failure
from headlong.checkpoint.hub_ranges import read_range
from headlong.core.errors import HeadlongError, brief


class HubSnapshot(NamedTuple):
    """One commit of a repository, as the cache knows it."""

    repository: str
    folder: Path
    # Of all its files. None if the cache has no listing.
    sizes: Mapping[str, int] | None

    @staticmethod
    def cached(repository: str, revision: str | None) -> "HubSnapshot | None":
        import huggingface_hub as hub

        try:
            folder = hub.snapshot_download(
                repository, revision=revision, local_files_only=True, allow_patterns=[]
            )
        except (OSError, ValueError):
            return None
        return HubSnapshot._at(repository, Path(folder))

    @staticmethod
    def listed(repository: str, revision: str | None) -> "HubSnapshot":
        """Fetching one small file leaves the commit and its listing in the cache."""
        import huggingface_hub as hub
        from huggingface_hub.utils.tqdm import disable_progress_bars

        try:
            with disable_progress_bars():
                folder = hub.snapshot_download(
                    repository, revision=revision, allow_patterns=".gitattributes"
                )
        except Exception as error:  # The hub's client lets its transports' own errors through.
            # The hub is out of reach, and the cache has a listing but not that file.
            if isinstance(error, hub.errors.IncompleteSnapshotError) and (
                cached := HubSnapshot.cached(repository, revision)
            ):
                return cached
            cause = hub_failure(error, revision)
            raise HeadlongError(f"Cannot list the files of {repository!r}: {cause}.") from None
        return HubSnapshot._at(repository, Path(folder))

    @staticmethod
    def _at(repository: str, folder: Path) -> "HubSnapshot":
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            files = get_cached_repo_tree(repository, revision=folder.name)
        except errors.CachedRepoTreeNotFoundError:
            return HubSnapshot(repository, folder, None)
        return HubSnapshot(repository, folder, {file.path: file.size for file in files})

    @property
    def names(self) -> list[str]:
        return self.downloaded if self.sizes is None else list(self.sizes)

    @property
    def downloaded(self) -> list[str]:
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        return [path.relative_to(self.folder).as_posix() for path in paths]

    def parts(self, tag: str | None) -> list[GgufPart]:
        return [self._part(name) for name in split_names(choose(self.names, tag, self.repository))]

    def _part(self, name: str) -> GgufPart:
        if name in self.downloaded:
            return LocalPart(self.folder / name)
        if self.sizes is None or name not in self.sizes:
            raise HeadlongError(f"The part {brief(name)} of {self.repository} is missing.")
        return _RemotePart(self, name, self.sizes[name])


def parts_on_hub(repository: str, tag: str | None, revision: str | None) -> list[GgufPart]:
    cached = HubSnapshot.cached(repository, revision)
    # The default depends on all of the repository's files, not on those that happen to be here.
    if cached and (tag or cached.sizes is not None):
        with suppress(HeadlongError):  # The repository may have gained the file since.
            return cached.parts(tag)
    try:
        snapshot = HubSnapshot.listed(repository, revision)
    except HeadlongError:
        if cached is None:
            raise
        snapshot = cached
    try:
        return snapshot.parts(tag)
    except HeadlongError as error:
        if snapshot.sizes is not None:
            raise
        raise HeadlongError(f"The hub cannot be reached, and in its cache {error}") from None


class _RemotePart(GgufPart):
    def __init__(self, snapshot: HubSnapshot, filename: str, size: int) -> None:
        super().__init__(f"{brief(filename)} of {snapshot.repository!r}", size)
        self._snapshot, self._filename = snapshot, filename

    def read(self, start: int, stop: int) -> bytes:
        repository, commit = self._snapshot.repository, self._snapshot.folder.name
        try:
            data = read_range(repository, self._filename, commit, start, stop)
        except Exception as error:  # The hub's client lets its transports' own errors through.
            raise self._cannot_get(error) from None
        if len(data) < stop - start:
            raise HeadlongError(f"Cannot get {self.name}: the hub sent only a part of it.")
        return data

    def fetch(self) -> Path:
        from huggingface_hub import hf_hub_download

        repository, commit = self._snapshot.repository, self._snapshot.folder.name
        try:
            return Path(hf_hub_download(repository, self._filename, revision=commit))
        except Exception as error:
            raise self._cannot_get(error) from None

    def _cannot_get(self, error: Exception) -> HeadlongError:
        cause = hub_failure(error, self._snapshot.folder.name)
        others = listed(self._snapshot.downloaded)
        return HeadlongError(
            f"Cannot get {self.name}: {cause}." + f" The cache holds {others}." * bool(others)
        )
