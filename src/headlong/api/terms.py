"""Keeps a glossary from matching the words of a template or an instruction."""

import unicodedata
from collections.abc import Iterable, Mapping

from headlong.core.options import Options


def with_terms_of(texts: Iterable[str], options: Mapping[str, object]) -> dict[str, object]:
    """The options for a prompt that is made of these texts and of words around them."""
    if not options.get("glossary"):
        return dict(options)
    # The searches bring in numpy, which `headlong --help` should not wait for.
    from headlong.search.methods.constrained_beam import DynamicBeamAllocation, translations

    checked = Options().updated({"glossary": options["glossary"]})
    # The separator keeps a term from matching across two texts.
    wanted = set(translations("\0".join(texts), checked))
    glossary = {
        term: translation
        for term, translation in checked.glossary
        if unicodedata.normalize("NFC", translation) in wanted
    }
    # A text without terms gets the same search as the others.
    search = options.get("search") or DynamicBeamAllocation.name
    return {**options, "glossary": glossary, "search": search}
