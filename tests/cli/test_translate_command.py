"""`headlong translate`, and `headlong run` with workbooks."""

import json
from datetime import date, datetime
from pathlib import Path

import openpyxl
import pytest
from drafters import invoke
from scripted import scripted
from support import T5

import headlong
from headlong import HeadlongError

GERMAN = {"The door is green.": "Die Tür ist grün, ja.", "Red door": "Rote Tür"}
TABLE = "sku;name;text\r\nRed door;Red door;The door is green.\r\n2;;It is old.\r\n"
TEMPLATE = "translate English to German: {text}"


@pytest.fixture(autouse=True)
def _in_own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def translate(t5, monkeypatch):
    model = scripted(t5, lambda text: GERMAN.get(text, text))
    monkeypatch.setattr(headlong, "load", lambda name: model)
    return lambda *arguments: invoke("translate", "model", *arguments, "--target-language", "de")


@pytest.mark.parametrize("columns", [["name", "text"], ["name", "--columns", "text"]])
def test_columns_are_translated_in_place(translate, columns):
    Path("a.csv").write_text(TABLE, newline="")
    outcome = translate("a.csv", "--columns", *columns, "-o", "de.csv", "--json")
    assert Path("de.csv").read_bytes().decode() == (
        "sku;name;text\r\nRed door;Rote Tür;Die Tür ist grün, ja.\r\n2;;(??) It is old.\r\n"
    )
    assert outcome.exit_code == 1
    assert "a.csv:3: Not translated. The answer is not in German." in outcome.stderr
    assert [one["text"] for one in json.loads(outcome.stdout)["skipped"]] == ["It is old."]


def test_without_an_output_the_translation_is_printed(translate):
    Path("a.md").write_text("# Red door\n")
    outcome = translate("a.md")
    assert (outcome.exit_code, outcome.stdout) == (0, "# Rote Tür\n")
    with pytest.raises(HeadlongError, match="is the input"):
        translate("a.md", "-o", "a.md", "--overwrite")


def workbook(*rows):
    book = openpyxl.Workbook()
    book.active.append(["An earlier sheet"])
    sheet = book.create_sheet()
    for row in rows:
        sheet.append(row)
    return book, sheet


def test_run_reads_and_writes_workbooks():
    book, sheet = workbook(
        ["Export"], [], ["zip", "Text", "day", "note"],
        [123, "The door is green.", date(2026, 1, 2), "=1+1"], [], [4.5, None, None, "a_x000D_\nb"],
    )  # fmt: skip
    sheet["A4"].number_format, sheet["D4"].data_type = "00000", "s"
    book.save("a.xlsx")
    outcome = invoke("run", T5, "a.xlsx", "--template", TEMPLATE)
    first, second = map(json.loads, outcome.stdout.splitlines())
    assert (first["zip"], first["day"], first["line"], first["text"]) == (
        123,
        "2026-01-02",
        4,
        "Die Tür ist grün.",
    )
    assert (second["note"], second["line"], "no text" in second["error"]) == ("a\nb", 6, True)

    invoke("run", T5, "a.xlsx", "--template", TEMPLATE, "-o", "de.xlsx")
    written = openpyxl.load_workbook("de.xlsx").active
    assert next(written.values)[:5] == ("zip", "Text", "day", "note", "text")
    assert [cell.value for cell in written[2]][:5] == [
        123,
        "The door is green.",
        datetime(2026, 1, 2),
        "=1+1",
        "Die Tür ist grün.",
    ]
    assert (written["A2"].number_format, written["D2"].data_type) == ("00000", "s")
    assert sorted(map(str, Path().iterdir())) == ["a.xlsx", "de.xlsx"]
    with pytest.raises(HeadlongError, match=r"Put one of these .* zip, Text, day"):
        invoke("run", T5, "a.xlsx", "--template", "{titel}")


def test_a_workbook_that_could_not_be_written_loses_no_row(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    Path("a.csv").write_text("text\nThe door is green.\n")
    command = "run", T5, "a.csv", "--template", TEMPLATE, "-o", "de.xlsx"
    with monkeypatch.context() as patch:
        patch.setattr("headlong.files.workbook_output.rewrite_file", full)
        with pytest.raises(HeadlongError, match=r"No space left.*resume"):
            invoke(*command)
    assert "Resuming after 1 rows" in invoke(*command).stderr
    assert openpyxl.load_workbook("de.xlsx").active["B2"].value == "Die Tür ist grün."


def test_a_workbook_that_appears_during_the_run_is_left_alone(monkeypatch):
    Path("a.csv").write_text("text\nThe door is green.\n")
    load = headlong.load
    monkeypatch.setattr(
        headlong, "load", lambda name: Path("de.xlsx").write_text("Mine") and load(name)
    )
    with pytest.raises(HeadlongError, match="Another program"):
        invoke("run", T5, "a.csv", "--template", TEMPLATE, "-o", "de.xlsx")
    assert Path("de.xlsx").read_text() == "Mine"
