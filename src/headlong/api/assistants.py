"""Loads the second models that draft for a model."""

from dataclasses import dataclass, replace
from itertools import count
from weakref import WeakValueDictionary

from headlong.api.defaults import read_defaults
from headlong.api.load_options import LoadOptions
from headlong.api.placement import Placement, place_checkpoint
from headlong.api.requests import MAX_ANSWER_LENGTH, RequestBuilder
from headlong.api.trained import load_trained
from headlong.checkpoint.config import Config
from headlong.checkpoint.files import locate
from headlong.core.backend import Backend
from headlong.core.draft import DraftShape
from headlong.core.errors import HeadlongError
from headlong.core.precision import Precision
from headlong.models import ARCHITECTURES
from headlong.models.design_files import is_drafter
from headlong.speculative.draft_models.assistants import Assistant, Assistants
from headlong.speculative.draft_models.token_map import ABSENT, MappedRunner, TokenMap
from headlong.speculative.target import Target
from headlong.speculative.trained.loaded import LoadedDrafter
from headlong.tokenizer.base import Tokenizer
from headlong.tokenizer.loading import load_tokenizer

_LENT = "<loaded>/"
_numbers = count(1)


@dataclass(frozen=True)
class AssistantHandle:
    """A loaded model as a possible second model. Its name serves for as long as this lives."""

    name: str
    builder: RequestBuilder
    placement: Placement


_loans: WeakValueDictionary[str, AssistantHandle] = WeakValueDictionary()


def lend(builder: RequestBuilder, placement: Placement) -> AssistantHandle:
    loan = AssistantHandle(f"{_LENT}{next(_numbers)}", builder, placement)
    _loans[loan.name] = loan
    return loan


def supply_assistants(
    target: Target, load_options: LoadOptions, placement: Placement, tokenizer: Tokenizer | None
) -> None:
    """Second models will be loaded as the target was, and where it is."""
    loader = _Loader(target.backend, placement, tokenizer, load_options)
    target.supplies.put(Assistants(loader.load))


@dataclass(frozen=True)
class _Loader:
    target: Backend
    placement: Placement
    tokenizer: Tokenizer | None
    load_options: LoadOptions

    def load(self, name: str) -> Assistant | LoadedDrafter:
        try:
            return self._borrow(name) if name.startswith(_LENT) else self._read(name)
        except HeadlongError as error:
            raise HeadlongError(f"The second model cannot draft. {error}") from None

    def _borrow(self, name: str) -> Assistant:
        if (loan := _loans.get(name)) is None:
            raise HeadlongError("It no longer exists: keep a reference to it while it drafts.")
        builder, prompts = loan.builder, loan.builder.prompts
        lengths = prompts.context_length, builder.longest_answer
        start = builder.defaults.start_token
        return self._fit(loan.placement.twin(), loan.placement, prompts.tokenizer, *lengths, start)

    def _read(self, name: str) -> Assistant | LoadedDrafter:
        files = locate(name, None)
        if (path := files.find("config.json")) is None:
            raise HeadlongError(f"{files.name} has no config.json, so it is not a model.")
        config = Config.read(path)
        if is_drafter(config):
            return load_trained(files, config, self.target)
        placed = place_checkpoint(
            files, config, self._load_options_for(config), self.placement.engine
        )
        start = None
        if placed.backend.encoder:
            path = files.find("generation_config.json")
            generation = Config.read(path) if path else None
            start = read_defaults(config, generation, placed.backend).start_token
        tokenizer = load_tokenizer(files, self.load_options.trust_remote_code)
        lengths = placed.context_length, placed.positions or MAX_ANSWER_LENGTH
        return self._fit(placed.backend, placed.placement, tokenizer, *lengths, start)

    def _load_options_for(self, config: Config) -> LoadOptions:
        precision: Precision = self.load_options.precision
        if self.load_options.quantized:
            # A small model loses too much in four bits, and only the native engine has integers.
            precision = "int8" if config.text("model_type") in ARCHITECTURES else "full"
        return replace(
            self.load_options,
            precision=precision,
            # The threads of PyTorch and of the native engine would spin in each other's way.
            backend="torch" if self.placement.backend == "torch" else "auto",
            device=self.placement.device.replace("mps:0", "mps"),
            context_length=None,
        )

    def _fit(
        self,
        backend: Backend,
        placement: Placement,
        tokenizer: Tokenizer,
        context_length: int,
        longest_answer: int,
        start_token: int | None,
    ) -> Assistant:
        if (backend.encoder is None) != (self.target.encoder is None):
            kind = "an encoder-decoder" if self.target.encoder else "a decoder-only"
            raise HeadlongError(f"Choose {kind} model, as the target is one.")
        if backend.drafts is not DraftShape.TREE:
            raise HeadlongError("It cannot score a tree of tokens. Choose another architecture.")
        tokens = TokenMap.between(
            self.tokenizer, self.target.vocabulary_size, tokenizer, backend.vocabulary_size
        )
        if (tokens.to_own == ABSENT).all():
            raise HeadlongError("It has no token in common with the target. Choose another.")
        return Assistant(
            backend=backend,
            mapped=MappedRunner(backend, tokens),
            tokenizer=tokenizer,
            target_tokenizer=self.tokenizer,
            longest_input=context_length,
            longest_text=longest_answer if backend.encoder else context_length,
            start_token=start_token,
            reuses_prefixes=self.load_options.reuse_prefixes and backend.shares_slots,
            lacks_guarantee=(self.placement.backend, placement.backend) == ("native", "torch"),
        )
