"""Loads the draft models that requests name."""

import warnings
from dataclasses import dataclass, replace
from itertools import count
from weakref import WeakValueDictionary

from headlong.api.defaults import read_defaults
from headlong.api.gpu import UnusableGpuError
from headlong.api.load_options import LoadOptions
from headlong.api.placement import LoadedModel, Placement, Placer
from headlong.api.requests import MAX_ANSWER_LENGTH, RequestBuilder
from headlong.api.trained import is_trained, load_trained
from headlong.backends.audio import AudioEncoder
from headlong.backends.base import Backend
from headlong.backends.executor import Executor
from headlong.checkpoint.config import Config
from headlong.checkpoint.files import GgufFiles, find_config, locate
from headlong.checkpoint.opening import ModelCheckpoint, checkpoint_of
from headlong.core.draft import DraftShape
from headlong.core.errors import HeadlongError, HeadlongWarning, OutOfMemoryError
from headlong.models import ARCHITECTURES, whisper
from headlong.models.operations import Architecture
from headlong.speculative.draft_models.assistants import Assistant, Assistants
from headlong.speculative.draft_models.token_map import ABSENT, MappedRunner, TokenMap
from headlong.speculative.target import Target
from headlong.speculative.trained.loaded import LoadedDrafter
from headlong.tokenizer.base import Tokenizer
from headlong.tokenizer.loading import tokenizer_of

_LOADED = "<loaded>/"
_numbers = count(1)


@dataclass(frozen=True)
class AssistantHandle:
    """Lets a loaded model draft for another. The name is valid while the handle lives."""

    name: str
    builder: RequestBuilder
    placement: Placement


_handles: WeakValueDictionary[str, AssistantHandle] = WeakValueDictionary()


def register(builder: RequestBuilder, placement: Placement) -> AssistantHandle:
    handle = AssistantHandle(f"{_LOADED}{next(_numbers)}", builder, placement)
    _handles[handle.name] = handle
    return handle


def supply_assistants(
    target: Target, options: LoadOptions, placement: Placement, tokenizer: Tokenizer | None
) -> None:
    """Draft models will be loaded with the target's options, on the target's device."""
    loader = _Loader(target.backend, placement, tokenizer, options)
    target.supplies.put(Assistants(loader.load))


class _DraftPlacer(Placer):
    """It leaves out an encoder of audio that the target has already."""

    def __init__(self, options: LoadOptions, executor: Executor | None, target: Backend) -> None:
        super().__init__(options, executor)
        self._audio = target.audio and target.audio.input

    def on_own_kernels(self, architecture: Architecture) -> LoadedModel:
        if architecture.audio and architecture.audio == self._audio:
            architecture = whisper.after_encoder(architecture)
        return super().on_own_kernels(architecture)


def _check_audio(own: AudioEncoder | None, target: AudioEncoder | None) -> None:
    if (own is None) != (target is None):
        kind = "a Whisper" if target else "a model of text"
        raise HeadlongError(f"Choose {kind}, as the target is one.")
    if own and target and own.input.mel_bins != target.input.mel_bins:
        raise HeadlongError(f"Choose a Whisper with the target's {target.input.mel_bins} mel bins.")
    if own and target and own.input.positions != target.input.positions:
        raise HeadlongError("Choose a Whisper whose window is as long as the target's.")


@dataclass(frozen=True)
class _Loader:
    target: Backend
    placement: Placement
    tokenizer: Tokenizer | None
    options: LoadOptions

    def load(self, name: str) -> Assistant | LoadedDrafter:
        try:
            return self._from_handle(name) if name.startswith(_LOADED) else self._from_files(name)
        except HeadlongError as error:
            raise HeadlongError(f"The draft model cannot be used. {error}") from None
        except MemoryError as error:
            raise OutOfMemoryError.of(error) from None

    def _from_handle(self, name: str) -> Assistant:
        if (handle := _handles.get(name)) is None:
            raise HeadlongError("It no longer exists: keep a reference to it while it drafts.")
        builder, placement = handle.builder, handle.placement
        lengths = builder.prompts.context_length, builder.longest_answer
        loaded = LoadedModel(placement.twin(), placement, *lengths)
        return self._fit(loaded, builder.prompts.tokenizer, builder.defaults.start_token)

    def _from_files(self, name: str) -> Assistant | LoadedDrafter:
        files = locate(name, None)
        own = None if isinstance(files, GgufFiles) else find_config(files, "config.json")
        if own and is_trained(own):
            with ModelCheckpoint(files).naming_failures():
                return load_trained(files, own, self.target)
        checkpoint = checkpoint_of(files)
        config = checkpoint.config
        with checkpoint.naming_failures():
            loaded = self._place(checkpoint)
            start = None
            if loaded.backend.encoder:
                start = read_defaults(config, checkpoint.generation, loaded.backend).start_token
            tokenizer = tokenizer_of(checkpoint, self.options.trust_remote_code)
        return self._fit(loaded, tokenizer, start)

    def _place(self, checkpoint: ModelCheckpoint) -> LoadedModel:
        options, name = self._options_for(checkpoint.config), checkpoint.files.name

        def place(options: LoadOptions) -> LoadedModel:
            return _DraftPlacer(options, self.placement.executor, self.target).place(checkpoint)

        if self.placement.backend != "triton":
            return place(options)
        try:
            return place(replace(options, backend="triton"))
        except UnusableGpuError as error:
            warnings.warn(f"{error} {name} runs on the CPU.", HeadlongWarning, stacklevel=2)
        except HeadlongError:
            # The torch back end may have its architecture. If not, that says what is wrong.
            if self.options.names_a_gpu:
                return place(options)
        return place(replace(options, device="cpu"))

    def _options_for(self, config: Config) -> LoadOptions:
        precision, is_ours = self.options.precision, config.text("model_type") in ARCHITECTURES
        if self.options.quantized:
            # A small model loses too much in int4, and the torch back end cannot quantize.
            precision = "int8" if is_ours else "full"
        return replace(
            self.options,
            precision=precision,
            cache_precision=self.options.cache_precision if is_ours else "full",
            # The threads of PyTorch and of the native engine would spin in each other's way.
            backend="torch" if self.placement.backend == "torch" else "auto",
            device=self.placement.device.replace("mps:0", "mps"),
            context_length=None,
            lora=None,
        )

    def _fit(self, loaded: LoadedModel, tokenizer: Tokenizer, start_token: int | None) -> Assistant:
        backend, placement, context_length = loaded.backend, loaded.placement, loaded.context_length
        longest_answer = loaded.positions or MAX_ANSWER_LENGTH
        _check_audio(backend.audio, self.target.audio)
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
        if backend.audio and not tokens.same_ids:
            raise HeadlongError("Choose a Whisper that has the target's tokenizer.")
        return Assistant(
            backend=backend,
            mapped=MappedRunner(backend, tokens),
            tokenizer=tokenizer,
            target_tokenizer=self.tokenizer,
            longest_input=context_length,
            longest_text=longest_answer if backend.encoder else context_length,
            start_token=start_token,
            reuses_prefixes=self.options.reuse_prefixes and backend.shares_slots,
            lacks_guarantee=placement.backend == "torch" != self.placement.backend,
        )
