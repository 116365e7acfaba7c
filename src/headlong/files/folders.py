"""The files in a folder, without those that git or the project ignores."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from headlong.core.errors import HeadlongError
from headlong.files.project import Projects

# Hidden files, Office's lock files, and other people's packages.
_SKIPPED = (".", "~$", "node_modules")


class _IgnoreRules(NamedTuple):
    folder: Path
    patterns: GitIgnoreSpec


def files_in(folder: str, projects: Projects) -> Iterator[str]:
    """In the order of their names. Links are not followed, so nothing outside is reached."""
    real = Path(folder).resolve()
    top = next((one for one in (real, *real.parents) if (one / ".git").exists()), real)
    above = [one for one in reversed(real.parents) if one.is_relative_to(top)]
    rules = [*_rules_in(top, ".git/info/exclude"), *(r for one in above for r in _rules_in(one))]
    try:
        yield from _walk(Path(folder), real, rules, projects)
    except OSError as error:
        raise HeadlongError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _walk(folder: Path, real: Path, rules: list[_IgnoreRules], projects: Projects) -> Iterator[str]:
    rules, settings = [*rules, *_rules_in(real)], projects.of(real)
    own = [_IgnoreRules(settings.folder, _patterns(settings.exclude))] * bool(settings.exclude)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path, is_folder = real / entry.name, entry.is_dir(follow_symlinks=False)
        if entry.name.startswith(_SKIPPED) or _is_ignored(path, is_folder, [*rules, *own]):
            continue
        if is_folder and not (path / "pyvenv.cfg").exists():
            yield from _walk(folder / entry.name, path, rules, projects)
        elif entry.is_file(follow_symlinks=False):
            yield str(folder / entry.name)


def _rules_in(folder: Path, name: str = ".gitignore") -> list[_IgnoreRules]:
    if not (path := folder / name).is_file():
        return []
    lines = os.fsdecode(path.read_bytes()).removeprefix("\N{BYTE ORDER MARK}").splitlines()
    return [_IgnoreRules(folder, _patterns(lines))]


def _patterns(lines: Sequence[str]) -> GitIgnoreSpec:
    def is_valid(line: str) -> bool:
        """git passes over a line such as a lone "!"."""
        try:
            GitIgnoreSpec.from_lines([line])
        except ValueError:
            return False
        return True

    return GitIgnoreSpec.from_lines(filter(is_valid, lines))


def _is_ignored(path: Path, is_folder: bool, rules: Sequence[_IgnoreRules]) -> bool:
    """The nearest file that has a say decides."""
    for folder, patterns in reversed(rules):
        name = path.relative_to(folder).as_posix() + "/" * is_folder
        if (ignored := patterns.check_file(name).include) is not None:
            return ignored
    return False
