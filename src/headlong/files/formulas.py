"""Keeps a spreadsheet from running a cell as a formula, by an apostrophe before it."""

import re

_SIGN = re.compile(r"[\s\x00-\x1f\u200b\ufeff]*([-=+@])")
_NUMBER = re.compile(r"[-+][0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")
# A name before a bracket, a DDE link, or a reference to another sheet or file.
_CALL = re.compile(r"[^\W\d][\d.]*[\s\x00-\x1f]*\(|\||![\w$']|'[!#]|\[")
# A spreadsheet that expects semicolons disregards the quotes of a table with commas. It then starts
# a cell after each semicolon and line end in ours.
_INNER_CELL = re.compile(r"([;\r\n])([^;\r\n]+)")
# Lists, diffs, arrows and a wink start so too, and must stay as they are.
_INNER_FORMULA = re.compile(r'."*=(?!>)|;"*[-+@](?![\s)])', re.DOTALL)
_FROM_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}


def guard_answer(text: str) -> str:
    """For a model's text, where a spreadsheet would show "- Yes" as an error."""
    is_formula = _sign(text) and not _NUMBER.fullmatch(text)
    return "'" * bool(is_formula) + _INNER_CELL.sub(_guard_inner, text)


def guard_cell(text: str) -> str:
    """For the user's own text, which changes only if it is a formula or could call a function."""
    sign = _sign(text)
    is_formula = sign == "=" or (sign and _CALL.search(_plain(text)))
    return "'" * bool(is_formula) + _INNER_CELL.sub(_guard_inner, text)


def _guard_inner(cell: re.Match[str]) -> str:
    plain = _plain(cell[0])
    return (
        f"{cell[1]}'{cell[2]}" if _INNER_FORMULA.match(plain) and _CALL.search(plain) else cell[0]
    )


def _sign(text: str) -> str:
    found = _SIGN.match(_plain(text))
    return found[1] if found else ""


def _plain(text: str) -> str:
    """Some spreadsheets take full-width signs and brackets for the usual ones."""
    return text.translate(_FROM_FULL_WIDTH)
