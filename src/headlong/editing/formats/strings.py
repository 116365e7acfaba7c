"""A text inside a catalogue or a table: plain, or a fragment of HTML."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from headlong.editing.blocks import Excerpt, ProseBlock
from headlong.editing.formats.html import markup_blocks
from headlong.editing.formats.plain import plain_block, plain_blocks
from headlong.editing.words import LINE_END, line_starts, split_lines

# A lone <name> is more often a placeholder.
_HTML = re.compile(r"</[a-z][a-z0-9]*>|<br\b|&(?:amp|nbsp|quot|#\d+);", re.IGNORECASE)


def string_blocks(string: Excerpt, escape: Callable[[str], str]) -> Iterator[ProseBlock]:
    text = string.text
    if _HTML.search(text):
        blocks = markup_blocks(text)
    elif LINE_END.search(text):
        blocks = plain_blocks(text, split_lines(text), line_starts(text))
    else:
        blocks = iter([plain_block(text, [(0, len(text))], True)])
    return (replace(block, fragment=True).within(string, escape) for block in blocks)
