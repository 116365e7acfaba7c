"""Prompts and answers as tokens, under a checkpoint's tokenizer or one made of their words."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from headlong.api.prompts import PromptEncoder
from headlong.checkpoint.files import GgufFiles, locate
from headlong.core.errors import HeadlongError, first_line
from headlong.core.options import Options
from headlong.tokenizer.loading import adopt_tokenizer

# In place of a model's name.
WORDS = "words"
MAX_TEXT_LENGTH = 1024
_MAX_WORDS = 32_000


@dataclass(frozen=True)
class DiffusionCorpus:
    # Each prompt with its answer, which ends with the end token.
    pairs: list[tuple[list[int], list[int]]]
    end: int
    mask: int
    tokenizer_files: dict[str, bytes]


def build_corpus(model: str, texts: Sequence[tuple[object, str]], raw: bool) -> DiffusionCorpus:
    tokenizer = _of_words(texts) if model == WORDS else _of_checkpoint(model)
    if tokenizer.eos_token_id is None:
        raise HeadlongError(f"The tokenizer of {model} has no end token.")
    own, end = adopt_tokenizer(tokenizer), tokenizer.eos_token_id
    encoder, options = PromptEncoder(own, MAX_TEXT_LENGTH, False, False), Options(raw=raw)
    pairs = [
        (encoder.encode(prompt, options).tokens, [*own.encode_answer(answer), end])
        for prompt, answer in texts
    ]
    if not all(prompt and len(prompt) + len(answer) <= MAX_TEXT_LENGTH for prompt, answer in pairs):
        raise HeadlongError(
            f"Each row needs a prompt, and may have {MAX_TEXT_LENGTH} tokens in all."
        )
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
    return DiffusionCorpus(pairs, end, len(tokenizer), files)


def _of_checkpoint(name: str) -> Any:
    if isinstance(files := locate(name, None), GgufFiles):
        raise HeadlongError(f"{name} is in GGUF. Name the original checkpoint for its tokenizer.")
    try:
        return transformers.AutoTokenizer.from_pretrained(files.name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise HeadlongError(f"Cannot load the tokenizer of {name}: {first_line(error)}") from None


def _of_words(texts: Sequence[tuple[object, str]]) -> Any:
    if not all(isinstance(prompt, str) for prompt, _ in texts):
        raise HeadlongError(f"Under {WORDS}, a prompt must be a text, and not a chat.")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    trainer = tokenizers.trainers.WordLevelTrainer(
        vocab_size=_MAX_WORDS, special_tokens=["<unk>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator((text for pair in texts for text in pair), trainer)
    return transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=tokenizer, unk_token="<unk>", eos_token="</s>"
    )
