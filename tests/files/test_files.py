"""Input files as people save them, and the templates that their rows fill."""

import json

import pytest

from headlong import HeadlongError, HeadlongWarning
from headlong.files import records
from headlong.files.formats import open_rows
from headlong.files.records import Record
from headlong.files.results import json_line, result_row
from headlong.files.template import Template

LINES = ["Café “Olé” costs €5", "  two\u00a0words", "last"]


def rows_of(tmp_path, content, name="in.txt", encoding=None):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with open_rows(str(path), None, encoding, ["input"]) as read:
        return list(read())


def inputs(rows):
    return [row.columns["input"] for row in rows]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \t\n", "\n\n \n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encodings_and_line_ends(tmp_path, encoding, line_end):
    assert inputs(rows_of(tmp_path, line_end.join(LINES).encode(encoding))) == LINES
    as_json = line_end.join(json.dumps({"input": line}, ensure_ascii=False) for line in LINES)
    assert inputs(rows_of(tmp_path, (as_json + line_end).encode(encoding), "rows")) == LINES


def test_windows_1252_is_read_with_a_warning(tmp_path):
    with pytest.warns(HeadlongWarning, match="Windows-1252"):
        assert inputs(rows_of(tmp_path, "\n".join(LINES).encode("cp1252"))) == LINES
    assert inputs(rows_of(tmp_path, "東京".encode("shift_jis"), encoding="shift_jis")) == ["東京"]


def test_only_line_ends_end_a_line(tmp_path):
    assert inputs(rows_of(tmp_path, "a\u2028b\x0cc\x85d")) == ["a\u2028b\x0cc\x85d"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("é\n".encode() + "é".encode("cp1252"), {}, "Line 2 .* not text in utf-8"),
        ("Köln\n".encode() * 9 + b"Gr\xfc\xdfe\n", {}, "partly UTF-8, but the line 'Gr"),
        (b"PK\x03\x04\x00\x00" + b"x" * 99, {}, "zip archive"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", {}, "not a text file"),
        (b"a line\n" * 9 + b"a\0\n", {}, "line 10 has a NUL"),
        (b"\xe9", {"encoding": "utf-8"}, "not text in utf-8"),
        (b"a", {"encoding": "klingon"}, "no text encoding"),
        (b'{\n"rows": [\n]\n}', {"name": "piped"}, "line 1 .* must be an array of rows"),
        (b'[\n{"input": "a"},\n{"input" 1}]', {"name": "a.json"}, "line 3 .* Expecting ':'"),
        (b'[\n{"input": "a"}\n{"input": "b"}]', {"name": "a.json"}, "line 3 .* comma"),
        (b'// May\n["a"]', {"name": "a.json"}, "line 1 .* starts with '/'"),
        (b'["a"', {"name": "a.json"}, "closing bracket is missing"),
        (b'["a"]\n["b"]', {"name": "a.json"}, "line 2 .* more after the array"),
        (b"[" * 10**5, {"name": "a.json"}, "nested"),
        (b"a,b\n1,2\n", {"name": "table.csv"}, "no header .* Line 1 has: a, b"),
        (b"Input\nid,input\n1,a\n", {"name": "table.csv"}, "Line 1 or line 2"),
        (b"input,Input\na,b\n", {"name": "table.csv"}, "two columns named 'input'"),
        (b"PK", {"name": "table.xlsx"}, "damaged"),
        (b"PK", {"name": "table.ods"}, "Save it as XLSX or CSV"),
        (b"PAR1 and no more", {"name": "table.parquet"}, "Cannot read .* as Parquet"),
    ],
)
def test_files_that_are_refused(tmp_path, content, options, message):
    with pytest.raises(HeadlongError, match=message):
        rows_of(tmp_path, content, **options)


def test_a_bad_line_is_one_bad_row(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_TEXT_LENGTH", 30000)
    bad = {
        "{broken": "not JSON",
        "[1]": "JSON object",
        '{"a":' * 70 + "1" + "}" * 70: "nested",
        "[" * 20000: "nested",
        '{"a": 1e999}': "too large",
        "x" * 70000: "more than 30000 characters",
    }
    *failed, last = rows_of(tmp_path, "\n".join([*bad, "", '{"input": NaN}']), "in.jsonl")
    for row, problem in zip(failed, bad.values(), strict=True):
        assert problem in row.problem
    assert (last.line, last.columns) == (8, {"input": None})


def test_braces_stay_text():
    template = Template('{"key": {Input}} {n} {0.__class__} {}', ["input", "n"], "--template")
    assert template.fill({"input": "{n} \\1", "n": 3}) == '{"key": {n} \\1} 3 {0.__class__} {}'


def test_double_braces_make_a_name_text():
    text = r"Keep {{name}}, {{{user}}} and {{ city }} in \emph{{input}}"
    filled = Template(text, ["input"], "--template").fill({"input": "it"})
    assert filled == r"Keep {name}, {{user}} and {{ city }} in \emph{it}"


def test_templates_that_do_not_fit():
    with pytest.raises(HeadlongError, match=r"names none of the input's columns.*: text"):
        Template("{input}", ["text"], "--template")
    for name in ("lnag", "target language", " langs", "text!r", "first nmae (EN)"):
        with pytest.raises(HeadlongError, match="columns are: text, lang, first name"):
            Template(f"{{{name}}}: {{text}}", ["text", "lang", "first name (EN)"], "--template")
    with pytest.raises(HeadlongError, match=r"no value for \{lang\}"):
        Template("{lang}: {text}", ["text", "lang"], "--template").fill({"text": "a"})
    with pytest.raises(HeadlongError, match="could mean"):
        Template("{text}", ["Text", "TEXT"], "--template").fill({"Text": "a", "TEXT": "b"})


def test_no_column_is_lost_to_a_result_s_field():
    columns = {"text": "a", "input_text": "b", "line": "\ud800\u2028"}
    line = json_line(result_row(Record(4, columns), HeadlongError("No.")))
    assert len(line.encode().decode().splitlines()) == 1
    assert json.loads(line) == {
        "input_input_text": "a",
        "input_text": "b",
        "input_line": "\ud800\u2028",
        "error": "No.",
        "line": 4,
        "format_version": 2,
    }


def test_json_lines_are_known_despite_a_bad_first_row(tmp_path):
    first, second = rows_of(tmp_path, '{"input": "a",}\n{"input": "b"}', "piped")
    assert "not JSON" in first.problem
    assert second.columns == {"input": "b"}
