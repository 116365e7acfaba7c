"""What keeps the source easy to find one's way in."""

import ast
import re
from collections import Counter
from pathlib import Path

import grimp

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src/headlong"
TEXTS = {
    path: path.read_text(encoding="utf-8")
    for path in SOURCE.rglob("*.py*")
    if path.suffix in (".py", ".pyi")
}


def test_no_two_files_import_each_other():
    graph = grimp.build_graph("headlong", cache_dir=None)
    imports = {
        (importer, imported)
        for importer in graph.modules
        for imported in graph.find_modules_directly_imported_by(importer)
    }
    assert len(imports) > 1000
    assert {pair for pair in imports if pair[::-1] in imports} == set()


def test_a_class_name_is_used_once():
    nodes = (node for text in TEXTS.values() for node in ast.walk(ast.parse(text)))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert names["Model"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_model_touches_its_private_fields():
    private = re.compile(r"(?<!self)\._(runner|placement|handle)\b")
    assert [path for path, text in TEXTS.items() if private.search(text)] == [
        SOURCE / "api/model.py"
    ]


def test_the_files_that_the_architecture_page_names_exist():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    folders = [ROOT / name for name in ("src", "csrc", "tests")]
    files = [f"/{path.relative_to(ROOT)}" for folder in folders for path in folder.rglob("*.*")]
    named = re.findall(r"`([\w/]+\.(?:py|cpp|h))`", page)
    assert len(named) > 30
    assert [name for name in named if not any(one.endswith(f"/{name}") for one in files)] == []
