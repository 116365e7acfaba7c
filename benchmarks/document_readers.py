"""Each format as its own parser reads it: the prose, and all else. None of this is Headlong's."""

import ast
import csv
import io
import json
import re
import subprocess
import tokenize
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import lxml.html
import openpyxl
import pysubs2
from docutils import frontend, nodes, utils
from docutils.parsers.rst import Directive, Parser, directives, roles
from markdown_it import MarkdownIt

_CODE_TAGS = re.compile("script|style|pre|code|kbd|samp|var|tt|math|svg|textarea|su[pb]")
_CODE_DIRECTIVES = re.compile(
    r".*code.*|.*include|test.*|doctest|parsed-literal|raw|math|toctree|index|image|plot|csv-table"
    r"|productionlist|autosummary|ipython|graphviz|.*author|highlight"
)
_FORMULA = re.compile(r"\$\$.*?\$\$|\$[^$\n]+\$|\\begin\{(\w+\*?)\}.*?\\end\{\1\}", re.DOTALL)
_MDX = """
import {unified} from "unified"; import parse from "remark-parse"; import mdx from "remark-mdx";
import front from "remark-frontmatter"; import gfm from "remark-gfm"; import fs from "fs";
const tree = unified().use(parse).use(mdx).use(front).use(gfm).parse(fs.readFileSync(0, "utf8"));
const kept = (key, value) => ["position", "data"].includes(key) ? undefined : value;
console.log(JSON.stringify(tree, kept));
"""


@dataclass
class Reading:
    prose: list[str] = field(default_factory=list)
    rest: list[object] = field(default_factory=list)
    # Text that may change, but that need not be reached.
    unsure: list[str] = field(default_factory=list)


def _output(*command: str, given: bytes) -> bytes:
    return subprocess.run(command, input=given, capture_output=True, check=True, timeout=60).stdout


def html(content: bytes | str, into: Reading | None = None) -> Reading:
    reading = into or Reading()

    def walk(element: Any) -> None:
        classes = set(element.get("class", "").split()) if isinstance(element.tag, str) else set()
        if (
            not isinstance(element.tag, str)
            or _CODE_TAGS.fullmatch(element.tag)
            or "math" in classes
        ):
            reading.rest.append(
                element.text_content() if isinstance(element.tag, str) else element.text
            )
            return
        shown: tuple[str, ...] = ("alt", "title", "placeholder", "aria-label", "content", "lang")
        shown += ("value",) * (element.get("type") == "submit" and not element.get("name"))
        reading.rest.append((element.tag, [one for one in element.items() if one[0] not in shown]))
        reading.prose.append(element.text or "")
        for child in element:
            walk(child)
            reading.prose.append(child.tail or "")

    walk(lxml.html.document_fromstring(content if content.strip() else "<p></p>"))
    return reading


def markdown(content: bytes, into: Reading | None = None) -> Reading:
    reading, text = into or Reading(), content.decode("utf-8-sig")
    reading.rest += [found[0] for found in _FORMULA.finditer(text)]
    # Headlong adds such an anchor where a heading that is linked to changes.
    text = re.sub(r'<a id="[^"]*"></a>\n\n(?=#)', "", text)
    body = _FORMULA.sub("x1", re.sub(r"\A---\n.*?\n---\n", "", text, flags=re.DOTALL))
    return html(MarkdownIt("commonmark").enable("table").render(body), reading)


def notebook(content: bytes) -> Reading:
    reading, book = Reading(), import_module("nbformat").reads(content.decode(), 4)
    for cell in book.cells:
        cell.pop("id", None)
        if cell.cell_type == "markdown":
            markdown(cell.pop("source").encode(), reading)
    reading.rest.append(book)
    return reading


def asciidoc(content: bytes) -> Reading:
    flags = "-q", "-e", "-S", "secure", "-a", "sectids!", "-a", "toc!", "-a", "showtitle"
    page = _output("asciidoctor", *flags, "-", given=content).decode()
    # Asciidoctor writes these labels and captions itself.
    return html(re.sub(r'<td class="icon">.*?</td>', "", page, flags=re.DOTALL))


class _AnyDirective(Directive):
    has_content, optional_arguments, final_argument_whitespace = True, 1, True

    def run(self) -> list[nodes.Node]:
        if _CODE_DIRECTIVES.fullmatch(self.name):
            return [nodes.literal_block(self.block_text, self.block_text)]
        self.state.nested_parse(self.content, self.content_offset, node := nodes.container())
        return [node]


def rst(content: bytes) -> Reading:
    """With a stand-in for each directive and role of Sphinx."""
    settings = frontend.get_default_settings(Parser)
    settings.report_level = settings.halt_level = 5
    tree, own = utils.new_document("", settings), directives.directive

    def directive(name: str, *others: Any) -> Any:
        found = (
            None if _CODE_DIRECTIVES.fullmatch(name) or name == "class" else own(name, *others)[0]
        )
        return found or _AnyDirective, []

    def role(name: str, source: str, text: str, *_: Any) -> Any:
        if name in ("dfn", "emphasis", "strong"):
            return [nodes.emphasis(source, text)], []
        target = text.rpartition("<")[2]
        return [nodes.literal(target, target)], []

    with (
        patch.object(directives, "directive", directive),
        patch.object(roles, "role", lambda *_: (role, [])),
    ):
        Parser().parse(content.decode("utf-8-sig"), tree)
    reading = Reading()

    def walk(node: Any) -> None:
        code = (
            nodes.FixedTextElement | nodes.literal | nodes.substitution_reference | nodes.field_name
        )
        if isinstance(node, nodes.Text):
            reading.prose.append(node.astext())
        elif isinstance(node, code | nodes.option_group | nodes.label):
            reading.rest.append(node.astext())
        elif isinstance(node, nodes.system_message):
            reading.rest += ["error"] * (node["level"] > 1)
        elif not isinstance(node, nodes.target):
            reading.rest.append((node.tagname, node.get("refuri"), node.get("refname")))
            for child in node.children:
                walk(child)

    walk(tree)
    return reading


def _pandoc(content: bytes, *flags: str) -> Reading:
    reading = Reading()

    def walk(node: Any) -> None:
        kind = node.get("t") if isinstance(node, dict) else None
        if kind in ("Str", "Space", "SoftBreak"):
            reading.prose.append(node.get("c", " "))
        elif kind in ("Code", "CodeBlock", "Math", "RawInline", "RawBlock"):
            reading.rest.append(node["c"])
        elif kind == "Cite":
            reading.rest.append([one["citationId"] for one in node["c"][0]])
        elif isinstance(node, dict | list):
            reading.rest += [kind] * bool(kind)
            reading.prose.append(" " * (kind in ("Para", "Plain", "Header", "Note")))
            for child in node.values() if isinstance(node, dict) else node:
                walk(child)

    walk(json.loads(_output("pandoc", "--sandbox", "-t", "json", *flags, given=content))["blocks"])
    reading.prose = ["".join(reading.prose)]
    return reading


def latex(content: bytes) -> Reading:
    return _pandoc(content, "-f", "latex-auto_identifiers")


def docx(content: bytes, changes: str = "accept") -> Reading:
    """With the tracked changes accepted or rejected."""
    import_module("docx").Document(io.BytesIO(content))
    reading = _pandoc(content, "-f", "docx", f"--track-changes={changes}")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        others = [
            one for one in archive.namelist() if not re.search("document|notes|header|footer", one)
        ]
        reading.rest += [archive.read(name) for name in others]
    return reading


def mdx(content: bytes) -> Reading:
    """Needs remark and its plugins for MDX, front matter and GFM in the current folder."""
    reading = Reading()

    def walk(node: dict[str, Any]) -> None:
        children = node.pop("children", [])
        if node["type"] == "text":
            reading.prose.append(node["value"])
        else:
            reading.rest.append(node | {"alt": None})
        for child in children:
            walk(child)

    walk(json.loads(_output("node", "--input-type=module", "-e", _MDX, given=content)))
    return reading


def subtitles(content: bytes) -> Reading:
    """pysubs2 adds a note or an identifier to the cue before it, behind a blank line."""
    events = pysubs2.SSAFile.from_string("\n".join(content.decode("utf-8-sig").splitlines()))
    rest = [(one.start, one.end, sorted(re.findall(r"\{.*?\}", one.text))) for one in events]
    return Reading([one.plaintext.partition("\n\n")[0] for one in events], [*rest])


def po(content: bytes) -> Reading:
    catalogue, reading = import_module("polib").pofile(content.decode()), Reading()
    for entry in (entry for entry in catalogue if not entry.obsolete):
        texts = [entry.msgstr, *entry.msgstr_plural.values()]
        reading.prose += [re.sub(r"<[^<>]*>", " ", text) for text in texts]
        filled = [
            sorted(re.findall(r"%\(\w+\)[sd]|%[sd]|\{\w*\}|</?a\b[^<>]*>", one)) for one in texts
        ]
        reading.rest += [entry.msgctxt, entry.msgid, entry.comment, entry.occurrences, filled]
    return reading


def _table(rows: Iterator[list[Any]], reading: Reading) -> Reading:
    reading.rest.append(header := next((row for row in rows if any(row)), []))
    for row in rows:
        for name, cell in zip(header, row, strict=False):
            is_prose = isinstance(name, str) and isinstance(cell, str) and not cell.startswith("=")
            (reading.prose if is_prose else reading.rest).append(cell)
    return reading


def table(content: bytes) -> Reading:
    return _table(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")), Reading())


def xlsx(content: bytes) -> Reading:
    reading = Reading()
    with warnings.catch_warnings(action="ignore"):
        book = openpyxl.load_workbook(io.BytesIO(content))
    for sheet in book:
        _table(map(list, sheet.values), reading)
        reading.rest += [
            (one.number_format, one.font.b) for row in sheet.iter_rows() for one in row
        ]
    return reading


def python(content: bytes) -> Reading:
    """A line counts as prose if it has four words in a row, and is neither code nor a licence."""
    tree, texts = ast.parse(content), [""]
    for node in ast.walk(tree):
        owner = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        if owner and (docstring := ast.get_docstring(node)):  # type: ignore[arg-type]
            texts.insert(0, docstring)
            del node.body[0]  # type: ignore[attr-defined]
    for token in tokenize.tokenize(io.BytesIO(content).readline):
        if token.type == tokenize.COMMENT:
            texts[-1] += f"{token.string}\n"
        elif token.type != tokenize.NL:
            texts += [""] * bool(texts[-1])
    lines = [line for text in texts if "copyright" not in text.lower() for line in text.split("\n")]
    words = re.compile(r"(?![#\s]*(>>>|\.\.\.)).*?([^\W\d_]+,? ){3}[^\W\d_]")
    return Reading([line for line in lines if words.match(line)], [ast.dump(tree)], texts)


READERS: dict[str, Callable[[bytes], Reading]] = {
    ".md": markdown,
    ".mdx": mdx,
    ".rst": rst,
    ".tex": latex,
    ".html": lambda content: html(content.decode(errors="replace").encode()),
    ".adoc": asciidoc,
    ".ipynb": notebook,
    ".srt": subtitles,
    ".vtt": subtitles,
    ".po": po,
    ".docx": docx,
    ".csv": table,
    ".xlsx": xlsx,
    ".py": python,
}


def header_of(path: Path) -> list[str]:
    """A table's columns with a name, on any sheet."""
    rest = READERS[path.suffix](path.read_bytes()).rest if path.suffix in (".csv", ".xlsx") else []
    return [
        name
        for row in rest
        if isinstance(row, list)
        for name in row
        if isinstance(name, str) and name.strip()
    ]
