"""Asks transformers how it would tokenise for a checkpoint, and writes that down as plain data.

This file also runs as a script, so it imports nothing from the package.
"""

import copy
import json
import re
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

# mBART's de_DE, NLLB's deu_Latn and M2M100's __de__.
_LANGUAGE = re.compile(r"([a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3})|__([a-z]{2,3})__")
_NO_DEFAULT = "{{ raise_exception('there are several templates, and none is named default') }}"


def open_tokenizer(folder: str, hub_name: str = "", **settings: Any) -> Any:
    from transformers import AutoConfig, AutoTokenizer

    settings |= {"local_files_only": True, "trust_remote_code": False}
    if hub_name:
        # transformers mends some models' tokenizers, and knows those by their names on the hub.
        with suppress(ValueError):  # It does not know the architecture.
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            config.name_or_path, settings["config"] = hub_name, config
    with warnings.catch_warnings():
        # Marian's tokenizer recommends a package that it does not use.
        warnings.filterwarnings("ignore", ".*sacremoses")
        return AutoTokenizer.from_pretrained(folder, **settings)


def export(tokenizer: Any) -> dict[str, Any]:
    if type(tokenizer).__name__ == "MistralCommonBackend":
        return _export_tekken(tokenizer._tokenizer_path)
    template, for_tools = tokenizer.chat_template, None
    if isinstance(template, dict):
        template, for_tools = template.get("default", _NO_DEFAULT), template.get("tool_use")
    compiled = getattr(tokenizer, "backend_tokenizer", None)
    added = (compiled.get_added_tokens_decoder() if compiled else {}).items()
    special_ids = (
        [token for token, entry in added if entry.special]
        if compiled
        else tokenizer.all_special_ids
    )
    # Vocabularies that can spell anything name their end token as the unknown one.
    doubles_as_marker = tokenizer.unk_token in (tokenizer.bos_token, tokenizer.eos_token)
    # Only transformers' own code can tell a template's control tokens from those in a message.
    sanitizes = bool(template and getattr(tokenizer, "sanitize_control_tokens", False))
    return {
        "tokenizer": compiled.to_str() if compiled and not sanitizes else None,
        "splits_special_tokens": bool(tokenizer.split_special_tokens),
        "infilling": _infilling(tokenizer),
        "chat_template": template,
        "tool_template": for_tools,
        "response_template": getattr(tokenizer, "response_template", None),
        "is_chat_model": bool(template),
        "special_tokens": {
            name: str(token) for name, token in tokenizer.special_tokens_map.items()
        },
        "special_ids": special_ids,
        "unknown_token": None if doubles_as_marker else tokenizer.unk_token_id,
        "mask_token": tokenizer.mask_token_id,
        "languages": _languages(tokenizer),
        "tidies_spaces": _tidies_spaces(tokenizer, compiled),
    }


def _export_tekken(path: Path) -> dict[str, Any]:
    """mistral-common's tokenizer cannot spell its tokens, so the same vocabulary is compiled."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    own = open_tokenizer(str(path.parent), mistral_format=False).chat_template
    converted: Any = convert_tekken_tokenizer(str(path), own)
    converted.add_bos_token = True
    # mistral-common supplies a template for any checkpoint, also for one that cannot chat.
    return export(converted) | {"is_chat_model": bool(own)}


def _infilling(tokenizer: Any) -> dict[str, Any] | None:
    """CodeLlama encodes a text with <FILL_ME> in it as a pair, by other rules."""
    if not getattr(tokenizer, "fill_token", None) or None in (
        tokenizer.prefix_id,
        tokenizer.middle_id,
        tokenizer.suffix_id,
    ):
        return None
    infilling = {"token": str(tokenizer.fill_token)}
    for name, special in (("plain", False), ("special", True)):
        paired = copy.deepcopy(tokenizer)
        paired.set_infilling_processor(False, add_special_tokens=special)
        infilling[name] = paired.backend_tokenizer.to_str()
    return infilling


def _languages(tokenizer: Any) -> dict[str, int]:
    if not hasattr(tokenizer, "src_lang"):
        return {}
    matches = (
        (_LANGUAGE.fullmatch(piece), token) for piece, token in tokenizer.get_vocab().items()
    )
    known = {found[1] or found[2]: token for found, token in matches if found}
    return dict(sorted((known | getattr(tokenizer, "lang_code_to_id", {})).items()))


def _tidies_spaces(tokenizer: Any, compiled: Any) -> bool:
    """A BPE vocabulary holds the text's own spaces, which tidying would destroy."""
    insists = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    is_bpe = compiled is not None and type(compiled.model).__name__ == "BPE"
    return bool(
        tokenizer.clean_up_tokenization_spaces
        and (not is_bpe or getattr(tokenizer, insists, False))
    )


if __name__ == "__main__":
    # transformers would otherwise spend seconds importing PyTorch, which tokenizers never need.
    sys.modules["torch"] = None  # type: ignore[assignment]
    json.dump(export(open_tokenizer(*sys.argv[1:])), sys.stdout)
