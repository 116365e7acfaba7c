"""DOCX and XLSX, as python-docx and openpyxl write and read them."""

import io
import zipfile
from datetime import date

import docx
import openpyxl
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls, qn
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.styles import Font
from scripted import replacing, scripted

from headlong import HeadlongError

mend = replacing("teh", "the", "have", "has", "is teacher", "is a teacher", "a a", "a")
BY_ANN = 'w:id="7" w:author="Ann" w:date="2026-01-01T00:00:00Z"'


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def field(instruction, result):
    begin, separate, end = (
        f'<w:r><w:fldChar w:fldCharType="{kind}"/></w:r>' for kind in ("begin", "separate", "end")
    )
    return f"{begin}<w:r><w:instrText>{instruction}</w:instrText></w:r>{separate}{run(result)}{end}"


def word_file(folder, *paragraphs):
    document = docx.Document()
    for content in paragraphs:
        document.element.body.insert(-1, parse_xml(f"<w:p {nsdecls('w')}>{content}</w:p>"))
    document.save(path := folder / "a.docx")
    return path


def markup(content):
    """Each paragraph, with [-deleted-] and {+inserted+} text, *bold* text and <links>."""

    def shown(element):
        inner = (
            element.text or ""
            if element.tag in (qn("w:t"), qn("w:delText"))
            else "".join(map(shown, element))
        )
        signs = {"del": "[-%s-]", "ins": "{+%s+}", "hyperlink": "<%s>", "tab": "\t%s"}
        if element.tag == qn("w:r") and element.find(f"{qn('w:rPr')}/{qn('w:b')}") is not None:
            return f"*{inner}*"
        return signs.get(element.tag.partition("}")[2], "%s") % inner

    return [shown(one) for one in docx.Document(io.BytesIO(content)).element.iter(qn("w:p"))]


def parts(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (run("She have a dog."), "She [-have-]{+has+} a dog."),
        (
            run("She ha") + '<w:proofErr w:type="spellEnd"/>' + run("ve a dog."),
            "She [-ha-][-ve-]{+has+} a dog.",
        ),
        (
            run("She ") + run("have", "<w:b/>") + run(" a big dog."),
            "She [-*have*-]{+*has*+} a big dog.",
        ),
        (run("He is teacher."), "He is {+a +}teacher."),
        (run("It is a a dog."), "It is a [-a -]dog."),
        (
            run("See ") + f"<w:hyperlink>{run('teh site')}</w:hyperlink>" + run(" now."),
            "See <[-teh-]{+the+} site> now.",
        ),
        (
            run("See ") + field("HYPERLINK u", "teh site") + run(" now."),
            "See [-teh-]{+the+} site now.",
        ),
        (
            run("See ") + field("REF a", "teh table") + run(" on teh left."),
            "See teh table on [-teh-]{+the+} left.",
        ),
        (
            "<w:r><w:t>On teh left</w:t><w:tab/><w:t>On teh right</w:t></w:r>",
            "On [-teh-]{+the+} left\tOn [-teh-]{+the+} right",
        ),
        (
            run("She ") + f"<w:ins {BY_ANN}>{run('now have a')}</w:ins>" + run(" dog."),
            "She {+now [-have-]+}{+has+}{+ a+} dog.",
        ),
        (
            run("She ")
            + f"<w:del {BY_ANN}><w:r><w:delText>teh </w:delText></w:r></w:del>"
            + run("have it."),
            "She [-teh -][-have-]{+has+} it.",
        ),
        (
            run("Run ") + run("teh code", '<w:rStyle w:val="Code"/>') + run(" on teh box."),
            "Run teh code on [-teh-]{+the+} box.",
        ),
    ],
)
def test_corrections_are_tracked_changes(chat, tmp_path, content, expected):
    path = word_file(tmp_path, content, run("This stays."))
    before = path.read_bytes()
    scripted(chat, mend).edit(path, write=True)
    assert markup(path.read_bytes()) == [expected, "This stays."]
    old, new = parts(before), parts(path.read_bytes())
    assert [name for name in old if old[name] != new[name]] == ["word/document.xml"]
    body = docx.Document(path).element
    ids = [one.get(qn("w:id")) for one in body.iter(qn("w:ins"), qn("w:del"))]
    assert len(set(ids)) == len(ids)
    assert not [
        one for one in body.iter(qn("w:t")) if one.getparent().getparent().tag == qn("w:del")
    ]


def test_tables_and_headers_are_reached_and_named(chat, tmp_path):
    document = docx.Document()
    document.add_table(1, 1).cell(0, 0).text = "In teh cell"
    document.sections[0].header.paragraphs[0].text = "Above teh page"
    document.save(path := tmp_path / "a.docx")
    done = scripted(chat, mend).edit(path)
    assert (done.text, done.patch) == ("In the cell\nAbove the page\n", b"")
    assert [(one.part, one.line, one.column) for one in done.changes] == [
        ("", 1, 4),
        ("header1", 1, 7),
    ]
    assert scripted(chat, str).edit(path).content == path.read_bytes()


def test_a_translation_moves_the_formatting_with_its_words(t5, tmp_path):
    link = f"<w:hyperlink>{run('our shop')}</w:hyperlink>"
    path = word_file(
        tmp_path,
        run("I have ") + run("bought", "<w:b/>") + run(" the red car."),
        link + run(" is open today."),
    )
    answers = {
        "I have bought the red car.": "Ich habe das rote Auto gekauft.",
        "bought": "gekauft",
        "our shop is open today.": "Heute ist unser Laden offen.",
        "our shop": "unser Laden",
    }
    done = scripted(t5, answers.get).translate(path, "de")
    assert markup(done.content) == [
        "Ich habe das rote Auto *gekauft*.",
        "Heute ist <unser Laden> offen.",
    ]
    assert b'<w:lang w:val="de"/>' in parts(done.content)["word/document.xml"]


def test_a_comment_keeps_its_words_in_a_translation(t5, tmp_path):
    marked = f'<w:commentRangeStart w:id="0"/>{run("car")}<w:commentRangeEnd w:id="0"/>'
    path = word_file(
        tmp_path, run("I have bought a ") + marked + f"<w:ins {BY_ANN}>{run(' today.')}</w:ins>"
    )
    answers = {"I have bought a car today.": "Ich habe heute ein Auto gekauft.", "car": "Auto"}
    content = scripted(t5, answers.get).translate(path, "de").content
    (paragraph,) = docx.Document(io.BytesIO(content)).paragraphs
    assert ["".join(one.itertext(qn("w:t"))) for one in paragraph._p] == [
        "Ich habe heute ein ",
        "",
        "Auto",
        "",
        " gekauft.",
    ]


def repacked(path, name, content):
    old = parts(path.read_bytes())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for part, data in (old | {name: content}).items():
            archive.writestr(part, data)
    return path


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("word/media/a.bin", 2**28, "unpacks to more than 256 MiB"),
        (
            "word/styles.xml",
            b'<!DOCTYPE a [<!ENTITY b SYSTEM "other.txt">]><a>&b;</a>',
            "declares entities",
        ),
        (
            "word/document.xml",
            '<!DOCTYPE a [<!ENTITY b "c">]><a/>'.encode("utf-16"),
            "declares entities",
        ),
        ("word/document.xml", b"<w:document", "damaged"),
        ("word/document.xml", b"<workbook/>", "no Word document"),
    ],
    ids=["size", "outside entity", "entity in UTF-16", "cut off", "workbook"],
)
def test_unsafe_and_damaged_archives_are_refused(chat, tmp_path, name, content, message):
    path = repacked(word_file(tmp_path, run("She have a dog.")), name, bytes(content))
    with pytest.raises(HeadlongError, match=message):
        chat.edit(path)


def test_a_password_is_named(chat, tmp_path):
    (path := tmp_path / "a.docx").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(600))
    with pytest.raises(HeadlongError, match="password"):
        chat.edit(path)


@pytest.fixture(params=["inline", "shared"])
def workbook(request, tmp_path):
    book = openpyxl.Workbook()
    sheet = book.active
    rich = CellRichText("On teh ", TextBlock(InlineFont(b=True), "left of teh box"))
    rows = [
        ["Products"],
        [],
        ["id", "Text", "note"],
        [1, "It have a lid", "It have a lid"],
        [2, rich, date(2026, 1, 2)],
    ]
    for row in [*rows, [3, '=CONCAT("on teh ", C4)', 0.5]]:
        sheet.append(row)
    sheet["B4"].font = Font(italic=True)
    other = book.create_sheet("Fields")
    for row in (["Field", "Meaning"], ["text", "Words"], ["It have no header", "None"]):
        other.append(row)
    book.save(path := tmp_path / "a.xlsx")
    return with_shared_strings(path) if request.param == "shared" else path


def with_shared_strings(path):
    """As Excel saves it: two cells refer to one string."""
    old, schemas = parts(path.read_bytes()), "http://schemas.openxmlformats.org"
    inline = b't="inlineStr"><is><t>It have a lid</t></is>'
    assert old["xl/worksheets/sheet1.xml"].count(inline) == 2
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    relationship = f"{schemas}/officeDocument/2006/relationships/sharedStrings"
    additions = {
        "[Content_Types].xml": f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/>',
        "xl/_rels/workbook.xml.rels": f'<Relationship Id="s" Target="sharedStrings.xml" '
        f'Type="{relationship}"/>',
    }
    for name, element in additions.items():
        start, _, end = old[name].rpartition(b"</")
        repacked(path, name, start + element.encode() + b"</" + end)
    repacked(
        path,
        "xl/worksheets/sheet1.xml",
        old["xl/worksheets/sheet1.xml"].replace(inline, b't="s"><v>0</v>'),
    )
    table = f'<sst xmlns="{schemas}/spreadsheetml/2006/main"><si><t>It have a lid</t></si></sst>'
    return repacked(path, "xl/sharedStrings.xml", table)


def test_only_the_chosen_column_of_a_workbook_changes(chat, workbook):
    done = scripted(chat, mend).edit(workbook, columns=["text"])
    assert [one.part for one in done.changes] == ["Sheet!B4", "Sheet!B5", "Sheet!B5"]
    sheet = openpyxl.load_workbook(io.BytesIO(done.content), rich_text=True).active
    assert [cell.value for cell in sheet[4]] == [1, "It has a lid", "It have a lid"]
    assert [(str(part), hasattr(part, "font") and part.font.b) for part in sheet["B5"].value] == [
        ("On the ", False),
        ("left of the box", True),
    ]
    assert (sheet["B6"].value, sheet["B4"].font.i) == ('=CONCAT("on teh ", C4)', True)
    old, new = parts(workbook.read_bytes()), parts(done.content)
    assert {name for name in old if old[name] != new[name]} <= {
        "xl/worksheets/sheet1.xml",
        "xl/sharedStrings.xml",
    }


def test_a_workbook_s_columns_are_listed(chat, workbook):
    for columns, cause in ((None, "It is a table"), (["text", "titel"], "no column 'titel'")):
        with pytest.raises(HeadlongError, match=f"{cause}.* It has: id, Text, note"):
            chat.edit(workbook, columns=columns)
