"""Which kind of document a file is."""

import re
from pathlib import PurePath

from headlong.files.encoding import STANDARD_INPUT

KINDS = ("markdown", "text", "source")

_MARKDOWN = {".md", ".markdown", ".mdown", ".mkd", ".mdx", ".qmd", ".rmd"}
_TEXT = {"", ".txt", ".text"}
_LISTS_FOR_PROGRAMS = re.compile(
    r"(requirements|constraints|robots).*\.txt|(jenkins|just|proc|brew|pip)file|codeowners|\..*"
)


def language_of(path: str) -> str:
    """The name that a fence of code would give it, if it has one."""
    from pygments.lexers import find_lexer_class_for_filename

    lexer = find_lexer_class_for_filename(PurePath(path).name)
    names = [name for name in (lexer.aliases if lexer else ()) if name != "text"]
    return names[0] if names else ""


def kind_of(path: str, text: str) -> str:
    """What is not known to be prose is source, of which no part is taken for a sentence."""
    name = PurePath(path)
    # Markdown is the safer guess at what has no name: it leaves more alone.
    if name.suffix.lower() in _MARKDOWN or path == STANDARD_INPUT:
        return "markdown"
    is_program = (
        text.startswith("#!")
        or _LISTS_FOR_PROGRAMS.fullmatch(name.name.lower())
        or language_of(path)
    )
    return "text" if name.suffix.lower() in _TEXT and not is_program else "source"
