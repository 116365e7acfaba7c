"""Runs files that others wrote through `edit` and `translate`, with scripted answers.

An echo must give the same bytes. Capitals, and a cipher that also reorders the words, must change
nothing but prose for the format's own parser. What stays in lower case was not reached.
"""

import argparse
import codecs
import random
import re
import subprocess
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import headlong
from benchmarks.document_readers import READERS, Reading, docx, header_of
from benchmarks.workloads import SMALL_CHAT, SMALL_T5
from headlong.api.model import Model, runner_of
from headlong.api.runner import RequestRunner

_PROSE_WORD = re.compile(r"(?<![^\s(\"\u201c])[^\W\d_]+(?=[.,;:!?)\"\u201d]*(?!\S))")
_MAX_BYTES = 100_000


@dataclass(frozen=True)
class _ScriptedRunner(RequestRunner):
    answer: Callable[[str], str] = str

    def prepare(self, prompt: Any, given: Mapping[str, object], *_: Any) -> Any:
        return given.get("prediction") or prompt.partition(": ")[2]

    def in_order(self, tasks: Iterable[Any], batch_size: int) -> Generator[Any, None, None]:
        for text in tasks:
            answer = self.answer(text) if isinstance(text, str) else ""
            yield headlong.Result(
                text=answer,
                token_ids=[],
                finish_reason="stop",
                logprobs=None,
                stats=headlong.Stats(),
            )


def with_script(model: Model, answer: Callable[[str], str]) -> Model:
    runner = runner_of(model)
    origin = replace(runner.origin, remembers=False)
    scripted = _ScriptedRunner(runner.builder, runner.scheduler, origin=origin, answer=answer)
    return Model(scripted, model._placement)


def capitals(text: str) -> str:
    return "".join(letter.upper() if len(letter.upper()) == 1 else letter for letter in text)


def cipher(text: str) -> str:
    """Each word in ROT13, and the second and third of every four exchanged."""
    words = re.sub(r"[a-zA-Z]{2,}", lambda found: codecs.encode(found[0], "rot13"), text).split()
    for at in range(1, len(words) - 2, 4):
        if words[at].isalpha() and words[at + 1].isalpha():
            words[at : at + 2] = words[at + 1], words[at]
    return " ".join(words)


def _lower_case(reading: Reading) -> list[str]:
    return [word for word in _PROSE_WORD.findall(" ".join(reading.prose)) if word != capitals(word)]


def survey(path: Path, chat: Model, t5: Model, verbose: bool) -> Counter[str]:
    read, content = READERS[path.suffix], path.read_bytes()
    try:
        old, columns = read(content), header_of(path)
    except Exception:  # Each parser has errors of its own.
        return Counter(["unreadable"])
    if not _lower_case(old):
        return Counter()
    how: dict[str, Any] = {"columns": columns, "kind": "comments" if path.suffix == ".py" else None}
    try:
        echo = with_script(chat, str).edit(path, **how)
        shout = with_script(chat, capitals).edit(path, "Convert to upper case.", **how)
        translation = (
            with_script(t5, cipher).translate(path, "de", source_language="en", **how)
            if path.suffix != ".po"
            else echo
        )
    except headlong.HeadlongError as error:
        print(error)
        return Counter(["refused"])
    try:
        new, translated = read(shout.content), read(translation.content)
    except subprocess.CalledProcessError:
        new = translated = Reading()
    checks = {
        "echo": echo.content == content,
        "edit": old.rest == new.rest and _letters(old) == _letters(new),
        "translation": Counter(map(repr, old.rest)) == Counter(map(repr, translated.rest)),
    }
    if path.suffix == ".docx":
        checks["edit"] &= docx(shout.content, "reject").prose == docx(content, "reject").prose
    left = _lower_case(new)
    if not all(checks.values()) or (verbose and len(left) > len(_lower_case(old)) / 20):
        reasons = Counter(one.reason[:40] for one in shout.skipped)
        print(path, checks, len(left), " ".join(left[:25]), dict(reasons.most_common(2)))
        pairs: list[tuple[Any, Any]] = [
            (old.rest, new.rest),
            (_letters(old).split("."), _letters(new).split(".")),
        ]
        for was, now in (*pairs, (old.rest, translated.rest)):
            before, after = Counter(map(repr, was)), Counter(map(repr, now))
            if before != after:
                print("   ", *(str(list(one))[:180] for one in (before - after, after - before)))
    counts = {"files": 1, "words": len(_lower_case(old)), "left": len(left)}
    counts |= {"sentences": translation.pieces, "marked": len(translation.skipped)}
    return Counter(counts | {name: int(passed) for name, passed in checks.items()})


def _letters(reading: Reading) -> str:
    return re.sub(r"[\s#]", "", capitals("".join(reading.unsure or reading.prose)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--suffixes", nargs="+", choices=list(READERS), default=list(READERS))
    parser.add_argument("--files", type=int, default=40, help="of each suffix, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="show what was not reached")
    given = parser.parse_args()
    warnings.simplefilter("ignore", headlong.HeadlongWarning)
    chat, t5 = (headlong.load(name, device="cpu") for name in (SMALL_CHAT, SMALL_T5))
    found = sorted(one for folder in given.folders for one in folder.rglob("*.*"))
    for suffix in given.suffixes:
        paths = [one for one in found if one.suffix == suffix and one.is_file()]
        paths = [one for one in paths if one.stat().st_size <= _MAX_BYTES]
        random.Random(given.seed).shuffle(paths)
        total = Counter[str]()
        for path in paths:
            if total["files"] < given.files:
                total += survey(path, chat, t5, given.verbose)
        cells = [
            total[name] for name in ("files", "refused", "words", "echo", "edit", "translation")
        ]
        reached = 1 - total["left"] / max(1, total["words"])
        print(
            f"| {suffix} | {' | '.join(map(str, cells))} | {reached:.1%} |", dict(total), flush=True
        )


if __name__ == "__main__":
    main()
