"""Asks transformers how it would tokenise for a checkpoint, and writes that down as plain data.

This file also runs as a script, so it imports nothing from the package.
"""

import json
import re
import sys
import warnings
from typing import Any

# mBART's de_DE, NLLB's deu_Latn and M2M100's __de__.
_LANGUAGE = re.compile(r"([a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3})|__([a-z]{2,3})__")


def open_tokenizer(folder: str) -> Any:
    from transformers import AutoTokenizer

    with warnings.catch_warnings():
        # Marian's tokenizer recommends a package that it does not use.
        warnings.filterwarnings("ignore", ".*sacremoses")
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def export(tokenizer: Any) -> dict[str, Any]:
    template = tokenizer.chat_template
    compiled = getattr(tokenizer, "backend_tokenizer", None)
    added = (compiled.get_added_tokens_decoder() if compiled else {}).items()
    special_ids = (
        [token for token, entry in added if entry.special]
        if compiled
        else tokenizer.all_special_ids
    )
    # Vocabularies that can spell anything name their end token as the unknown one.
    doubles_as_marker = tokenizer.unk_token in (tokenizer.bos_token, tokenizer.eos_token)
    return {
        "tokenizer": compiled.to_str() if compiled else None,
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": {
            name: str(token) for name, token in tokenizer.special_tokens_map.items()
        },
        "special_ids": special_ids,
        "unknown_token": None if doubles_as_marker else tokenizer.unk_token_id,
        "mask_token": tokenizer.mask_token_id,
        "languages": _languages(tokenizer),
        "tidies_spaces": _tidies_spaces(tokenizer),
    }


def _languages(tokenizer: Any) -> dict[str, int]:
    if not hasattr(tokenizer, "src_lang"):
        return {}
    matches = (
        (_LANGUAGE.fullmatch(piece), token) for piece, token in tokenizer.get_vocab().items()
    )
    known = {found[1] or found[2]: token for found, token in matches if found}
    return dict(sorted((known | getattr(tokenizer, "lang_code_to_id", {})).items()))


def _tidies_spaces(tokenizer: Any) -> bool:
    # The setting alone does not tell: transformers overrules it for some kinds of tokenizer.
    tokens = tokenizer.encode("a , b .", add_special_tokens=False)
    untidied = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return bool(tokenizer.decode(tokens) != untidied)


if __name__ == "__main__":
    # transformers would otherwise spend seconds importing PyTorch, which tokenizers never need.
    sys.modules["torch"] = None  # type: ignore[assignment]
    json.dump(export(open_tokenizer(sys.argv[1])), sys.stdout)
