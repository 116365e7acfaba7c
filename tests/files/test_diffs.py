"""Patches and word diffs, of short files and of books."""

import difflib
import random
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headlong.cli.word_diff import word_diff
from headlong.files.patch import unified_diff

LINES = st.lists(st.sampled_from([b"\n", *(b"%d\n" % n for n in range(9))]), max_size=30)
COUNT = 3000
BOOKS = {
    "distinct": lambda n: f"She have {n} cats.\n\nIt is day {n}.\n\n",
    "all changed": lambda n: f"She have {n} cats.\n\n",
    "repeated": lambda n: "She have cats.\n\nIt is day.\n\n",
    "one line": lambda n: f"She have {n} cats. ",
    "one line, repeated": lambda n: "She have cats. ",
}


def both_patches(old, new):
    theirs = difflib.diff_bytes(difflib.unified_diff, old, new, b"a/x", b"b/x")
    return unified_diff("x", b"".join(old), b"".join(new)), b"".join(theirs)


@given(st.sets(st.integers(0, 40)), st.sets(st.integers(0, 40), max_size=6))
def test_a_patch_is_that_of_difflib_where_lines_can_be_paired_in_only_one_way(old, toggled):
    ours, theirs = both_patches(*([b"%d\n" % n for n in sorted(s)] for s in (old, old ^ toggled)))
    assert ours == theirs


@given(LINES, LINES)
def test_a_patch_removes_no_more_lines_than_that_of_difflib(old, new):
    ours, theirs = both_patches(old, new)
    assert ours.count(b"\n-") <= theirs.count(b"\n-")


@pytest.mark.parametrize("kinds", [2, 40, 2000])
def test_git_applies_a_long_patch(kinds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = random.Random(kinds)
    old = [b"%d\n" % rng.randrange(kinds) for _ in range(2000)]
    new = list(old)
    for _ in range(30):
        at, origin = rng.randrange(len(new)), rng.randrange(len(old))
        new[at : at + rng.choice([0, 1, 150])] = old[origin : origin + rng.choice([0, 1, 150])]
    Path("x").write_bytes(b"".join(old))
    patch = unified_diff("x", b"".join(old), b"".join(new)[:-1])
    subprocess.run(["git", "apply"], input=patch, check=True)
    assert Path("x").read_bytes() == b"".join(new)[:-1]


@pytest.mark.parametrize("book", BOOKS)
def test_a_book_shows_only_its_changes_without_the_slow_search_of_difflib(book, monkeypatch):
    monkeypatch.delattr(difflib.SequenceMatcher, "find_longest_match")
    old = "".join(map(BOOKS[book], range(COUNT)))
    new = old.replace("have", "has")
    shown = "".join(word_diff("x", old, new, sys.stdout, coloured=False))
    assert shown.count("[-have-]{+has+}") == shown.count("[-") == shown.count("{+") == COUNT
    patch = unified_diff("x", old.encode(), new.encode())
    assert patch.count(b"\n-") == (1 if "one line" in book else COUNT)
