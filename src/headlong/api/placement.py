"""Chooses a model's back end and device, and puts it there. PyTorch is imported only if needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from headlong.api.gpu import UnusableGpuError, asks_for_triton, on_gpu, why_no_triton
from headlong.api.load_options import LoadOptions
from headlong.backends.assembly import assemble
from headlong.backends.base import Backend
from headlong.backends.executor import Executor
from headlong.backends.native.executor import NativeExecutor
from headlong.checkpoint import foreign
from headlong.checkpoint.config import Config
from headlong.checkpoint.files import GgufFiles
from headlong.checkpoint.gguf.model import NO_FALLBACK
from headlong.checkpoint.lora import AdaptedWeights
from headlong.checkpoint.opening import ModelCheckpoint
from headlong.checkpoint.shapes import UnknownShapesError
from headlong.checkpoint.weights import Weights
from headlong.core.errors import HeadlongError, NotNativeError, missing_extra
from headlong.models import NATIVE_ONLY, WHISPER, find_architecture
from headlong.models.operations import Architecture


class Placement(NamedTuple):
    backend: str
    device: str
    precision: str
    # The same weights with a KV cache of their own, for when the model drafts for another.
    twin: Callable[[], Backend]
    # Of the native engine. A draft model shares it, and so its threads.
    executor: Executor | None = None


@dataclass(frozen=True)
class LoadedModel:
    backend: Backend
    placement: Placement
    context_length: int
    # The positions that a table of embeddings holds, if the model has one.
    positions: int | None
    # For the user, such as why `auto` passed over a better back end.
    notices: tuple[str, ...] = ()
    # Why the model takes no drafts.
    why_plain: str | None = None

    def noting(self, *notices: str) -> "LoadedModel":
        return replace(self, notices=(*self.notices, *notices))


class Placer:
    """Chooses a back end, and builds the model on it. `info` overrides the building."""

    def __init__(self, options: LoadOptions, executor: Executor | None = None) -> None:
        self.options, self._executor = options, executor

    def place(self, checkpoint: ModelCheckpoint) -> LoadedModel:
        files, config, options = checkpoint.files, checkpoint.config, self.options
        is_decoder = config.values.get("is_decoder")
        fills_masks = config.text("model_type") in NATIVE_ONLY and not is_decoder
        is_only_ours = fills_masks or config.text("model_type") == WHISPER
        reason = None
        with _memory_for(files.name):
            if options.backend != "torch":
                try:
                    if options.trust_remote_code and config.has("auto_map") and not fills_masks:
                        raise NotNativeError(
                            "The native engine cannot run a checkpoint's own code."
                        )
                    find_architecture(config)  # Before any weights are fetched.
                    architecture, notices = describe_checkpoint(config, self.weights(checkpoint))
                    return self.on_own_kernels(architecture).noting(*notices)
                except NotNativeError as error:
                    if is_only_ours:
                        raise
                    if isinstance(files, GgufFiles):
                        raise HeadlongError(f"{error} {NO_FALLBACK}") from None
                    reason = _may_fall_back(error, options)
            if isinstance(files, GgufFiles):
                raise HeadlongError(f"{files.name} is in GGUF. {NO_FALLBACK} Leave backend out.")
            if is_only_ours:
                raise HeadlongError(f"{files.name} runs only on the native and Triton back ends.")
            require_torch(f"{reason} The torch back end" if reason else "The torch back end")
            try:
                return self._on_any_torch_device(checkpoint, reason)
            except HeadlongError as error:
                if kind := foreign.of_quantization(config, str(error)):
                    raise kind.error(files.name) from None
                raise

    def on_own_kernels(self, architecture: Architecture) -> LoadedModel:
        options = self.options
        if options.device == "mps":
            raise NotNativeError("The native engine cannot run on mps.")
        if not asks_for_triton(options):
            return self.on_native(architecture)
        try:
            return self.on_triton(architecture)
        except UnusableGpuError as error:
            if options.backend == "triton" or (options.names_a_gpu and options.beyond_torch):
                raise
            if options.names_a_gpu:
                raise NotNativeError(str(error)) from None
            why = f"{error} Using the CPU. Set device to 'cpu' to accept that."
        return self.on_native(architecture).noting(why)

    def _on_any_torch_device(self, checkpoint: ModelCheckpoint, reason: str | None) -> LoadedModel:
        from headlong.backends.torch.devices import find_device

        if self.options.device != "auto" or find_device("auto").type == "cpu":
            return self.on_torch(checkpoint, self.options.device, reason)
        with suppress(MemoryError):
            return self.on_torch(checkpoint, "auto", reason)
        why = "The model does not fit in the GPU's memory. Set device to 'cpu' to accept that."
        return self.on_torch(checkpoint, "cpu", reason).noting(why)

    def weights(self, checkpoint: ModelCheckpoint) -> Weights:
        if checkpoint.is_on_hub:
            # What the headers tell against the model need not wait for its download.
            with suppress(UnknownShapesError):
                describe_checkpoint(checkpoint.config, checkpoint.shapes()[0])
        return checkpoint.weights()

    def native_executor(self) -> Executor:
        return self._executor or NativeExecutor(self.options.threads)

    def on_native(self, architecture: Architecture) -> LoadedModel:
        executor = self.native_executor()
        backend = assemble(
            executor, architecture, self.options.precision, self.options.cache_precision
        )
        return loaded_on("native", "cpu", backend, architecture, self.options, executor)

    def on_triton(self, architecture: Architecture) -> LoadedModel:
        backend, device = on_gpu(architecture, self.options)
        return loaded_on("triton", device, backend, architecture, self.options)

    def on_torch(self, checkpoint: ModelCheckpoint, name: str, reason: str | None) -> LoadedModel:
        from headlong.backends.torch.adapters import load_adapted
        from headlong.backends.torch.devices import find_device
        from headlong.backends.torch.pretrained import load_pretrained

        options, device, notices = self.options, find_device(name), list[str]()
        files, config, trusted = checkpoint.files, checkpoint.config, options.trust_remote_code
        load = partial(load_pretrained, files, config, options.precision, trusted=trusted)
        if adapter := checkpoint.adapter:
            model, notices = load_adapted(load, adapter, device)
        else:
            model = load(device)
        return _on_torch(model, options, reason, options.reuse_prefixes).noting(*notices)


def describe_checkpoint(config: Config, weights: Weights) -> tuple[Architecture, list[str]]:
    """With what users should know of its adapter."""
    if not isinstance(weights, AdaptedWeights):
        return find_architecture(config)(config, weights), []
    architecture = find_architecture(config)(weights.adapter.config_for(config), weights)
    return architecture, weights.finish()


def place_object(model: Any, options: LoadOptions) -> LoadedModel:
    """The object keeps its own device and type."""
    device = model.device
    if getattr(model.config, "model_type", None) == WHISPER:
        raise HeadlongError("A Whisper is loaded by its name or its folder, and not as an object.")
    if options.device not in ("auto", device.type, str(device)):
        raise HeadlongError(
            f"The model object is on {device}, not {options.device}. Move it with .to() first."
        )
    with _memory_for(model.__class__.__name__):
        reason = None
        if options.backend != "torch":
            try:
                return _standing_in(model, options)
            except NotNativeError as error:
                reason = _may_fall_back(error, options)
            except MemoryError:
                if device.type == "cpu":
                    raise
                lacking = NotNativeError("A copy of the model's weights does not fit in memory.")
                reason = _may_fall_back(lacking, options)
        if options.precision not in ("full", _precision_of(model)):
            raise HeadlongError(
                f"The model object is in {model.dtype}, and the torch back end runs it as it is. "
                "Convert it with .to() first, or leave precision out."
            )
        # Its owner may train it or switch its adapter at any time, so cached KV would go stale.
        return _on_torch(model, options, reason, reuse_prefixes=False)


def require_torch(purpose: str) -> None:
    try:
        import_module("torch")
        import_module("headlong.backends.torch")
    except ImportError as error:  # PyTorch is absent, or transformers is too old.
        raise missing_extra("torch", purpose) from error


def _may_fall_back(error: NotNativeError, options: LoadOptions) -> str:
    if name := options.beyond_torch:
        raise HeadlongError(
            f"{error} The torch back end may run this model, but not in "
            f"{getattr(options, name)}: leave {name} out."
        ) from None
    if options.backend != "auto":
        raise HeadlongError(f"{error} Set backend to 'auto' or 'torch'.") from None
    return str(error)


def loaded_on(
    name: str,
    device: str,
    backend: Backend,
    architecture: Architecture,
    options: LoadOptions,
    executor: Executor | None = None,
) -> LoadedModel:
    assert backend.twin is not None
    return LoadedModel(
        backend,
        Placement(name, device, options.precision, backend.twin, executor),
        options.context_length or architecture.context_length,
        architecture.positions,
    )


def _standing_in(model: Any, options: LoadOptions) -> LoadedModel:
    """Our kernels on a copy of the object's weights, if they compute what the object does."""
    from headlong.backends.torch import TorchModel, objects, probe

    config = objects.config_of(model)
    describe = find_architecture(config)
    if describe in NATIVE_ONLY.values() and not config.values.get("is_decoder"):
        raise HeadlongError("A model that fills masks is loaded by its name or its folder.")
    if options.backend == "native" and model.device.type != "cpu":
        raise NotNativeError(f"The native engine cannot stand in for a model on {model.device}.")
    objects.require_stock(model)
    options = replace(options, device=str(model.device))
    if asks_for_triton(options) and (why := why_no_triton()):  # Before the weights are copied.
        raise NotNativeError(why)
    try:
        architecture = describe(config, objects.weights_of(model))
    except NotNativeError:
        raise
    except HeadlongError as error:
        raise NotNativeError("The model's weights are not laid out as its config says.") from error
    # Quantized weights give other logits by design, so the check is of the full ones.
    full = Placer(replace(options, precision="full", cache_precision="full")).on_native(
        architecture
    )
    if not probe.stands_in(full.backend, TorchModel(model, options.threads)):
        raise NotNativeError("The model's logits are not those of its plain architecture.")
    if options.precision == options.cache_precision == "full" and not asks_for_triton(options):
        return full
    del full
    return Placer(options).on_own_kernels(architecture)


def _on_torch(
    model: Any, options: LoadOptions, reason: str | None, reuse_prefixes: bool
) -> LoadedModel:
    from headlong.backends.torch import TorchModel, build_backend, limits

    network = TorchModel(model, options.threads)
    context_length = options.context_length or limits.context_length(model.config)
    backend, why_plain = build_backend(network, context_length, reuse_prefixes)
    if reason:
        reason = why_on_torch(reason, network.device)
    if why_plain:
        why_plain = f"{network.name} is decoded plainly, without drafts: {why_plain}."
    placement = Placement(
        "torch",
        str(network.device),
        _precision_of(model),
        lambda: build_backend(network, context_length, reuse_prefixes).backend,
    )
    positions = limits.table_length(model.config)
    return LoadedModel(
        backend, placement, context_length, positions, (reason,) if reason else (), why_plain
    )


def why_on_torch(reason: str, device: object) -> str:
    return (
        f"{reason} Using the torch back end on {device}, where a near tie between two tokens may "
        "go otherwise than in plain decoding. Set backend to 'torch' to accept that."
    )


def _precision_of(model: Any) -> str:
    name = str(model.dtype).removeprefix("torch.")
    return "full" if name == "float32" else name


@contextmanager
def _memory_for(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise HeadlongError(
            f"{name} does not fit in memory. Choose a smaller model or another device."
        ) from None
