"""Every reader of a user's file takes it in any encoding, compressed, or from a pipe."""

import bz2
import gzip
import json
import lzma
import os

import pytest
from files.test_files import inputs, rows_of

from headlong import HeadlongError, HeadlongWarning
from headlong.api.corpus import read_corpus
from headlong.files import sources
from headlong.files.compression import zstd
from headlong.files.document import read_document
from headlong.files.formats import open_rows
from headlong.files.glossary import read_glossary

CODECS = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}
ENGLISH = "The door is green and the house is old."


@pytest.mark.parametrize("lines_before", [0, 10000])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, как дела?", "cp1251"),
        ("Привет, как дела? Дверь зелёная.", "koi8-r"),
        ("你好。今天天气很好。", "gbk"),
        ("今天天氣很好。門是綠色的", "big5"),
        ("東京は晴れです。", "cp932"),
        ("東京は晴れです。", "iso2022_jp"),
        ("똠방각하 입니다. 문은 초록색입니다.", "cp949"),
        ("Καλημέρα", "cp1253"),
        ("הדלת ירוקה.", "cp1255"),
        ("Zażółć gęślą jaźń", "cp1250"),
        ("It is 20 °C.", "cp1252"),
        ("Grüße", "cp1252"),
        ("El niño", "cp1252"),
        ("Il file è vuoto", "cp1252"),
        ("La modalità non è attiva", "cp1252"),
        ("It is 20 °C.\nGrüße", "cp1252"),
    ],
)
def test_older_encodings_are_read_and_named(tmp_path, text, encoding, lines_before):
    lines = [ENGLISH] * lines_before + text.split("\n")
    with pytest.warns(HeadlongWarning, match="is read as"):
        assert inputs(rows_of(tmp_path, "\n".join(lines).encode(encoding))) == lines


def test_a_file_that_is_nearly_as_likely_western_is_refused_and_not_garbled(tmp_path):
    with pytest.raises(HeadlongError, match=r"Windows-1257 or in Windows-1252.*--encoding"):
        rows_of(tmp_path, "A naïve plan.".encode("cp1252"))


@pytest.mark.parametrize("start", range(4))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
def test_a_large_file_may_be_cut_anywhere_for_detection(tmp_path, encoding, start):
    line = "a" * start + "It is 上 😀😀😀" * 30000
    assert inputs(rows_of(tmp_path, line.encode(encoding))) == [line]


def test_one_long_line_of_json_in_shift_jis(tmp_path):
    rows = [{"input": f'{ENGLISH * (n % 30)}"表示する機能"\nです'} for n in range(400)]
    with pytest.warns(HeadlongWarning, match="cp932"):
        found = rows_of(tmp_path, json.dumps(rows, ensure_ascii=False).encode("cp932"), "a.json")
    assert [row.columns for row in found] == rows


@pytest.mark.parametrize("line", ["\x1b[31mred\x1b[0m", "GIF89a is a format", "a\x0cb\x07"])
def test_ascii_is_never_taken_for_anything_else(tmp_path, line):
    assert inputs(rows_of(tmp_path, line)) == [line]


def test_a_late_bad_byte_is_named_by_its_line(tmp_path):
    with pytest.raises(HeadlongError, match=r"Line 200001 of .* not text in utf-8"):
        rows_of(tmp_path, "Grüße\n".encode() * 200000 + b"Gr\xfc\xdfe\n")


@pytest.mark.parametrize("suffix", CODECS)
def test_compressed_files_are_what_they_hold(tmp_path, suffix):
    def saved(name, text):
        (path := tmp_path / f"{name}{suffix}").write_bytes(CODECS[suffix].compress(text.encode()))
        return path

    table = saved("a.csv", "id,input\n1,Café\n").read_bytes()
    for name in (f"a.CSV{suffix.upper()}", "piped"):
        assert [row.columns for row in rows_of(tmp_path, table, name)] == [
            {"id": "1", "input": "Café"}
        ]
    with pytest.raises(HeadlongError, match="Cannot unpack"):
        rows_of(tmp_path, table[:-6], f"a.csv{suffix}")
    assert read_corpus(saved("a.jsonl", '{"text": "a"}\n{"text": "b"}')) == ["a", "b"]
    assert read_glossary(str(saved("a.json", '{"door": "Tor"}'))) == {"door": "Tor"}
    assert sources.read_text(str(saved("a.txt", "Café"))) == "Café"
    with pytest.raises(HeadlongError, match="is compressed"):
        read_document(str(saved("a.md", "Café")))


def test_unpacking_stops_at_the_limit(tmp_path):
    (path := tmp_path / "a.txt.bz2").write_bytes(bz2.compress(b"a\n" * 2**20) * 10**4)
    with pytest.raises(HeadlongError, match="unpacks to more than 64 MiB"):
        read_corpus(path)
    with pytest.raises(HeadlongError, match=r"unpacks to more than \d+ MiB. Unpack it first"):
        rows_of(tmp_path, gzip.compress(b"a" * 2**20) * 100)


def test_a_corpus_may_come_from_a_pipe():
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe:
        pipe.write('{"text": "a", "line": 1}\n')
    assert read_corpus(f"/dev/fd/{reading}") == ["a"]
    os.close(reading)


def test_rows_are_those_from_the_start(tmp_path):
    (path := tmp_path / "a.txt").write_text("a\n" * 10**4)
    with open_rows(str(path), None, None, ["input"]) as read:
        path.write_text("b\n")
        assert inputs(read()) == ["a"] * 10**4


def test_a_file_that_changes_while_it_is_copied_is_refused(tmp_path, monkeypatch):
    def growing(*given, copy=sources._copy):
        fits = copy(*given)
        with (tmp_path / "in.txt").open("a") as file:
            file.write("more\n")
        return fits

    monkeypatch.setattr(sources, "_copy", growing)
    with pytest.raises(HeadlongError, match="changed while it was read"):
        rows_of(tmp_path, "a\n")
