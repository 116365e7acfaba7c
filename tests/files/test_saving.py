"""A document is written back as it was saved: in its encoding, and with all that belongs to it."""

import errno
import os
import resource
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from headlong import HeadlongError, HeadlongWarning
from headlong.core.atomic import replace_file
from headlong.files.document import read_document

OLD, NEW = "She have a dog.\n", "She has a dog, and a cat too.\n"
ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Python has xattrs only on Linux.")


def acl_for(user):
    """The owner and that user may read and write. Nobody else may, although the mode is 0o660."""
    entries = [(0x01, 6, -1), (0x02, 6, user), (0x04, 0, -1), (0x10, 6, -1), (0x20, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def access_to(path):
    status, attributes = path.stat(), {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return status.st_uid, status.st_gid, status.st_mode, attributes


@pytest.fixture(params=["one name", "two names"])
def names(request, tmp_path):
    (path := tmp_path / "a.md").write_text(OLD)
    if request.param == "two names":
        (tmp_path / "b.md").hardlink_to(path)
    return sorted(tmp_path.iterdir())


def contents(folder):
    return {path: path.read_text() for path in folder.iterdir()}


@linux_only
@pytest.mark.parametrize("own_acl", [True, False])
def test_nobody_gains_access_and_nothing_is_dropped(names, tmp_path, own_acl):
    path = names[0]
    path.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(path, 1234, 2345)
    os.setxattr(path, "user.origin", b"Ann")
    if own_acl:
        os.setxattr(path, ACL, acl_for(4321))
    os.setxattr(tmp_path, DEFAULT_ACL, acl_for(5555))
    before, seen = access_to(path), []

    def look(_, event, function):
        if event == "c_return" and getattr(function, "__module__", None) in ("posix", "_io", "io"):
            seen.extend(access_to(other) for other in tmp_path.iterdir() if other not in names)

    document = read_document(str(path))
    sys.setprofile(look)
    try:
        document.write(NEW.encode())
    finally:
        sys.setprofile(None)
    assert (contents(tmp_path), access_to(path)) == (dict.fromkeys(names, NEW), before)
    assert seen
    for user, group, mode, attributes in seen:
        as_before = ((user, group, mode), attributes.get(ACL)) == (before[:3], before[3].get(ACL))
        assert mode & 0o077 == 0 or as_before


@linux_only
@pytest.mark.parametrize("call", ["chown", "setxattr", "replace"])
def test_a_file_that_cannot_be_copied_whole_is_written_in_place(tmp_path, monkeypatch, call):
    def refuse(*_):
        raise PermissionError

    (path := tmp_path / "a.md").write_text(NEW)
    os.setxattr(path, "user.origin", b"Ann")
    before = access_to(path)
    monkeypatch.setattr(os, call, refuse)
    read_document(str(path)).write(OLD.encode())
    assert (contents(tmp_path), access_to(path)) == ({path: OLD}, before)


def test_a_write_that_stops_half_way_loses_nothing(names, tmp_path):
    document, limits = read_document(str(names[0])), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(OLD) + 4, limits[1]))
    try:
        with pytest.raises(HeadlongError, match="File too large"):
            document.write(NEW.encode())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == dict.fromkeys(names, OLD)


def test_a_file_that_cannot_be_restored_keeps_its_backup(tmp_path, monkeypatch):
    def broken(*_):
        raise OSError(errno.EIO, "Input/output error")

    (path := tmp_path / "a.md").write_text(OLD)
    (tmp_path / "b.md").hardlink_to(path)
    monkeypatch.setattr(os, "ftruncate", broken)
    with pytest.raises(HeadlongError, match="Its old content is in") as caught:
        read_document(str(path)).write(NEW.encode())
    assert Path(str(caught.value).split(" is in ")[1].removesuffix(".")).read_text() == OLD


def test_writers_of_one_file_never_mix_and_leave_nothing_behind(tmp_path):
    path, versions = tmp_path / "a", [letter * size for size, letter in enumerate("abcd", 9000)]
    (tmp_path / "a.part").write_text("left by a killed writer" * 1000)

    def write(text):
        replace_file(path, text.encode())
        return path.read_text()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write, versions * 25)) <= set(versions)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, как дела?", "cp1251"),
        ("你好。今天天气很好。", "gbk"),
        ("東京は晴れです。C:\\docs ~", "cp932"),
        ("Die Tür ist grün. Grüße!", "cp1252"),
    ],
)
def test_a_document_keeps_its_encoding(tmp_path, text, encoding):
    (path := tmp_path / "a.md").write_bytes(f"{text}\r\n{OLD}".encode(encoding))
    with pytest.warns(HeadlongWarning, match="not Unicode"):
        document = read_document(str(path))
    assert document.text == f"{text}\r\n{OLD}"
    document.write(document.encoded(document.text.replace(OLD, NEW)))
    assert path.read_bytes() == f"{text}\r\n{NEW}".encode(encoding)


def test_ascii_is_written_as_utf_8(tmp_path):
    (path := tmp_path / "a.md").write_text("a cafe\n")
    read_document(str(path)).write(read_document(str(path)).encoded("a café\n"))
    assert path.read_bytes() == "a café\n".encode()
