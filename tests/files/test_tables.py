"""A table gives the rows that its author meant, or an error that says why it cannot."""

import csv
import io
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headlong import HeadlongError
from headlong.files.formats import open_rows
from headlong.files.glossary import read_glossary
from headlong.files.results import ResultLayout

UNQUOTED = 'id\ttext\n1\t"Come in.\n2\tThe door is open.\n3\tSit down."\n'
SPEECH = ['"Come in.', "The door is open.", 'Sit down."']


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def rows(content, name="a.csv", column="text", file_format=None):
        (folder / name).write_bytes(content.encode())
        with open_rows(str(folder / name), file_format, None, [column]) as records:
            return list(records())

    return rows


def texts(rows, column="text"):
    return [row.columns[column] for row in rows]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ('id,"Customer\nname",text\n1,Ann,The door.\n', 3),
        ('"Row\r\nnumber";text;"Sent\r\nby"\r\n1;The door.;Ann\r\n', 4),
        ('"A title with\ntext\nin it",\n,\nid,text\n1,The door.\n', 6),
        ('"An open quote\nid,text\n1,"The door."\n', 3),
        ("Exported,2026-01-02\nBy:,Ann\nid,text\n1,The door.\n", 4),
        ("Customer,,Letter\nid,name,text\n1,Ann,The door.\n", 3),
        ("Letters, May\nid;text\n1;The door.\n", 3),
        ('Monthly report\n""\ntext\nThe door.\n', 4),
        ("# Source: Ann, Bob\ntext\nThe door.\n", 3),
        ("```csv\ntext\nThe door.\n```\n", 3),
        ('"id" ,"text"\n1,The door.\n', 2),
    ],
)
def test_the_header_is_a_row_and_not_a_line(read, content, line):
    assert [(row.line, row.columns["text"]) for row in read(content)] == [(line, "The door.")]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("no,body,kind\n1,Hello,text\n2,Bye,image\n", "no, body, kind"),
        ("body,kind\nHello,image\n\nBye,Text\nAgain,image\n", "body, kind"),
        (",body,kind\n0,Hello,text\n1,Bye,image\n", "body, kind"),
        ("#,2025,kind\n1,7,text\n2,8,image\n", "#, 2025, kind"),
        ("no;body\n1;sound, text, image\n2;a, b, c\n", "no, body"),
        ('no,body\n1,"Send a\ntext\nto Ann"\n2,Bye\n', "no, body"),
        ("no,body\n1,Hello, text\n2,Bye\n", "no, body"),
        ("body\nHello\ntext\nBye\n", "body"),
        ("My report\n\nno,body\n1,Hello\n", "no, body"),
    ],
)
def test_a_cell_is_never_taken_for_the_header(read, content, columns):
    with pytest.raises(HeadlongError, match=f"has: {columns}\\. Put"):
        read(content)


@pytest.mark.parametrize("delimiter", "\t,;")
def test_a_quote_that_may_span_rows_needs_a_choice(read, delimiter):
    content = UNQUOTED.replace("\t", delimiter)
    with pytest.raises(HeadlongError, match=r"quote .* line 2 .* line 4.* --format unquoted"):
        read(content, "a.tsv")
    assert texts(read(content, file_format="unquoted")) == SPEECH
    assert len(read(content, file_format="csv")) == 1


def test_a_single_column_has_quoting_only_in_csv(read):
    content = "\n".join(["text", *SPEECH])
    assert len(read(content, "a.csv")) == 1
    with pytest.raises(HeadlongError, match="--format unquoted"):
        read(content, "a.tsv")


def test_the_other_rows_show_whether_tabs_come_with_quoting(read):
    rows = read(f'{UNQUOTED}4\tA 5" nail\n5\t"Yes"\n', "a.tsv")
    assert texts(rows) == [*SPEECH, 'A 5" nail', '"Yes"']
    rows = read(f'{UNQUOTED}4\t"A 5"" nail"\n', "a.tsv")
    assert texts(rows) == ["Come in.\n2\tThe door is open.\n3\tSit down.", 'A 5" nail']
    assert texts(read('id,text\n1,"Hello\nYours, Ann"\n')) == ["Hello\nYours, Ann"]


def test_stray_quotes_take_linear_time(read, monkeypatch):
    parsed, reader = [], csv.reader

    def counting(lines, **dialect):
        return reader((parsed.append(line) or line for line in lines), **dialect)

    monkeypatch.setattr(csv, "reader", counting)
    assert len(read("id,text\n" + 'a","b\n' * 2000)) == 2000
    # Starting anew after each stray quote would parse each line 1,000 times on average.
    assert 2000 < len(parsed) < 20 * 2000


@settings(max_examples=150)
@given(
    cells=st.lists(st.tuples(*[st.text('a ,;|"\r\né+-')] * 2), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_cells_come_out_as_they_went_in(read, cells, delimiter, quoting):
    rows = [[f"row {n}", *pair] for n, pair in enumerate(cells)]
    table = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
    table.writerows([["id", "text", "note"], *rows])
    records = read(text.getvalue())
    layout = ResultLayout(["id", "text", "note"], ",")
    written = b"".join(layout.row(record, HeadlongError(), False) for record in records).decode()
    found = [row[:3] for row in csv.reader(io.StringIO(written, newline=""))]
    # A bar after a sign may be a link to another program.
    assert [
        [cell.replace("'", "") if "|" in cell else cell for cell in row] for row in found
    ] == rows
    assert not any("\r" in text for text in texts(records))


def test_a_number_of_json_keeps_its_digits(read):
    row = '{"input": "a", "price": 7.40, "more": [1e2, {"x": 0.12345678901234567890123}]'
    (record,) = read(row + "}", "a.jsonl")
    assert ResultLayout([]).row(record, HeadlongError(), True).decode().startswith(row)
    assert ResultLayout(["price"], ",").row(record, HeadlongError(), False).startswith(b'"7.40"')


@pytest.mark.parametrize("name", ["63", "export.txt"])
@pytest.mark.parametrize("column", ["text", "input"])
@pytest.mark.parametrize("delimiter", [",", ", ", "\t"])
def test_a_table_is_known_without_its_suffix(read, name, column, delimiter):
    content = f'id,{column}\n1,"two\nlines"\n2,b\n'.replace(",", delimiter)
    assert texts(read(content, name, column), column) == ["two\nlines", "b"]


@pytest.mark.parametrize(
    "lines", [["input", "output"], ["Sound, input, and more.", "It is late."], ["a", "b, input"]]
)
def test_lines_that_mention_the_column_stay_lines(read, lines):
    assert texts(read("\n".join(lines), "a.txt", "input"), "input") == lines


@pytest.mark.parametrize("hidden", ["pandas", "nothing"])
def test_nanoseconds_need_no_pandas(tmp_path, hidden):
    moment, stamp = 1767323045_000000789, pa.timestamp("ns")
    columns = {
        "at": pa.array([moment], stamp),
        "whole": pa.array([moment - 789], stamp),
        "zoned": pa.array([moment], pa.timestamp("ns", "+02:00")),
        "early": pa.array([-1], stamp),
        "none": pa.array([None], stamp),
        "nested": pa.array(
            [[{"a": moment, "n": 1}]], pa.list_(pa.struct({"a": stamp, "n": "int32"}))
        ),
        "map": pa.array([[("k", moment)]], pa.map_(pa.string(), stamp)),
        "took": pa.array([10**9 + 5], pa.duration("ns")),
        "clock": pa.array([3600 * 10**9 + 5], pa.time64("ns")),
    }
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    (tmp_path / f"{hidden}.py").write_text("raise ImportError")
    program = f"""if True:
        from headlong.files.formats import open_rows
        with open_rows({str(path)!r}, None, None, []) as records:
            print(list(next(records()).columns.values()))
    """
    printed = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True
    )
    at = "2026-01-02T03:04:05.000000789"
    expected = [at, at[:19], "2026-01-02T05:04:05.000000789+02:00", "1969-12-31T23:59:59.999999999"]
    expected += [None, [{"a": at, "n": 1}], [["k", at]], "0:00:01.000000005", "01:00:00.000000005"]
    assert printed.strip() == str(expected)


def test_parquet_has_the_limits_of_text(tmp_path):
    def rows(cells):
        pq.write_table(pa.table({"text": cells}), tmp_path / "a", compression="zstd")
        with open_rows(str(tmp_path / "a"), None, None, []) as records:
            return list(records())

    long, short = rows(["a" * (2**24 + 1), "b"])
    assert ("more than" in long.problem, short.columns) == (True, {"text": "b"})
    with pytest.raises(HeadlongError, match="unpacks to more than 64 MiB"):
        rows(["a" * 2**25, "b" * 2**25, "c" * 99])


def test_a_glossary_loses_no_term_to_a_quote(tmp_path):
    (path := tmp_path / "terms").write_text('"No" sign\tVerbot\ndoor\tPforte\n')
    assert read_glossary(str(path)) == {'"No" sign': "Verbot", "door": "Pforte"}
    path.write_text('door\t"Pforte\ncat\tMieze\ninch\tZoll"\n')
    with pytest.raises(HeadlongError, match=r"quote .* line 1"):
        read_glossary(str(path))
    path.write_text('{"door": "Pforte", "door": "Tor"}')
    with pytest.raises(HeadlongError, match="'door' a second time"):
        read_glossary(str(path))
