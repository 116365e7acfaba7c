"""`translate` on a table, against CTranslate2; `edit` with its cache; and how both scale."""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import headlong
from benchmarks.editing import documents
from benchmarks.peer_programs import ctranslate2
from benchmarks.workloads import SMALL_CHAT, SMALL_T5, WORKLOADS
from headlong.backends.machine import usable_cores

_PREFIX = "translate English to German: "
_PRECISIONS = {"full": "float32", "int8": "int8"}
_ANSWER_TOKENS = 256
_FILES = 20


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def table(data: Path, converted: Path, rows: int, precisions: list[str]) -> None:
    """Half news and half captions. The peer gets the sentences, and is not asked to check them."""
    sentences = [
        row["input"]
        for name in ("translate", "captions")
        for row in WORKLOADS[name].read(data, 0, rows // 2)
    ]
    prompts, cores = [_PREFIX + sentence for sentence in sentences], usable_cores()
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "table.csv")).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(sentences)])
        for precision in precisions:
            kind, seconds = _PRECISIONS[precision], {}
            for name, workers, batch in (("one worker", 1, 32), ("a worker a core", cores, 64)):
                peer = ctranslate2(SMALL_T5, cores, kind, converted, 1, workers, batch)
                peer(["Hello."], 2)
                seconds[name] = _seconds(partial(peer, prompts, _ANSWER_TOKENS))
                if workers == 1:
                    model = headlong.load(SMALL_T5, precision=precision, device="cpu")  # type: ignore[arg-type]
                    model.generate("Hello.", max_new_tokens=2)
                    ours = _seconds(partial(model.translate, path, "de", columns=["text"]))
            cells = [f"{theirs:.1f} s, {theirs / ours:.2f}x" for theirs in seconds.values()]
            print(f"| `{precision}` | {ours:.1f} s | {' | '.join(cells)} |", flush=True)


def cache(data: Path, words: int, precision: str) -> None:
    """Whole commands, with their start and the loading of the model."""
    texts = documents(data, 0, words // 2)
    paragraphs = "\n".join(texts.values()).split("\n\n")
    with tempfile.TemporaryDirectory() as folder:
        (docs := Path(folder, "docs")).mkdir()
        for number in range(_FILES):
            (docs / f"{number}.md").write_text("\n\n".join(paragraphs[number::_FILES]), "utf-8")
        environment = os.environ | {"HEADLONG_CACHE": str(Path(folder, "cache"))}

        def command(*arguments: object) -> float:
            words = [
                sys.executable,
                "-m",
                "headlong",
                *map(str, arguments),
                "--precision",
                precision,
            ]
            run = partial(subprocess.run, words, env=environment, capture_output=True, check=True)
            return _seconds(run)

        command("generate", SMALL_CHAT, "Hello.", "--max-new-tokens", 1)
        first = command("edit", SMALL_CHAT, docs)
        (docs / "0.md").write_text("She have a dog. " + (docs / "0.md").read_text("utf-8"), "utf-8")
        second = command("edit", SMALL_CHAT, docs)
        count = sum(len(paragraph.split()) for paragraph in paragraphs)
        print(f"{count} words: {first:.1f} s, then {second:.1f} s, which is {second / first:.1%}")


def _text_file(frame: str, head: str = "", tail: str = "") -> Callable[[list[str], Path], None]:
    def write(sentences: list[str], path: Path) -> None:
        parts = (
            frame.format(one, n=n, time=f"{n // 3600:02}:{n // 60 % 60:02}:{n % 60:02}")
            for n, one in enumerate(sentences)
        )
        path.write_text(head + "".join(parts) + tail, "utf-8")

    return write


def _word_file(sentences: list[str], path: Path) -> None:
    import docx

    document = docx.Document()
    for sentence in sentences:
        document.add_paragraph(f"{sentence} See ").add_run("teh big box").bold = True
    document.save(str(path))


def _workbook(sentences: list[str], path: Path) -> None:
    from headlong.files.workbook import workbook_of

    path.write_bytes(
        workbook_of(
            [["id", "text"], *([n, f"{one} See teh box."] for n, one in enumerate(sentences))]
        )
    )


_CELL = json.dumps({"cell_type": "markdown", "source": "{0} See *teh box*."})
_WRITERS = {
    "md": _text_file("{0}\nSee *teh box* and `code`.\n\n"),
    "txt": _text_file("{0}\nSee teh box.\n\n"),
    "mdx": _text_file("<Note n={{{n}}}>\n  {0} See *teh box*.\n</Note>\n\n"),
    "rst": _text_file("{0}\nSee *teh box* and ``code``.\n\n"),
    "tex": _text_file("{0}\nSee \\emph{{teh box}} and $x$.\n\n"),
    "html": _text_file("<p>{0}\nSee <b>teh box</b>.</p>\n"),
    "adoc": _text_file("{0}\nSee *teh box* and `code`.\n\n"),
    "ipynb": _text_file(f"{{{_CELL}}},\n", '{"cells": [', "{}]}"),
    "srt": _text_file("{n}\n{time},000 --> {time},900\n{0}\nSee <i>teh box</i>.\n\n"),
    "vtt": _text_file("{time}.000 --> {time}.900\n{0}\nSee <i>teh box</i>.\n\n", "WEBVTT\n\n"),
    "po": _text_file('msgid "a{n}"\nmsgstr "{0} See teh box."\n\nmsgid "{0}"\nmsgstr ""\n\n'),
    "py": _text_file("# {0}\n# See teh box.\nx{n} = 1\n"),
    "csv": _text_file('{n},"{0} See teh box."\n', "id,text\n"),
    "docx": _word_file,
    "xlsx": _workbook,
}


def scaling(data: Path, words: int, suffixes: list[str]) -> None:
    """With scripted answers, since the model's time, which is linear, would hide all else."""
    from benchmarks.documents import cipher, with_script

    rows = WORKLOADS["captions"].read(data, 0, None)
    plain = [row["input"] for row in rows if row["input"].replace(" ", "")[:-1].isalpha()]
    model = headlong.load(SMALL_T5, device="cpu")
    mending, ciphering = (
        with_script(model, lambda text: text.replace("teh", "the")),
        with_script(model, cipher),
    )
    for suffix in suffixes:
        how: dict[str, Any] = {"columns": ["text"]} if suffix in ("csv", "xlsx") else {}

        def work(path: Path, how: dict[str, Any] = how) -> None:
            assert mending.edit(path, **how).changed
            assert ciphering.translate(path, "de", source_language="en", **how).changed

        with tempfile.TemporaryDirectory() as folder:
            costs = []
            for size in (words // 10, words):
                count = size // (len(" ".join(plain).split()) // len(plain))
                # The numbers keep any two sentences apart.
                sentences = [f"On day {n}: {plain[n % len(plain)]}" for n in range(count)]
                _WRITERS[suffix](sentences, path := Path(folder, f"a.{suffix}"))
                seconds = min(
                    _seconds(partial(work, path)) for _ in range(3 if size < words else 1)
                )
                tracemalloc.start()
                work(path)
                costs.append((seconds, tracemalloc.get_traced_memory()[1]))
                tracemalloc.stop()
        (time_before, memory_before), (seconds, memory) = costs
        print(
            f"| {suffix} | {seconds:.1f} s | {seconds / time_before:.1f} | {memory / 1e6:.0f} MB "
            f"| {memory / memory_before:.1f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["table", "cache", "scaling"])
    parser.add_argument("data", type=Path, help="the folder with the workloads' JSON Lines files")
    parser.add_argument("--converted", type=Path, default=Path("build/peers"))
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--words", type=int, default=20_000)
    parser.add_argument("--precisions", nargs="+", choices=_PRECISIONS, default=list(_PRECISIONS))
    parser.add_argument("--suffixes", nargs="+", choices=_WRITERS, default=list(_WRITERS))
    given = parser.parse_args()
    warnings.simplefilter("ignore", headlong.HeadlongWarning)
    if given.measure == "table":
        given.converted.mkdir(parents=True, exist_ok=True)
        table(given.data, given.converted, given.rows, given.precisions)
    elif given.measure == "cache":
        cache(given.data, given.words, given.precisions[0])
    else:
        scaling(given.data, given.words, given.suffixes)


if __name__ == "__main__":
    main()
