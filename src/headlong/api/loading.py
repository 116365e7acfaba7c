"""From a model's name, or a model object, to a model."""

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Never

from headlong.api.assistants import supply_assistants
from headlong.api.corpus import index_corpus, read_corpus
from headlong.api.defaults import Defaults, read_defaults
from headlong.api.examples import supply_examples
from headlong.api.load_options import LoadOptions
from headlong.api.model import Model
from headlong.api.placement import LoadedModel, place_checkpoint, place_object
from headlong.api.prompts import PromptEncoder
from headlong.api.requests import MAX_ANSWER_LENGTH, RequestBuilder
from headlong.api.runner import RequestRunner
from headlong.checkpoint.config import MAX_SIZE, Config
from headlong.checkpoint.files import Files, locate, require_checked
from headlong.core import checks
from headlong.core.errors import HeadlongError, HeadlongWarning, brief, unknown_name
from headlong.core.precision import Precision
from headlong.engine.scheduler import Scheduler
from headlong.models.design_files import is_drafter, read_target
from headlong.speculative.retrieval.stores import RetrievalSettings
from headlong.tokenizer.base import Tokenizer
from headlong.tokenizer.loading import adopt_tokenizer, load_tokenizer

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedTokenizerBase


def load(
    model: "str | os.PathLike[str] | Module",
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    *,
    precision: Precision = "full",
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    revision: str | None = None,
    context_length: int | None = None,
    reuse_prefixes: bool = True,
    remember: bool = True,
    corpus: "Sequence[str] | str | os.PathLike[str] | None" = None,
    trust_remote_code: bool = False,
    **unknown: Never,
) -> Model:
    """Loads a Hugging Face checkpoint, by its hub name or from a folder, or takes a model object.

    Args:
        model: A hub name such as "google/flan-t5-base", the path of a folder, or a model of
            transformers.
        tokenizer: A tokenizer of transformers. A model object needs one.
        precision: "full" (the weights as stored, and arithmetic in float32), "bfloat16", "int8"
            or "int4".
        backend: "native", "torch", or "auto": native, unless `device` names a GPU or the native
            engine lacks the model.
        device: "auto", "cpu", "cuda", "cuda:1" and so on, or "mps".
        threads: By default, the physical cores that this process may use.
        revision: A branch, tag or commit on the hub.
        context_length: The most tokens that the model may read, in place of its own limit.
        reuse_prefixes: Whether to keep recent prompts cached, for later ones that start alike.
        remember: Whether anything of a request's text may stay in memory, to speed up later ones.
        corpus: Texts that answers may resemble, or the path of a text or JSON Lines file of them.
        trust_remote_code: Whether the checkpoint may run Python code of its own.
    """
    for name in unknown:
        raise unknown_name("option of load", name, ["tokenizer", *(load.__kwdefaults__ or ())])
    load_options = LoadOptions(
        precision=precision,
        backend=backend,
        device=device,
        threads=threads,
        context_length=context_length,
        reuse_prefixes=reuse_prefixes,
        remember=remember,
        trust_remote_code=trust_remote_code,
    ).checked()
    if revision is not None:
        checks.text("revision", revision)
    texts = [] if corpus is None else read_corpus(corpus)
    adopted = None if tokenizer is None else adopt_tokenizer(tokenizer)

    # Whoever has a model object has imported PyTorch.
    if (torch := sys.modules.get("torch")) is None or not isinstance(model, torch.nn.Module):
        loaded = _from_files(locate(model, revision), adopted, load_options)
    elif adopted is None:
        raise HeadlongError("A model object needs its tokenizer: load(model, tokenizer=...).")
    elif revision is not None:
        raise HeadlongError("A model object has no revisions: leave revision out.")
    else:
        loaded = _from_object(model, adopted, load_options)
    _supply_memory(loaded._runner, texts, load_options)
    return loaded


def _supply_memory(runner: RequestRunner, texts: list[str], load_options: LoadOptions) -> None:
    corpus = index_corpus(texts, runner.builder.prompts.tokenizer) if texts else None
    runner.scheduler.target.supplies.put(RetrievalSettings(corpus, load_options.remember))


def _from_files(files: Files, tokenizer: Tokenizer | None, load_options: LoadOptions) -> Model:
    config_path = files.find("config.json")
    if config_path is None:
        raise HeadlongError(f"{files.name} has no config.json, so it is not a Hugging Face model.")
    config = Config.read(config_path)
    if is_drafter(config):
        raise HeadlongError(
            f"{files.name} is a trained drafter. Load the model that it was trained for, "
            f"{brief(read_target(config).name)}, and give this as the draft."
        )
    if config.has("configuration_files"):
        raise HeadlongError(
            f"configuration_files in {config.where} is not supported. In a copy of the checkpoint, "
            "make the newest of those files its config.json."
        )
    generation_path = files.find("generation_config.json")
    generation = Config.read(generation_path) if generation_path else None
    placed = place_checkpoint(files, config, load_options)
    require_checked(files, ["generation_config.json"])
    defaults = read_defaults(config, generation, placed.backend)
    if tokenizer is None:
        tokenizer = load_tokenizer(files, load_options.trust_remote_code)
        if tokenizer.chat_template is None:
            require_checked(files, ["chat_template.jinja"])
    return _assemble(placed, tokenizer, defaults, load_options)


def _from_object(model: object, tokenizer: Tokenizer, load_options: LoadOptions) -> Model:
    from headlong.backends.torch import objects

    model = objects.unwrap(model)
    placed = place_object(model, load_options)
    generation = objects.generation_config_of(model)
    defaults = read_defaults(objects.config_of(model), generation, placed.backend)
    return _assemble(placed, tokenizer, defaults, load_options)


def _assemble(
    placed: LoadedModel, tokenizer: Tokenizer, defaults: Defaults, load_options: LoadOptions
) -> Model:
    backend, positions, context_length = placed.backend, placed.positions, placed.context_length
    defaults.check_loadable()
    if masking := backend.masking:
        mask = tokenizer.mask_token if masking.token is None else masking.token
        if mask is None or mask >= backend.vocabulary_size:
            raise HeadlongError("This model fills masks, and has no token for a mask.")
        backend = replace(backend, masking=replace(masking, token=mask))
    if load_options.context_length:
        checks.integer("This model's context_length", context_length, high=positions or MAX_SIZE)
    for notice in filter(None, [placed.why_torch, placed.why_plain]):
        warnings.warn(notice, HeadlongWarning, stacklevel=4)
    prompts = PromptEncoder(
        tokenizer,
        context_length,
        backend.encoder is not None,
        extensible=context_length != positions,
    )
    builder = RequestBuilder(
        prompts, defaults, backend.vocabulary_size, positions or MAX_ANSWER_LENGTH
    )
    scheduler = Scheduler(backend, load_options.reuse_prefixes)
    supply_assistants(scheduler.target, load_options, placed.placement, tokenizer)
    supply_examples(scheduler.target, builder)
    return Model(RequestRunner(builder, scheduler), placed.placement)
