"""The options of a request, and how any option is declared.

An option is one field: `name: Annotated[type, GROUP, *traits] = option(default, check, help)`.
Its keyword, its check, its flag and its place in `--help` all follow from that.
"""
# ruff: noqa: RUF009 (`option` returns a dataclass field)

from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from functools import partial
from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_args

from headlong.core import checks
from headlong.core import option_checks as check
from headlong.core.custom import Guide
from headlong.core.errors import HeadlongError, unknown_name
from headlong.core.option_checks import RewardFunction
from headlong.core.tools import tool_choice as check_tool_choice
from headlong.core.tools import tool_list

DEFAULT_BATCH_SIZE = 32
MAX_BEAMS = 256

# The groups, each by its title. --help shows them in the order of their first options below.
COMMON = "Common options"
PROMPT = "Prompt"
OUTPUT = "Output"
TOOLS = "Tools and reasoning"
SAMPLING = "Sampling"
DRAFTING = "Speculative decoding"
CONSTRAINT = "Constrained output (give at most one)"
LOGITS = "Penalties and token bans"
SEARCH = "Beam search and other searches"
GUIDES = "Guides and rewards"
DIFFUSION = "Diffusion models"
LOADING = "Loading the model"

# The traits.
CAUSAL = "needs left-to-right decoding, so a diffusion model refuses it"
IN_CONFIG = "generation_config.json gives its default, under the same name"
TOKEN_IDS = "every int in its value must be in the model's vocabulary"
FOR_METHOD = "is an error unless a search or a guide of the request lists it in `uses`"
FOR_BEAMS = "acts only in beam search; as in transformers, it is ignored where there is no search"
FOR_SAMPLING = "acts only at a temperature above 0"
SPEED_ONLY = "changes no token under exact verification, so `run` may resume with another value"
FOR_SPEECH = "is also for `transcribe`, where it applies to each window"
NO_FLAG = "needs a list of messages, which no command takes"
NO_CHAT = "is not for `chat`"
NO_EDIT = "is not for `edit`"
NO_SERVE = "is not for `serve`, where only a client may set it"
NO_TRAIN = "is not for `train`"

Value = TypeVar("Value")
_Check: TypeAlias = Callable[[str, object], Value]
_Ids: TypeAlias = tuple[int, ...]


def option(default: object, checker: _Check[Value], description: str, example: str = "") -> Value:
    """`checker` gets the name and a user's value. With an `example`, the flag takes JSON."""
    metadata = {"check": checker, "description": description, "example": example}
    return cast("Value", field(default=default, metadata=metadata))


def tagged(declared: Mapping[str, Field[Any]], *tags: str) -> list[str]:
    """The names of the options that have any of these groups or traits."""
    return [name for name, one in declared.items() if set(tags) & set(get_args(one.type)[1:])]


def _ints(value: object) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, tuple):
        for member in value:
            yield from _ints(member)


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    max_new_tokens: Annotated[int | None, COMMON, IN_CONFIG, FOR_SPEECH] = option(
        None, check.positive, "The most tokens to generate."
    )
    temperature: Annotated[float, COMMON, IN_CONFIG, FOR_SPEECH] = option(
        0.0, checks.number, "0 is greedy decoding; above 0 samples."
    )
    draft: Annotated[str, COMMON, SPEED_ONLY, NO_TRAIN, FOR_SPEECH] = option(
        "auto", check.draft_text, "auto, none, a method (see `headlong methods`) or a draft model."
    )
    prediction: Annotated[str, COMMON, SPEED_ONLY, NO_EDIT, NO_SERVE, NO_TRAIN, FOR_SPEECH] = (
        option(
            "",
            check.prediction_text,
            "A text that the answer will probably resemble, to draft from.",
        )
    )

    raw: Annotated[bool, PROMPT, NO_EDIT, NO_SERVE, NO_CHAT] = option(
        False, checks.flag, "Do not apply the model's chat template."
    )
    chat_template_kwargs: Annotated[str | None, PROMPT] = option(
        None, check.template_kwargs, 'Chat template variables, as JSON: {"enable_thinking": false}'
    )
    continue_final_message: Annotated[bool, PROMPT, NO_FLAG, NO_EDIT, NO_CHAT] = option(
        False, checks.flag, "Go on with the last message, instead of answering it."
    )
    suffix: Annotated[str | None, PROMPT, CAUSAL, NO_EDIT, NO_SERVE, NO_CHAT, NO_TRAIN] = option(
        None, checks.text, "The text after the answer, for a model that can fill in the middle."
    )
    truncate: Annotated[bool, PROMPT, NO_EDIT, NO_CHAT] = option(
        False, checks.flag, "Cut an input that is too long, instead of refusing it."
    )
    source_language: Annotated[str | None, PROMPT] = option(
        None, checks.text, "The input's language code, for a multilingual translation model."
    )
    target_language: Annotated[str | None, PROMPT] = option(
        None, checks.text, "The answer's language code, for a multilingual translation model."
    )

    min_new_tokens: Annotated[int | None, OUTPUT, IN_CONFIG] = option(
        None, checks.integer, "Ban the end tokens until the answer has this many tokens."
    )
    stop: Annotated[tuple[str, ...], OUTPUT, NO_EDIT] = option(
        (), check.stop_strings, "End the answer just before this string."
    )
    eos_token_id: Annotated[_Ids, OUTPUT, IN_CONFIG, TOKEN_IDS] = option(
        (), checks.token_ids, "End the answer at this token id."
    )
    logprobs: Annotated[int | None, OUTPUT, NO_EDIT, NO_SERVE, NO_TRAIN, NO_CHAT] = option(
        None, check.logprobs, "Report each token's log-probability, and this many top tokens."
    )

    tools: Annotated[str | None, TOOLS, CAUSAL, NO_EDIT, NO_SERVE, NO_CHAT, NO_TRAIN] = option(
        None, tool_list, "The tools that the model may call: a JSON list, as in OpenAI's API."
    )
    tool_choice: Annotated[str, TOOLS, NO_EDIT, NO_SERVE, NO_CHAT, NO_TRAIN] = option(
        "auto", check_tool_choice, "auto, none, required, or the name of the tool to call."
    )
    parallel_tool_calls: Annotated[bool, TOOLS, NO_EDIT, NO_SERVE, NO_CHAT, NO_TRAIN] = option(
        True, checks.flag, "Let an answer have several calls."
    )
    reasoning_budget: Annotated[int | None, TOOLS, CAUSAL, NO_TRAIN] = option(
        None, checks.integer, "End the model's reasoning after this many tokens."
    )

    seed: Annotated[int | None, SAMPLING, FOR_SPEECH] = option(
        None, check.seed, "Makes sampling repeatable."
    )
    top_k: Annotated[int, SAMPLING, IN_CONFIG, FOR_SAMPLING, FOR_SPEECH] = option(
        0, checks.integer, "Sample among the k likeliest tokens; 0 is all."
    )
    top_p: Annotated[float, SAMPLING, IN_CONFIG, FOR_SAMPLING, FOR_SPEECH] = option(
        1.0, check.fraction, "Sample among the likeliest tokens whose probabilities sum to this."
    )
    min_p: Annotated[float, SAMPLING, IN_CONFIG, FOR_SAMPLING, FOR_SPEECH] = option(
        0.0, check.fraction, "Sample among tokens with at least this share of the top probability."
    )

    verifier: Annotated[str, DRAFTING, CAUSAL, NO_TRAIN] = option(
        "exact",
        check.method_spec,
        "How to verify draft tokens. Any but exact may change the answer.",
    )
    approximation: Annotated[str | None, DRAFTING, CAUSAL, NO_TRAIN] = option(
        None, check.method_spec, "A smaller cache or a cheaper pass, which changes the answer."
    )

    json_schema: Annotated[str | None, CONSTRAINT, CAUSAL] = option(
        None, check.schema_text, "Answer in JSON that fits this JSON schema."
    )
    regex: Annotated[str | None, CONSTRAINT, CAUSAL] = option(
        None, check.constraint_text, "Answer with a match of this regular expression."
    )
    grammar: Annotated[str | None, CONSTRAINT, CAUSAL] = option(
        None, check.constraint_text, "Answer by this grammar, in Lark's notation or in GBNF."
    )

    repetition_penalty: Annotated[float, LOGITS, CAUSAL, IN_CONFIG, FOR_SPEECH] = option(
        1.0, check.factor, "Above 1 discourages tokens that are in the prompt or the answer."
    )
    presence_penalty: Annotated[float, LOGITS, CAUSAL] = option(
        0.0, check.penalty, "Subtracted from the logit of each token that is in the answer."
    )
    frequency_penalty: Annotated[float, LOGITS, CAUSAL] = option(
        0.0, check.penalty, "Subtracted from a token's logit for each time it is in the answer."
    )
    no_repeat_ngram_size: Annotated[int, LOGITS, CAUSAL, IN_CONFIG, FOR_SPEECH] = option(
        0, checks.integer, "Never repeat an n-gram of this many tokens."
    )
    encoder_repetition_penalty: Annotated[float, LOGITS, CAUSAL, IN_CONFIG] = option(
        1.0, check.factor, "Above 1 favours the tokens of the input."
    )
    encoder_no_repeat_ngram_size: Annotated[int, LOGITS, CAUSAL, IN_CONFIG] = option(
        0, checks.integer, "Never copy an n-gram of this many tokens from the input."
    )
    logit_bias: Annotated[tuple[tuple[int, float], ...], LOGITS, TOKEN_IDS, FOR_SPEECH] = option(
        (), check.biases, "Added to the logits of these token ids.", example='{"198": -5}'
    )
    suppress_tokens: Annotated[_Ids, LOGITS, IN_CONFIG, TOKEN_IDS, FOR_SPEECH] = option(
        (), checks.token_ids, "Never generate this token id."
    )
    bad_words_ids: Annotated[tuple[_Ids, ...], LOGITS, CAUSAL, IN_CONFIG, TOKEN_IDS, FOR_SPEECH] = (
        option(
            (),
            check.token_sequences,
            "Never generate these token sequences.",
            example="[[12, 7], [99]]",
        )
    )
    forced_bos_token_id: Annotated[int | None, LOGITS, CAUSAL, IN_CONFIG, TOKEN_IDS] = option(
        None, checks.integer, "The token id that must follow the decoder's start token."
    )
    forced_eos_token_id: Annotated[_Ids, LOGITS, CAUSAL, IN_CONFIG, TOKEN_IDS] = option(
        (), checks.token_ids, "The token id that must come last at max_new_tokens."
    )

    num_beams: Annotated[int | None, SEARCH, IN_CONFIG, FOR_METHOD, FOR_SPEECH] = option(
        None,
        partial(check.positive, high=MAX_BEAMS),
        "Above 1 is beam search with this many beams.",
    )
    search: Annotated[str | None, SEARCH, CAUSAL] = option(
        None, check.method_spec, "A search method, such as best-of-n: see `headlong methods`."
    )
    length_penalty: Annotated[float, SEARCH, IN_CONFIG, FOR_BEAMS, FOR_SPEECH] = option(
        1.0, check.exponent, "A finished beam's score is divided by its length to this power."
    )
    early_stopping: Annotated[bool | str, SEARCH, IN_CONFIG, FOR_BEAMS, FOR_SPEECH] = option(
        False,
        check.early_stopping,
        "true ends beam search at num_beams answers; or false, or never.",
    )
    renormalize_logits: Annotated[bool, SEARCH, IN_CONFIG] = option(
        False, checks.flag, "Renormalize the probabilities after penalties and bans."
    )
    num_return_sequences: Annotated[int, SEARCH, CAUSAL, NO_EDIT, NO_SERVE, NO_CHAT] = option(
        1, check.positive, "How many of a search's answers to return."
    )
    required_words: Annotated[tuple[str, ...], SEARCH, CAUSAL, FOR_METHOD] = option(
        (), check.phrase_list, "A word or phrase that the answer must contain."
    )
    glossary: Annotated[tuple[tuple[str, str], ...], SEARCH, CAUSAL, FOR_METHOD] = option(
        (),
        check.glossary,
        "Terms and their required translations: a two-column table or a JSON file.",
    )
    document: Annotated[str, SEARCH, CAUSAL, FOR_METHOD, NO_SERVE] = option(
        "", checks.text, "The text that the search cfic quotes from."
    )

    guides: Annotated[tuple[str | Guide, ...], GUIDES, CAUSAL] = option(
        (), check.guide_list, "A guide, which changes each step's logits: see `headlong methods`."
    )
    reward: Annotated[tuple[str | RewardFunction, ...], GUIDES, CAUSAL, FOR_METHOD] = option(
        (),
        check.reward_list,
        "A classifier that scores answers, for a search or a guide: NAME[#LABEL].",
    )
    sketch: Annotated[str, GUIDES, CAUSAL, FOR_METHOD, NO_SERVE] = option(
        "", checks.text, "Another model's answer, for the guide sgcd to rewrite."
    )

    unmask: Annotated[tuple[str, ...], DIFFUSION] = option(
        (), check.rule_list, "A rule for filling masks: see `headlong methods`."
    )
    block_length: Annotated[int | None, DIFFUSION] = option(
        None, check.positive, "How many masks are filled before the next block opens."
    )

    @property
    def constraints(self) -> list[str]:
        return [name for name in _CONSTRAINTS if getattr(self, name) is not None]

    def updated(self, given: Mapping[str, object]) -> "Options":
        """With the given options checked and in place. None leaves an option as it is."""
        changes: dict[str, Any] = {}
        for name, value in given.items():
            if name == "do_sample":
                raise HeadlongError(
                    "There is no do_sample: a temperature above 0 samples, and 0 is greedy."
                )
            if name not in FIELDS:
                raise unknown_name("option", name, FIELDS)
            if value is not None:
                changes[name] = FIELDS[name].metadata["check"](name, value)
        return replace(self, **changes)

    def check_token_ids(self, vocabulary_size: int) -> None:
        for name in _WITH_TOKEN_IDS:
            checks.in_vocabulary(name, list(_ints(getattr(self, name))), vocabulary_size)


FIELDS = {one.name: one for one in fields(Options)}
_CONSTRAINTS, _WITH_TOKEN_IDS = tagged(FIELDS, CONSTRAINT), tagged(FIELDS, TOKEN_IDS)
