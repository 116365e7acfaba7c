"""The fields of front matter that a page shows, which a translation must not leave behind."""

import re
from collections.abc import Iterator, Sequence

from headlong.editing.blocks import Excerpt, ProseBlock, Syntax
from headlong.editing.formats.plain import body_lines
from headlong.editing.words import Word, as_shown

# On one line of YAML or TOML, in quotes or bare, and without escapes.
_SHOWN_FIELD = re.compile(
    r"""(?<![^\r\n])(?:title|subtitle|description|summary)[ ]*[:=][ ]*
    (?:"([^"\\\r\n]+)" | '([^'\r\n]+)' | ([\w(][^\r\n\#]*?))[ ]*(?![^\r\n])""",
    re.VERBOSE,
)
_ENDS_BARE_VALUE = re.compile(r":(?: |$)")


def _stays_one_value(old: Sequence[Word], new: Sequence[Word]) -> bool:
    return not _ENDS_BARE_VALUE.search(as_shown(new))


# In the order of the pattern's groups.
_SYNTAXES = (
    Syntax(same_structure=lambda _, new: '"' not in as_shown(new)),
    Syntax(lambda text: text.replace("'", "\u2019")),
    Syntax(same_structure=_stays_one_value),
)


def front_matter_blocks(text: str) -> Iterator[ProseBlock]:
    for found in _SHOWN_FIELD.finditer(text, 0, body_lines(text)[1][0]):
        group = found.lastindex or 1
        yield ProseBlock(Excerpt.of(text, *found.span(group)), (), True, _SYNTAXES[group - 1])
