"""MDX: Markdown with imports, components and expressions. Those are masked for its parser."""

import re
from collections.abc import Iterator

from headlong.editing.blocks import ProseBlock
from headlong.editing.formats.markdown import Markdown, block_parser, markdown_blocks
from headlong.editing.formats.plain import body_lines

# MDX has neither, so that a component's content may be indented.
_PARSER = block_parser().disable(["code", "html_block"])
_START = re.compile(
    r"""(?P<fence>(?<![^\r\n])[ \t>]*(?:[-*+][ ]|\d+\.[ ])?(?P<signs>`{3,}(?![^\r\n]*`)|~{3,}))
    | (?P<module>(?<![^\r\n])(?:import|export)[ {*])
    | (?<!`)(?P<ticks>`+)(?!`)(?:(?!\n\s*\n).){1,2000}?(?<!`)(?P=ticks)(?!`)
    | \\. | (?P<expression>\{) | (?P<comment><!--)
    | (?P<tag></?(?![a-z]+://)(?:[A-Za-z_][\w.:-]*(?=[\s/>])|(?=>)))""",
    re.VERBOSE | re.DOTALL,
)
_IN_SCRIPT = re.compile(
    r"""/\*.*?\*/ | (?<![:\w])//[^\r\n]* | `(?:[^`\\]|\\.)*` | "(?:[^"\\\r\n]|\\.)*"
    | (?<!\w)'(?:[^'\\\r\n]|\\.)*' | [][{}()] | (?P<blank>(?:\r\n|\r(?!\n)|\n)[ \t]*(?=[\r\n]))""",
    re.VERBOSE | re.DOTALL,
)
# An admonition with a title, which then reads as a heading.
_TITLED = re.compile(r"(?<![^\r\n]):::+\w+ +(?=[A-Z])")
_IN_TAG = re.compile(r""""[^"]*"|'[^']*'|[{>]""")


class Mdx(Markdown):
    def body(self, text: str) -> Iterator[ProseBlock]:
        return markdown_blocks(
            _TITLED.sub(lambda found: "#".ljust(len(found[0])), _masked(text)), _PARSER
        )


def _masked(text: str) -> str:
    """Of the same length. What is alone on its lines is blank, and the rest reads as HTML."""
    parts, done = [], 0
    found = list(_code(text))
    blank = list(text)
    for start, end, _ in found:
        blank[start:end] = " " * (end - start)
    bare = "".join(blank)
    alone = [line.span() for line in re.finditer(r"(?<![^\r\n])[ \t]+(?![^\r\n])", bare)]
    line = 0
    for start, end, name in found:
        while line < len(alone) and alone[line][1] < end:
            line += 1
        size = end - start
        if name is None or size < 3 or (line < len(alone) and alone[line][0] <= start):
            mask = " " * size
        else:
            closer = "/>" if not name or text[end - 2] == "/" else ">"
            mask = (name or "<x")[: size - len(closer)].ljust(size - len(closer)) + closer
        parts += [text[done:start], mask]
        done = end
    return "".join(parts) + text[done:]


def _code(text: str) -> Iterator[tuple[int, int, str | None]]:
    """Each with how a tag for it starts: None for a module's statement, "" for an expression."""
    at = body_lines(text)[1][0]
    while found := _START.search(text, at):
        start, at = found.span()
        if signs := found["signs"]:
            closer = re.compile(rf"[\r\n][ \t>]*{signs}+[ \t]*(?![^\r\n])").search(text, at)
            at = closer.end() if closer else len(text)
        elif found["module"] and _starts_block(text, start):
            yield start, (at := _script_end(text, start, until_blank=True)), None
        elif found["expression"]:
            yield start, (at := _script_end(text, start)), ""
        elif found["comment"]:
            yield start, (at := end + 3 if (end := text.find("-->", at)) >= 0 else len(text)), ""
        elif name := found["tag"]:
            # HTML has no tag without a name, and none with a dot in it.
            yield start, (at := _tag_end(text, at)), re.sub(r"[_.:]|(?<=[</])$", "x", name)


def _starts_block(text: str, start: int) -> bool:
    before = text[max(0, start - 200) : start]
    return not before.strip() or bool(re.search(r"(?:\n|\r(?!\n))\s*[\r\n]\Z|---\s*\Z", before))


def _script_end(text: str, start: int, until_blank: bool = False) -> int:
    """Where its brackets are closed. A statement goes on to the next blank line after that."""
    depth = 0
    for found in _IN_SCRIPT.finditer(text, start):
        depth += (found[0] in ("{", "[", "(")) - (found[0] in ("}", "]", ")"))
        if depth <= 0 and (found["blank"] or not until_blank):
            return found.start() if until_blank else found.end()
    return len(text)


def _tag_end(text: str, at: int) -> int:
    while found := _IN_TAG.search(text, at):
        if found[0] == ">":
            return found.end()
        at = _script_end(text, found.start()) if found[0] == "{" else found.end()
    return len(text)
