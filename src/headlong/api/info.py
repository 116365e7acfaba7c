"""What `load` would do with a model. It takes the same steps, on the shapes of the weights."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, cast

from headlong.api.gpu import on_gpu
from headlong.api.load_options import LoadOptions
from headlong.api.loading import from_checkpoint
from headlong.api.model import runner_of
from headlong.api.placement import LoadedModel, Placement, Placer, loaded_on, why_on_torch
from headlong.backends.base import Backend
from headlong.backends.executor import Executor
from headlong.backends.planning import plan
from headlong.checkpoint.config import MAX_SIZE
from headlong.checkpoint.files import GgufFiles
from headlong.checkpoint.opening import ModelCheckpoint, open_checkpoint
from headlong.checkpoint.weights import Weights
from headlong.core.errors import HeadlongWarning
from headlong.core.precision import CachePrecision, Precision
from headlong.models.drafters.mtp import MTP_WEIGHT, declares_mtp
from headlong.models.operations import Architecture
from headlong.speculative.draft_models.selection import auto_model, find_copy
from headlong.speculative.target import Target

# The total is for one request with this much context, unless the user names a length.
_USUAL_TOKENS = 4096


@dataclass(kw_only=True)
class MemoryPlan:
    """In bytes, on the model's device. None where only loading can tell."""

    weights: int = 0
    kv_cache_per_token: int | None = None
    recurrent_state: int | None = None
    lm_head_screen: int = 0
    drafting_copy: int = 0
    tokens: int = 0
    total: int = 0
    free: int = 0
    usable: int = 0


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    model: str
    lora: str | None
    architecture: str
    backend: str
    device: str
    precision: str
    reason: str
    context_length: int
    chat_template: bool
    download_bytes: int
    memory: MemoryPlan
    # What drafts by default, and what else a request can name.
    drafters: list[str]
    other_drafters: list[str]
    warnings: list[str]


def inspect_model(model: str, **keywords: Any) -> ModelInfo:
    options = replace(LoadOptions(**keywords).checked(), corpus=None)
    planner = _PlanningPlacer(options)
    with warnings.catch_warnings(record=True, action="always", category=HeadlongWarning) as caught:
        checkpoint = open_checkpoint(model, options.revision, options.lora)
        planned = from_checkpoint(checkpoint, None, options, planner)
    notices = [str(one.message) for one in caught or () if one.category is HeadlongWarning]
    if isinstance(checkpoint.files, GgufFiles):
        notices += filter(None, [checkpoint.files.gguf.widening])
    runner, memory = runner_of(planned), planner.memory
    prompts, target = runner.builder.prompts, runner.scheduler.target
    memory.tokens = options.context_length or min(_USUAL_TOKENS, prompts.context_length)
    drafters, others = _drafters(target, memory)
    if target.backend.variants and declares_mtp(checkpoint.config) and planner.has_mtp_weights:
        drafters.insert(1, "MTP head")
    kv_cache = memory.tokens * (memory.kv_cache_per_token or 0) + (memory.recurrent_state or 0)
    memory.total = memory.weights + kv_cache + memory.lm_head_screen + memory.drafting_copy
    if memory.weights + kv_cache > memory.free:
        notices.append(
            "The weights and the KV cache need more memory than is free. Choose a lower "
            "precision or cache_precision, a smaller quantization or a smaller model."
        )
    return ModelInfo(
        model=checkpoint.files.name,
        lora=checkpoint.adapter_files.name if checkpoint.adapter_files else None,
        architecture=checkpoint.config.text("model_type"),
        backend=planned.backend,
        device=planned.device,
        precision=planned.precision,
        reason=planner.reason or _usual_reason(planned.backend, options),
        context_length=prompts.context_length,
        chat_template=prompts.tokenizer.chat_template is not None,
        download_bytes=planner.download_bytes,
        memory=memory,
        drafters=drafters,
        other_drafters=others,
        warnings=notices,
    )


def _drafters(target: Target, memory: MemoryPlan) -> tuple[list[str], list[str]]:
    """Also enters the copy in the plan, if there will be room for it."""
    if target.backend.masking:
        return ["ssd"], []
    if target.backend.variants is None:
        return ["retrieval"], ["second model"]
    drafters, others = ["retrieval"], ["second model", "trained drafter", "layer skipping"]
    if target.backend.experts:
        others.append("hot-experts")
    name = auto_model("auto", target)
    if name and (copy := find_copy(name, target)) and copy.has_room():
        drafters.append(f"{name} copy")
        memory.drafting_copy = copy.missing_bytes
    return drafters, others


def _usual_reason(backend: str, options: LoadOptions) -> str:
    if options.backend != "auto":
        return f"backend is {options.backend!r}."
    if backend == "triton":
        return "Our kernels have the architecture, and it fits on the GPU."
    why_cpu = "device is 'cpu'" if options.device == "cpu" else "no GPU is in use"
    return f"Our kernels have the architecture, and {why_cpu}."


class _PlanningPlacer(Placer):
    def __init__(self, options: LoadOptions) -> None:
        super().__init__(options)
        self.memory, self.download_bytes, self.reason = MemoryPlan(), 0, ""
        self.has_mtp_weights = False

    def weights(self, checkpoint: ModelCheckpoint) -> Weights:
        weights, self.download_bytes = checkpoint.shapes()
        # A GGUF file's config counts only the layers that it has.
        self.has_mtp_weights = weights.has(MTP_WEIGHT) or isinstance(checkpoint.files, GgufFiles)
        return weights

    def on_native(self, architecture: Architecture) -> LoadedModel:
        precisions = self.options.precision, self.options.cache_precision
        backend = self._plan(self.native_executor(), architecture, *precisions)
        return loaded_on("native", "cpu", backend, architecture, self.options)

    def on_triton(self, architecture: Architecture) -> LoadedModel:
        backend, device = on_gpu(architecture, self.options, self._plan)
        self.memory.lm_head_screen = 0  # A GPU computes every logit.
        return loaded_on("triton", device, backend, architecture, self.options)

    def on_torch(self, checkpoint: ModelCheckpoint, name: str, reason: str | None) -> LoadedModel:
        from headlong.backends.torch import limits
        from headlong.backends.torch.devices import find_device
        from headlong.backends.torch.planning import plan_on_torch

        options, device = self.options, find_device(name)
        model, weights, slot_bytes, free, usable = plan_on_torch(
            checkpoint.files,
            checkpoint.config,
            options.precision,
            device,
            options.trust_remote_code,
        )
        if device.type != "cpu" and weights > free:
            raise MemoryError
        self.download_bytes, self.reason = checkpoint.shapes()[1], reason or ""
        self.memory = MemoryPlan(
            weights=weights, kv_cache_per_token=slot_bytes, free=free, usable=usable
        )
        vocabulary = getattr(model.config.get_text_config(decoder=True), "vocab_size", MAX_SIZE)
        encoder = model if model.config.is_encoder_decoder else None
        backend = Backend(cast("Any", None), encoder, vocabulary, 1, 1, weights, weights, 0.0)
        return LoadedModel(
            backend,
            Placement("torch", str(device), options.precision, lambda: backend),
            options.context_length or limits.context_length(model.config),
            limits.table_length(model.config),
            (why_on_torch(reason, device),) if reason else (),
        )

    def _plan(
        self,
        executor: Executor,
        architecture: Architecture,
        precision: Precision,
        cache_precision: CachePrecision,
    ) -> Backend:
        planned = plan(executor, architecture, precision, cache_precision)
        backend = planned.backend
        assert backend.variants is not None
        self.memory = MemoryPlan(
            weights=planned.weight_bytes,
            kv_cache_per_token=backend.slot_bytes,
            recurrent_state=backend.variants.decoder.cache.sequence_bytes,
            lm_head_screen=planned.screen_bytes,
            free=planned.free_bytes,
            usable=planned.usable_bytes,
        )
        return backend
