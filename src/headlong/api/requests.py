"""From a user's prompt and options to a request."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from headlong.api.defaults import Defaults
from headlong.api.prompts import USUAL_ANSWER_TOKENS, PromptEncoder
from headlong.core import _native, checks
from headlong.core.errors import HeadlongError, missing_extra
from headlong.core.options import Options
from headlong.core.request import Constraint, EncodedAudio, Request

if TYPE_CHECKING:
    from headlong.sampling.grammar import Grammars

# An encoder-decoder without learned position embeddings has no other bound on its answer.
MAX_ANSWER_LENGTH = 2**20


class SpeechPrompt(NamedTuple):
    """What Whisper's decoder starts from."""

    audio: EncodedAudio
    tokens: Sequence[int]
    begin_suppress_tokens: Sequence[int]
    timestamps: _native.TimestampRules | None


@dataclass
class RequestBuilder:
    prompts: PromptEncoder
    defaults: Defaults
    vocabulary_size: int
    longest_answer: int = MAX_ANSWER_LENGTH

    def options(self, given: Mapping[str, object]) -> Options:
        options = self.defaults.options.updated(given)
        options.check_token_ids(self.vocabulary_size)
        least, most = options.min_new_tokens, options.max_new_tokens
        if given.get("min_new_tokens") is not None and least and most and least > most:
            raise HeadlongError(f"min_new_tokens ({least}) is above max_new_tokens ({most}).")
        if len(options.constraints) > 1:
            raise HeadlongError(f"Give only one of {' and '.join(options.constraints)}.")
        if options.source_language is not None:
            self.prompts.language_token("source_language", options.source_language)
        if given.get("num_beams") is None and (options.temperature or options.search):
            # The checkpoint's num_beams yields when the request asks for sampling or a search.
            beams = None if options.temperature or options.num_beams == 1 else options.num_beams
            options = replace(options, num_beams=beams)
        self.defaults.check_applicable(options, given)
        return options

    def build(self, prompt: object, options: Options) -> Request:
        if isinstance(prompt, SpeechPrompt):
            return self._for_speech(prompt, options)
        self.check_reads_text()
        tokens, focus, continued, dropped, turn, excerpts, ends = self.prompts.encode(
            prompt, options
        )
        if not tokens:
            raise HeadlongError("The prompt is empty, so the model has nothing to continue.")
        checks.in_vocabulary("The prompt", tokens, self.vocabulary_size)
        if ends := [token for token in ends if token < self.vocabulary_size]:
            options = replace(
                options, eos_token_id=(*dict.fromkeys([*options.eos_token_id, *ends]),)
            )
        start = self.defaults.start_token
        if options.target_language is not None:
            language = self.prompts.language_token("target_language", options.target_language)
            # The first mBART starts its decoder with the language. Later models write it next.
            if start in self.prompts.tokenizer.languages.values() or (
                not self.defaults.names_start_token and self.prompts.puts_language_last
            ):
                start = language
            else:
                options = replace(options, forced_bos_token_id=language)
        decoder_prompt = tokens if start is None else [start]
        least = options.min_new_tokens
        constraint: Constraint | None = None
        if (message := turn.grammar() if turn else None) or options.constraints:
            # The grammar says where the answer may end, and a truncated one must not seem complete.
            least, options = least or 0, replace(options, forced_eos_token_id=())
            opened = options.forced_bos_token_id is not None and len(decoder_prompt) == 1
            markers = tuple(turn.token_markers.values()) if turn and message else ()
            constraint = self._grammars.compile(options, not continued, opened, message, markers)
        if turn:
            constraint = turn.within_budget(constraint, self.vocabulary_size)
        if least is None:
            least = max(0, self.defaults.min_length - len(decoder_prompt))
        # This ignores the prediction, which must not change where the answer ends.
        usual = max(USUAL_ANSWER_TOKENS, least, 2 * len(tokens))
        return Request(
            options=options,
            vocabulary=self.prompts.tokenizer,
            input=tokens,
            focus=focus,
            dropped=dropped,
            predictions=self.prompts.predictions(options.prediction),
            excerpts=excerpts,
            section=turn.section if turn and turn.is_parsed else None,
            prompt=decoder_prompt,
            continues_prompt=continued,
            min_new_tokens=least,
            max_new_tokens=self._answer_limit(options, len(decoder_prompt), usual),
            seed=_seed_of(options),
            constraint=constraint,
        )

    def check_reads_text(self) -> None:
        if self.defaults.speech:
            raise HeadlongError("This model takes audio, and no text. Use transcribe.")

    def _for_speech(self, prompt: SpeechPrompt, options: Options) -> Request:
        free = self.longest_answer - len(prompt.tokens)
        return Request(
            options=options,
            vocabulary=self.prompts.tokenizer,
            input=prompt.tokens,
            audio=prompt.audio,
            predictions=self.prompts.predictions(options.prediction),
            prompt=prompt.tokens,
            max_new_tokens=min(options.max_new_tokens or free, free),
            seed=_seed_of(options),
            begin_suppress_tokens=prompt.begin_suppress_tokens,
            timestamps=prompt.timestamps,
        )

    @cached_property
    def _grammars(self) -> "Grammars":
        if find_spec("llguidance") is None:
            raise missing_extra(
                "grammar", "A schema, a regex, a grammar, or a required or strict call"
            )
        from headlong.sampling.grammar import Grammars

        return Grammars(self.prompts.tokenizer, self.vocabulary_size)

    def _answer_limit(self, options: Options, prompt_tokens: int, usual: int) -> int:
        limit = options.max_new_tokens
        if limit is None and (total := self.defaults.max_length) is not None:
            limit = total - prompt_tokens
            if limit < 1:
                raise HeadlongError(
                    f"The prompt has {prompt_tokens} tokens, and the checkpoint's max_length is "
                    f"{total}. Set max_new_tokens."
                )
        free = self.prompts.context_length - prompt_tokens
        return min(limit or usual, self.longest_answer if self.prompts.has_encoder else free)


def _seed_of(options: Options) -> int:
    return secrets.randbits(64) if options.seed is None else options.seed
