"""Languages under the names and codes that people and models use. Babel has CLDR's tables."""

import re
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from babel import Locale
from babel.core import get_global

from headlong.core import checks
from headlong.core.errors import HeadlongError, brief

_TAG = re.compile(r"([A-Za-z]{2,3})(?:[-_]([A-Za-z]{4}))?(?:[-_]([A-Za-z]{2}|\d{3}))?")
# Models and CLDR differ on which of the two names Norwegian's written standard.
_SAME = {"no": "nb"}
_MAX_LISTED = 40


class Language(NamedTuple):
    code: str
    script: str = ""
    territory: str = ""

    @property
    def tag(self) -> str:
        """Of BCP 47, without what goes without saying, or what mBART has made up."""
        script = self.script * (self.script != Language(self.code).likely_script)
        is_place = self.territory in _english().territories and (self.code, self.territory) != (
            "ar",
            "AR",
        )
        return "-".join(filter(None, [self.code, script, self.territory * is_place]))

    @property
    def name(self) -> str:
        return str(_english().languages.get(self.code, self.code))

    @property
    def full_name(self) -> str:
        """Such as "Portuguese (Brazil)"."""
        names = _english().scripts, _english().territories
        details = [
            table[part] for part in self.tag.split("-")[1:] for table in names if part in table
        ]
        return f"{self.name} ({', '.join(details)})" if details else self.name

    @property
    def likely_script(self) -> str:
        likely = get_global("likely_subtags")
        full = likely.get(f"{self.code}_{self.territory}") or likely.get(self.code) or "_"
        return self.script or str(full.split("_")[1])


def parse_language(text: str) -> Language | None:
    """From a code such as de, deu, pt-BR, de_DE or deu_Latn, or from a name in English."""
    found = _TAG.fullmatch(text)
    code = found[1].lower() if found else ""
    code = get_global("language_aliases").get(code, code).partition("_")[0]
    if found and (code in _english().languages or code in get_global("likely_subtags")):
        return Language(_SAME.get(code, code), (found[2] or "").title(), (found[3] or "").upper())
    named = _by_name().get(text.casefold())
    return parse_language(named) if named and named != text else None


def language_of_option(option: str, value: object) -> Language:
    if (language := parse_language(checks.text(option, value).strip())) is None:
        raise HeadlongError(
            f"{option} {brief(value)} names no language. Give a code such as de or pt-BR, or a "
            "name in English."
        )
    return language


def model_code(language: Language, codes: Collection[str]) -> str | None:
    """The one of a model's codes that means this language, in this script."""
    parsed = {code: parse_language(code) for code in codes}
    same = {code: one for code, one in parsed.items() if one and one.code == language.code}
    fitting = [code for code, one in same.items() if one.likely_script == language.likely_script]
    return max(fitting, key=lambda code: same[code].territory == language.territory, default=None)


def lacks(role: str, language: Language, codes: Collection[str]) -> HeadlongError:
    known = ", ".join(sorted(codes)[:_MAX_LISTED]) + ", ..." * (len(codes) > _MAX_LISTED)
    return HeadlongError(
        f"This model does not translate {role} {language.full_name}, only {role}: {known}."
    )


@cache
def _english() -> Locale:
    return Locale("en")


@cache
def _by_name() -> dict[str, str]:
    return {name.casefold(): code for code, name in _english().languages.items()}
