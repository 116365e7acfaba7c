"""Whisper's special tokens, and the settings of generation_config.json that concern them."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from headlong.checkpoint.config import Config
from headlong.core import _native, checks
from headlong.core.errors import HeadlongError, brief
from headlong.editing.languages import parse_language
from headlong.speech.options import TASKS
from headlong.tokenizer.base import Tokenizer

# The keys that `read_settings` reads, or that the arguments of `transcribe` replace.
SPEECH_KEYS = {
    "alignment_heads",
    "begin_suppress_tokens",
    "compression_ratio_threshold",
    "condition_on_prev_tokens",
    "forced_decoder_ids",
    "is_multilingual",
    "lang_to_id",
    "language",
    "logprob_threshold",
    "max_initial_timestamp_index",
    "no_speech_threshold",
    "no_timestamps_token_id",
    "prev_sot_token_id",
    "return_timestamps",
    "task",
    "task_to_id",
}
_LANGUAGE = re.compile(r"<\|([a-z]{2,3})\|>")
# The English-only models have one token less.
_MULTILINGUAL_TOKENS = 51865


@dataclass(frozen=True, kw_only=True)
class SpeechSettings:
    # Text has the ids below this one.
    end: int
    start: int
    previous: int
    no_speech: int
    no_timestamps: int
    # Both are empty for a model that knows only English.
    languages: Mapping[str, int]
    tasks: Mapping[str, int]
    # The language that the checkpoint was tuned for.
    language: str | None
    begin_suppress_tokens: Sequence[int]
    timestamps: _native.TimestampRules
    # Each is a layer, and a head of its cross-attention that follows the speech.
    alignment_heads: Sequence[tuple[int, int]]

    def language_code(self, given: str) -> str:
        """The model's own, from any code or from a name in English."""
        codes = self.languages or ["en"]
        if (code := _code_among(codes, given)) is None:
            raise HeadlongError(
                f"This model lacks the language {brief(given)}. It has: {', '.join(sorted(codes))}."
            )
        return code

    def check_task(self, task: str) -> None:
        if task != TASKS[0] and not self.tasks:
            raise HeadlongError("This model knows only English, and cannot translate.")

    def prompt(
        self, context: Sequence[int], language: str, task: str, timestamps: bool
    ) -> list[int]:
        """`context` is text that came before."""
        return [
            *([self.previous, *context] if context else []),
            self.start,
            *([self.languages[language], self.tasks[task]] if self.languages else []),
            *([] if timestamps else [self.no_timestamps]),
        ]


def read_settings(config: Config, generation: Config, tokenizer: Tokenizer) -> SpeechSettings:
    """The tokenizer names the tokens, since older checkpoints' settings do not."""

    def token(name: str) -> int:
        found = tokenizer.added_token(f"<|{name}|>")
        if found is None or found + 1 >= size:
            raise HeadlongError(f"The tokenizer lacks <|{name}|>, so it is not this Whisper's.")
        return found

    size, values = config.size("vocab_size"), generation.values
    end, start, no_timestamps = map(token, ("endoftext", "startoftranscript", "notimestamps"))
    if not end < start < no_timestamps:
        raise HeadlongError("The tokenizer's special tokens are not in Whisper's order.")
    languages, tasks = {}, {}
    if generation.flag("is_multilingual", size >= _MULTILINGUAL_TOKENS):
        spelled = (
            (_LANGUAGE.fullmatch(tokenizer.spell(t)), t) for t in range(start, no_timestamps)
        )
        languages = {found[1]: one for found, one in spelled if found}
        tasks = {task: token(task) for task in TASKS}
    initial_count = generation.token("max_initial_timestamp_index", size) + 1
    key = f"'begin_suppress_tokens' in {generation.where}"
    return SpeechSettings(
        end=end,
        start=start,
        previous=token("startofprev"),
        no_speech=no_timestamps - 1,
        no_timestamps=no_timestamps,
        languages=languages,
        tasks=tasks,
        language=_own_language(generation, languages) if languages else "en",
        begin_suppress_tokens=checks.token_ids(key, values.get("begin_suppress_tokens") or []),
        timestamps=_native.TimestampRules(end, no_timestamps + 1, min(initial_count, size)),
        alignment_heads=_alignment_heads(config, generation),
    )


def language_name(code: str) -> str:
    language = parse_language(code)
    return language.name if language else code


def _code_among(codes: Collection[str], given: str) -> str | None:
    text = found[1] if (found := _LANGUAGE.fullmatch(given)) else given.strip()
    if text.lower() in codes:
        return text.lower()
    wanted = parse_language(text)
    parsed = ((code, parse_language(code)) for code in codes)
    return next((code for code, one in parsed if one and wanted and one.code == wanted.code), None)


def _own_language(generation: Config, languages: Mapping[str, int]) -> str | None:
    if generation.has("language"):
        return _code_among(languages, generation.text("language"))
    forced = generation.values.get("forced_decoder_ids")
    pairs = forced if isinstance(forced, list) else []
    return next((code for code, token in languages.items() if [1, token] in pairs), None)


def _alignment_heads(config: Config, generation: Config) -> list[tuple[int, int]]:
    """As in Whisper, all heads of the later layers stand in for a list that does not fit.

    A distilled checkpoint may well have its teacher's list.
    """
    layers, heads = config.size("decoder_layers"), config.size("decoder_attention_heads")
    every = [(layer, head) for layer in range(layers) for head in range(heads)]
    listed = generation.values.get("alignment_heads")
    known = [one for one in every if isinstance(listed, list) and list(one) in listed]
    fits = known and isinstance(listed, list) and len(known) == len(listed)
    return known if fits else every[layers // 2 * heads :]
