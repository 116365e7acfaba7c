import inspect
import re
from dataclasses import fields
from pathlib import Path

import headlong
from headlong.core.options import FIELDS

PAGE = (Path(__file__).parent.parent / "docs" / "options.md").read_text(encoding="utf-8")


def test_every_option_and_field_is_documented():
    names = [*FIELDS, *inspect.getfullargspec(headlong.load).kwonlyargs]
    for kind in (headlong.Result, headlong.Stats, headlong.Chunk, headlong.Logprob):
        names += [field.name for field in fields(kind)]
    assert [name for name in names if f"`{name}`" not in PAGE] == []


def test_the_example_runs():
    scope = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], scope)
    assert scope["chunk"].result.text == scope["result"].text
    assert len(scope["results"]) == 2
