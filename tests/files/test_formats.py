"""Tables, JSON arrays and Parquet give the rows that JSON Lines would."""

import csv
import datetime
import decimal
import io
import json
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from drafters import invoke
from files.test_files import inputs, rows_of
from hypothesis import given, settings
from hypothesis import strategies as st

from headlong import HeadlongError
from headlong.files import arrays
from headlong.files.formats import open_rows
from headlong.files.records import to_json

ROWS = [
    {"id": "007", "input": 'She said, "Olé"; then left'},
    {"id": "2", "input": "two\nlines | {id}\twide"},
    {"id": "", "input": "last"},
]


def as_table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def columns(rows):
    return [row.columns for row in rows]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("title", ["", 'sep=;\r\n"Inputs, May";;\r\n\r\n'])
def test_tables_as_people_save_them(tmp_path, delimiter, quoting, title):
    table = as_table(ROWS, delimiter=delimiter, quoting=quoting)
    for encoding in ("utf-8-sig", "utf-16"):
        rows = rows_of(tmp_path, f"{title}{table}{delimiter}\r\n\r\n".encode(encoding), "a.CSV")
        assert columns(rows) == ROWS
        assert [row.line - title.count("\n") for row in rows] == [2, 3, 5]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('ID, Input \n1, "a, b"\n', [{"ID": "1", "Input": "a, b"}]),
        (
            'input\na, b; c\n"d, ""e"""\n"f" g\n',
            [{"input": t} for t in ("a, b; c", 'd, "e"', '"f" g')],
        ),
        ('n\tinput\n1\t"No," I said\n', [{"n": "1", "input": '"No," I said'}]),
        ("input,n\na\ninput,n\nb,1,,\n", [{"input": "a", "n": None}, {"input": "b", "n": "1"}]),
        (",input,n,n,\n0,a,1,2,\n", [{"column 1": "0", "input": "a", "n": "1", "n (4)": "2"}]),
    ],
)
def test_tables_as_people_type_them(tmp_path, content, expected):
    assert columns(rows_of(tmp_path, content, "a.csv")) == expected


def test_a_bad_row_of_a_table_spoils_no_other(tmp_path):
    rows = rows_of(tmp_path, 'n,input\n1,a,b\n2,"open\n3,c\n4,"d"\n5,"open\n6,e', "a.csv")
    assert [row.columns.get("input") for row in rows] == [None, None, "c", "d", None, "e"]
    assert [row.line for row in rows] == [2, 3, 4, 5, 6, 7]
    assert "3 cells" in rows[0].problem
    assert "quoted cell" in rows[1].problem


@settings(max_examples=60)
@given(
    rows=st.lists(st.fixed_dictionaries({"input": st.text(), "n": st.integers()}), min_size=1),
    indent=st.sampled_from([None, 0, 2]),
    block=st.integers(1, 9),
)
def test_an_array_is_read_wherever_its_blocks_end(rows, indent, block):
    text = json.dumps(rows, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "_BLOCK_CHARACTERS", block)
        found = list(arrays.read_array(io.StringIO(text), "a.json"))
    assert columns(found) == rows
    assert found[-1].line == (1 if indent is None else 4 * len(rows) - 2)


def test_an_array_of_strings_and_of_bad_items(tmp_path):
    first, number, last = rows_of(tmp_path, '[\n"a",\n12,\n{"input": "b"},\n]', "piped")
    assert inputs([first, last]) == ["a", "b"]
    assert (number.line, "JSON object" in number.problem) == (3, True)


def test_an_array_gives_the_rows_of_json_lines_for_awkward_values(tmp_path):
    values = [
        "NaN",
        "7.40",
        "1e5",
        "1e999",
        "9" * 40,
        r'"\ud83dA"',
        '1, "n": 2',
        "[" * 70 + "]" * 70,
    ]
    lines = [f'{{"input": "a", "n": {value}}}' for value in values]
    array = rows_of(tmp_path, "[" + ",\n".join(lines) + "]", "a.json")
    assert array == rows_of(tmp_path, "\n".join(lines), "a.jsonl")
    written = [to_json(row.columns["n"]) for row in array if row.problem is None]
    assert written == ["null", "7.40", "1e5", "9" * 40, '"\ud83dA"', "2"]


def test_parquet_values_become_those_of_json(tmp_path):
    row = {"input": b"caf\xc3\xa9", "raw": b"\xff", "day": datetime.date(2026, 1, 2), "list": [1]}
    row |= {"price": decimal.Decimal("7.40"), "score": float("nan")}
    assert columns(rows_of(tmp_path, as_parquet([row]), "piped")) == [
        row | {"input": "café", "raw": "/w==", "day": "2026-01-02", "price": "7.40", "score": None}
    ]
    assert inputs(rows_of(tmp_path, "PAR1 is a word")) == ["PAR1 is a word"]


def test_parquet_names_its_extra(tmp_path, monkeypatch):
    content = as_parquet(ROWS)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(HeadlongError, match="the extra 'parquet'"):
        rows_of(tmp_path, content, "a.parquet")


WRITERS = {
    "jsonl": lambda rows: "\n".join(map(json.dumps, rows)).encode(),
    "json": lambda rows: json.dumps(rows).encode(),
    "csv": lambda rows: as_table(rows).encode(),
    "tsv": lambda rows: as_table(rows, delimiter="\t").encode(),
    "parquet": as_parquet,
}


@pytest.mark.parametrize("suffix", ["json", "csv", "parquet"])
def test_no_file_is_held_whole(tmp_path, suffix):
    rows = [{"id": str(number), "input": "word " * 400} for number in range(4000)]
    (path := tmp_path / f"rows.{suffix}").write_bytes(WRITERS[suffix](rows))
    with open_rows(str(path), None, None, ["input"]) as read:
        tracemalloc.start()
        count, (_, peak) = sum(1 for _ in read()), tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert count == len(rows)
    assert peak < 3 * 2**20


def test_every_format_gives_one_run(checkpoint, tmp_path):
    answers = []
    for suffix, write in WRITERS.items():
        (path := tmp_path / f"rows.{suffix}").write_bytes(write(ROWS))
        flags = ["--template", "{ID}: {input}", "--max-new-tokens", "5"]
        output = invoke("run", str(checkpoint()), str(path), *flags).stdout
        rows = map(json.loads, output.splitlines())
        answers.append([(row["id"], row["input"], row["token_ids"]) for row in rows])
    assert len(answers[0]) == len(ROWS)
    assert answers == answers[:1] * len(WRITERS)


def test_rows_that_share_a_line_are_all_trained_on(checkpoint, tmp_path):
    (path := tmp_path / "rows.json").write_text(json.dumps(["one", "two", "the", "door"]))
    flags = ["-o", str(tmp_path / "out"), "--steps", "1", "--max-new-tokens", "6"]
    assert "answered 4 of 4" in invoke("train", str(checkpoint()), str(path), *flags).output
