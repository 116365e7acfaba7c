"""Asks transformers how it would tokenise for a checkpoint, and writes that down as plain data.

This file also runs as a script, so it imports nothing from the package.
"""

import json
import sys
from typing import Any


def export(folder: str) -> dict[str, Any]:
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(
        folder, local_files_only=True, trust_remote_code=False
    )
    template = tokenizer.chat_template
    special_tokens = tokenizer.special_tokens_map
    # Vocabularies that can spell anything name their end token as the unknown one.
    doubles_as_marker = tokenizer.unk_token in (tokenizer.bos_token, tokenizer.eos_token)
    return {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": {name: str(token) for name, token in special_tokens.items()},
        "unknown_token": None if doubles_as_marker else tokenizer.unk_token_id,
        "tidies_spaces": _tidies_spaces(tokenizer),
    }


def _tidies_spaces(tokenizer: Any) -> bool:
    # The setting alone does not tell: transformers overrules it for some kinds of tokenizer.
    tokens = tokenizer.encode("a , b .", add_special_tokens=False)
    untidied = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return bool(tokenizer.decode(tokens) != untidied)


if __name__ == "__main__":
    # transformers would otherwise spend seconds importing PyTorch, which tokenizers never need.
    sys.modules["torch"] = None  # type: ignore[assignment]
    json.dump(export(sys.argv[1]), sys.stdout)
