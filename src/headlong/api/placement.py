"""Chooses a model's back end and device, and puts it there. PyTorch is imported only if needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, NamedTuple

from headlong.api.load_options import LoadOptions
from headlong.backends.assembly import assemble
from headlong.backends.base import Backend
from headlong.backends.executor import Executor
from headlong.backends.native.executor import NativeExecutor
from headlong.checkpoint.config import Config
from headlong.checkpoint.files import Files
from headlong.checkpoint.weights import Weights
from headlong.core.errors import HeadlongError, NotNativeError, missing_extra
from headlong.models import NATIVE_ONLY, find_architecture
from headlong.models.operations import Architecture


class Placement(NamedTuple):
    backend: str
    device: str
    precision: str
    # The same weights with a KV cache of their own, for when the model drafts for another.
    twin: Callable[[], Backend]
    # A draft model shares it, and so its threads.
    executor: Executor | None = None


@dataclass(frozen=True)
class LoadedModel:
    backend: Backend
    placement: Placement
    context_length: int
    # The positions that a table of embeddings holds, if the model has one.
    positions: int | None
    # For the user: why `auto` left the native engine, and why the model takes no drafts.
    why_torch: str | None = None
    why_plain: str | None = None


def place_checkpoint(
    files: Files, config: Config, options: LoadOptions, executor: Executor | None = None
) -> LoadedModel:
    with _memory_for(files.name):
        if config.text("model_type") in NATIVE_ONLY and not config.values.get("is_decoder"):
            if options.backend == "torch" or options.names_a_gpu:
                raise HeadlongError(f"{files.name} runs only on the native back end, on the CPU.")
            architecture = find_architecture(config)(config, Weights.read(files))
            return _on_native(architecture, options, executor)
        reason = None
        # Only the native engine has the guarantee, so a GPU that is merely there is not taken.
        if options.backend == "auto" and options.names_a_gpu:
            reason = f"The native engine cannot run on {options.device}."
        elif options.backend != "torch":
            try:
                if options.trust_remote_code and config.has("auto_map"):
                    raise NotNativeError("The native engine cannot run a checkpoint's own code.")
                architecture = find_architecture(config)(config, Weights.read(files))
                return _on_native(architecture, options, executor)
            except NotNativeError as error:
                reason = _may_fall_back(error, options)
        require_torch(f"{reason} The torch back end" if reason else "The torch back end")
        from headlong.backends.torch.devices import find_device
        from headlong.backends.torch.pretrained import load_pretrained

        device = find_device(options.device)
        model = load_pretrained(files, config, options.precision, device, options.trust_remote_code)
        return _on_torch(model, options, reason, options.reuse_prefixes)


def place_object(model: Any, options: LoadOptions) -> LoadedModel:
    """The object keeps its own device and type."""
    device = model.device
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
    if options.quantized:
        raise HeadlongError(
            f"{error} The torch back end may run this model, but not in "
            f"{options.precision}: leave precision out."
        ) from None
    if options.backend == "native":
        raise HeadlongError(f"{error} Set backend to 'auto' or 'torch'.") from None
    return str(error)


def _on_native(
    architecture: Architecture, options: LoadOptions, executor: Executor | None = None
) -> LoadedModel:
    executor = executor or NativeExecutor(options.threads)
    backend = assemble(executor, architecture, options.precision)
    assert backend.twin is not None
    return LoadedModel(
        backend,
        Placement("native", "cpu", options.precision, backend.twin, executor),
        options.context_length or architecture.context_length,
        architecture.positions,
    )


def _standing_in(model: Any, options: LoadOptions) -> LoadedModel:
    """The native engine on a copy of the object's weights, if it computes what the object does."""
    from headlong.backends.torch import TorchModel, objects, probe

    config = objects.config_of(model)
    describe = find_architecture(config)
    if describe in NATIVE_ONLY.values() and not config.values.get("is_decoder"):
        raise HeadlongError("A model that fills masks is loaded by its name or its folder.")
    objects.require_stock(model)
    try:
        architecture = describe(config, objects.weights_of(model))
    except NotNativeError:
        raise
    except HeadlongError as error:
        raise NotNativeError("The model's weights are not laid out as its config says.") from error
    # Quantized weights give other logits by design, so the check is of the full ones.
    full = _on_native(architecture, replace(options, precision="full"))
    if not probe.stands_in(full.backend, TorchModel(model, options.threads)):
        raise NotNativeError("The model's logits are not those of its plain architecture.")
    if options.precision == "full":
        return full
    del full
    return _on_native(architecture, options)


def _on_torch(
    model: Any, options: LoadOptions, reason: str | None, reuse_prefixes: bool
) -> LoadedModel:
    from headlong.backends.torch import TorchModel, build_backend, limits

    network = TorchModel(model, options.threads)
    context_length = options.context_length or limits.context_length(model.config)
    backend, why_plain = build_backend(network, context_length, reuse_prefixes)
    if reason:
        reason = (
            f"{reason} Using the torch back end on {network.device}, where a near tie between two "
            "tokens may go otherwise than in plain decoding. Set backend to 'torch' to accept that."
        )
    if why_plain:
        why_plain = f"{network.name} is decoded plainly, without drafts: {why_plain}."
    placement = Placement(
        "torch",
        str(network.device),
        _precision_of(model),
        lambda: build_backend(network, context_length, reuse_prefixes).backend,
    )
    positions = limits.table_length(model.config)
    return LoadedModel(backend, placement, context_length, positions, reason, why_plain)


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
