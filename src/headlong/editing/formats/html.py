"""HTML, whole or in fragments: its text, and the attributes that readers are shown."""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from html.parser import HTMLParser
from typing import NamedTuple

from headlong.core.errors import HeadlongError
from headlong.editing.blocks import ProseBlock, Span, Syntax, raised_role, sliced
from headlong.editing.formats.base import Format, Splice, names
from headlong.editing.words import MarkupRole

_VOID = names("area base br col embed hr img input link meta param source track wbr")
_MARKING = names(
    "a abbr acronym b bdi bdo big cite data del dfn em font i ins mark nobr q s small span "
    "strike strong time u"
)
# These are words of their sentence, and their content is no prose.
_FIXED = names(
    "code kbd samp var tt math svg ruby sub sup img input audio video object iframe canvas"
)
_NO_PROSE = names("script style pre textarea xmp listing")
_BLOCKS = names(
    "address article aside blockquote br button caption center dd details div dl dt figcaption "
    "figure footer h1 h2 h3 h4 h5 h6 header hr label li nav ol option p pre section summary "
    "table tbody td tfoot th thead tr ul"
)
_TAG_NAME = re.compile(r"<(/?)([^\s/>]*)")
_ATTRIBUTE = re.compile(r"""([^\s=/>]+)(?:\s*=\s*(?:"([^"]*)"|'([^']*)'|[^\s>]*))?""")
_SHOWN_ATTRIBUTES = ("alt", "title", "placeholder", "aria-label")
_SHOWN_META = ("description", "og:title", "og:description", "twitter:title", "twitter:description")
_ENTITIES = re.compile(r"&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|[A-Za-z][A-Za-z0-9]{1,31});")
_TEMPLATE = r"\{%.{0,1000}?%\}|\{\{.{0,1000}?\}\}|\{\#.{0,1000}?\#\}|<%.{0,1000}?%>"
_PROGRAM = re.compile(rf"{_TEMPLATE}|<\?(?:php|=)(?:.*?\?>|.*)", re.DOTALL)
_OUTSIDE_ENTITY = re.compile(r"<!ENTITY\s[^<>]{0,400}\b(?:SYSTEM|PUBLIC)\b")
_LANGUAGE = re.compile(r"""<html\b[^<>]{0,1000}?\slang=["']([\w-]*)""", re.IGNORECASE)
_LETTER = re.compile(r"[^\W\d_]")


def _escaped(text: str) -> str:
    return html.escape(text, quote=False)


def _in_ascii(text: str) -> str:
    return text.encode("ascii", "xmlcharrefreplace").decode()


_TEXT = Syntax(_escaped)


class Html(Format):
    def read(self, text: str) -> Iterator[ProseBlock]:
        # Anywhere else, it is an example that a page shows.
        if _OUTSIDE_ENTITY.search(text.partition("<html")[0].partition("<body")[0]):
            raise HeadlongError("It names an outside entity, which is never read.")
        syntax = _TEXT if self._takes_any_letter else Syntax(lambda t: _in_ascii(_escaped(t)))
        return markup_blocks(text, syntax)

    def companions(self, splices: Sequence[Splice]) -> list[Splice]:
        language = self.purpose.language
        found = _LANGUAGE.search(self.text) if language and splices else None
        return [Splice(*found.span(1), language)] if found and language else []

    @cached_property
    def _takes_any_letter(self) -> bool:
        """A page in ASCII may be served in any encoding, unless it names one."""
        declared = re.search(r"""(?:charset|encoding)=["']?utf-?8""", self.text, re.IGNORECASE)
        unicode = self.document.encoding.startswith("utf")
        return unicode and bool(declared or self.document.bom or not self.text.isascii())


def inline_role(text: str, start: int, end: int) -> MarkupRole:
    """Of a tag within a paragraph of Markdown, where any element may stand."""
    found = _TAG_NAME.match(text, start)
    assert found is not None
    closes, name = found.groups()
    # In MDX, a name with a capital is a component's.
    if name.lower() in _BLOCKS and not name.istitle():
        return MarkupRole.BREAK
    if name.startswith(("!", "?")):
        return MarkupRole.POINT
    if name in _VOID or text[end - 2] == "/":
        return MarkupRole.FIXED
    return MarkupRole.CLOSING if closes else MarkupRole.OPENING


class _Tag(NamedTuple):
    start: int
    end: int
    # A comment or a declaration has none.
    name: str
    closes: bool = False
    empty: bool = False
    attributes: dict[str, str | None] = {}  # noqa: RUF012 (never changed)


class _TagFinder(HTMLParser):
    def __init__(self, text: str) -> None:
        super().__init__(convert_charrefs=False)
        self.tags: list[_Tag] = []
        # The parser stops at a stray "&#", and a template's code may hold "<".
        self._text = _PROGRAM.sub(lambda found: "_" * len(found[0]), text).replace("&", "_")
        self._starts = [0, *(found.end() for found in re.finditer("\n", self._text))]
        # `close` would search the rest again for each tag that never ends.
        self.feed(self._text)
        self.tags.append(_Tag(len(text) - len(self.rawdata), len(text), "html", closes=True))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        start, source = self._offset(), self.get_starttag_text() or ""
        empty = tag in _VOID or source.endswith("/>")
        self.tags.append(_Tag(start, start + len(source), tag, False, empty, dict(attrs)))

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_starttag(tag, attrs)

    def handle_endtag(self, tag: str) -> None:
        self._add(tag)

    def handle_comment(self, data: str) -> None:
        self._add("", len(data) + 2 + 2 * self._text.startswith("<!--", self._offset()))

    def handle_decl(self, decl: str) -> None:
        self._add("html", len(decl))

    def unknown_decl(self, data: str) -> None:
        self._add("html", len(data) + 3)

    def handle_pi(self, data: str) -> None:
        self._add("html", len(data))

    def _add(self, name: str, least: int = 0) -> None:
        start = self._offset()
        self.tags.append(_Tag(start, self._text.index(">", start + least) + 1, name, True))

    def _offset(self) -> int:
        line, column = self.getpos()
        return self._starts[line - 1] + column


def markup_blocks(text: str, syntax: Syntax = _TEXT) -> Iterator[ProseBlock]:
    try:
        tags = _TagFinder(text).tags
    except AssertionError as error:  # Its error for a section such as <![x.
        raise HeadlongError(f"It is not HTML: {error}.") from None
    partners = _partners(tags)
    spans: list[Span] = []
    start = done = at = 0
    paragraph = False
    while at < len(tags):
        tag, last = tags[at], tags[at]
        spans += _text_spans(text, done, tag.start)
        kept = _is_kept(tag)
        if kept or (tag.name in _FIXED and not tag.closes):
            last = tags[at := partners.get(at, at)]
        inner = [] if kept else list(_attribute_blocks(text, tag, syntax))
        yield from inner
        if role := _role(text, tag, last):
            plain = (
                re.sub(r"<[^<>]*>", "", text[tag.end : last.start])
                if role is MarkupRole.FIXED
                else ""
            )
            spans.append(Span(tag.start, last.end, role, html.unescape(plain), bool(inner)))
        else:
            if _LETTER.search(text, start, tag.start):
                parted = _with_links_apart(text, start, tag.start, spans)
                yield sliced(text, start, tag.start, parted, not paragraph, syntax)
            start, spans, paragraph = last.end, [], tag.name == "p" and not tag.closes
        done, at = last.end, at + 1


def _partners(tags: Sequence[_Tag]) -> dict[int, int]:
    """For each start tag that has one, its end tag."""
    partners, unclosed = {}, dict[str, list[int]]()
    for at, tag in enumerate(tags):
        if tag.closes and unclosed.get(tag.name):
            partners[unclosed[tag.name].pop()] = at
        elif not (tag.closes or tag.empty):
            unclosed.setdefault(tag.name, []).append(at)
    return partners


def _is_kept(tag: _Tag) -> bool:
    classes = (tag.attributes.get("class") or "").split()
    asked = tag.attributes.get("translate") == "no" or not {"notranslate", "math"}.isdisjoint(
        classes
    )
    return not tag.closes and (asked or tag.name in _NO_PROSE)


def _role(text: str, tag: _Tag, last: _Tag) -> MarkupRole | None:
    """None for a tag that ends a block."""
    if tag.name in ("", "wbr"):
        return MarkupRole.POINT
    if tag.name == "br":
        return MarkupRole.BREAK
    if tag.name == "sup" and last is not tag:
        return raised_role(text[max(0, tag.start - 3) : tag.start])
    if tag.name in _FIXED or (tag.name in _MARKING and last is not tag):
        return MarkupRole.FIXED
    if tag.name in _MARKING:
        return (
            MarkupRole.CLOSING
            if tag.closes
            else MarkupRole.POINT
            if tag.empty
            else MarkupRole.OPENING
        )
    return None


def _text_spans(text: str, start: int, end: int) -> Iterator[Span]:
    """Entities, and what a template engine reads."""
    done = start
    for code in (*_PROGRAM.finditer(text, start, end), None):
        yield from entities(text, done, code.start() if code else end)
        if code:
            # A statement, such as a loop's start, must stay around what it holds.
            is_value = code[0].startswith(("{{", "<%=", "<?=", "{% trans", "{% url"))
            yield Span(*code.span(), MarkupRole.FIXED if is_value else MarkupRole.BREAK)
            done = code.end()


def entities(text: str, start: int, end: int) -> Iterator[Span]:
    for found in _ENTITIES.finditer(text, start, end):
        plain = html.unescape(found[0])
        known = len(plain) == 1
        yield Span(*found.span(), MarkupRole.TEXT if known else MarkupRole.FIXED, plain * known)


def _attribute_blocks(text: str, tag: _Tag, syntax: Syntax) -> Iterator[ProseBlock]:
    named = tag.attributes.get("name") or tag.attributes.get("property")
    shown: tuple[str, ...] = (
        ("content",) if tag.name == "meta" and named in _SHOWN_META else _SHOWN_ATTRIBUTES
    )
    if tag.name == "input" and tag.attributes.get("type") in ("submit", "button", "reset"):
        # With a name, the value is also what the form sends.
        shown += ("value",) * ("name" not in tag.attributes)
    if tag.name in ("link", "style") or tag.attributes.keys().isdisjoint(shown):
        return
    quoted = replace(
        syntax, escape=lambda new: syntax.escape(new).replace('"', "&quot;").replace("'", "&#39;")
    )
    for found in _ATTRIBUTE.finditer(text, tag.start + 1 + len(tag.name), tag.end):
        if found[1].lower() in shown and (found[2] or found[3]):
            start, end = found.span(2 if found[2] else 3)
            # One word, or a kind and a path as in "struct std::vec::Vec", names something.
            if (found[1] == "value" or re.search(r"\w \w", text[start:end])) and "::" not in text[
                start:end
            ]:
                yield sliced(text, start, end, _text_spans(text, start, end), True, quoted)


def _with_links_apart(text: str, start: int, end: int, spans: list[Span]) -> list[Span]:
    """Links with no word between them are a menu, and no sentence."""
    result, depth, done = [], 0, start
    for span in [*spans, Span(end, end, MarkupRole.BREAK)]:
        if depth <= 0 and _LETTER.search(text, done, span.start):
            return spans
        found = _TAG_NAME.match(text, span.start, span.end)
        if (
            found
            and found[2].lower() == "a"
            and span.role in (MarkupRole.OPENING, MarkupRole.CLOSING)
        ):
            depth += -1 if found[1] else 1
            result.append(span._replace(role=MarkupRole.BREAK))
        else:
            result.append(span)
        done = span.end
    return result[:-1]
