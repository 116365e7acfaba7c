"""From a model's name to a model."""

import os
import warnings
from typing import Never

from headlong.backends import native
from headlong.checkpoint.config import LARGEST_SIZE, Config
from headlong.checkpoint.files import Files, locate
from headlong.checkpoint.weights import Weights
from headlong.core import checks
from headlong.core.errors import HeadlongError, HeadlongWarning, unknown_name
from headlong.decoding.scheduler import Scheduler
from headlong.generator.defaults import read_defaults
from headlong.generator.model import Model
from headlong.generator.prompts import PromptEncoder
from headlong.generator.requests import LONGEST_ANSWER, RequestBuilder
from headlong.generator.runner import Runner
from headlong.models import find_architecture
from headlong.text.loading import load_tokenizer


def load(
    model: str | os.PathLike[str],
    *,
    precision: str = "full",
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    revision: str | None = None,
    context_length: int | None = None,
    reuse_prefixes: bool = True,
    **unknown: Never,
) -> Model:
    """Loads a Hugging Face checkpoint, by its hub name or from a folder.

    Args:
        model: A hub name such as "google/flan-t5-base", or the path of a folder.
        precision: "full": the weights as stored, and arithmetic in float32.
        backend: "auto" or "native".
        device: "auto" or "cpu".
        threads: By default, the physical cores that this process may use.
        revision: A branch, tag or commit on the hub.
        context_length: The most tokens that the model may read, in place of its own limit.
        reuse_prefixes: Whether to keep recent prompts cached, for later ones that start alike.
    """
    for name in unknown:
        raise unknown_name("option of load", name, load.__kwdefaults__ or ())
    _one_of("precision", precision, ["full"])
    _one_of("backend", backend, ["auto", "native"])
    _one_of("device", device, ["auto", "cpu"])
    checks.flag("reuse_prefixes", reuse_prefixes)
    if revision is not None:
        checks.text("revision", revision)
    if context_length is not None:
        context_length = checks.integer("context_length", context_length, 2, LARGEST_SIZE)
    engine = native.start_engine(threads)

    files = locate(model, revision)
    config_path = files.find("config.json")
    if config_path is None:
        raise HeadlongError(f"{files.name} has no config.json, so it is not a Hugging Face model.")
    config = Config.read(config_path)
    describe = find_architecture(config)
    generation_path = files.find("generation_config.json")
    generation = Config.read(generation_path) if generation_path else None
    try:
        architecture = describe(config, Weights(files))
        defaults = read_defaults(config, generation, architecture)
        tokenizer = load_tokenizer(files)
        loaded = native.build_backend(engine, architecture)
    except MemoryError:
        raise HeadlongError(
            f"{files.name} does not fit in memory. Choose a smaller model."
        ) from None
    has_encoder = architecture.encoder is not None
    telling = ["generation_config.json", "tokenizer_config.json"]
    _warn_of_unchecked(
        files, telling + ["chat_template.jinja"] * (not has_encoder and not tokenizer.chat_template)
    )
    positions = architecture.positions
    context_length = context_length or architecture.context_length
    checks.integer("This model's context_length", context_length, high=positions or LARGEST_SIZE)
    prompts = PromptEncoder(
        tokenizer, context_length, has_encoder, extensible=context_length != positions
    )
    builder = RequestBuilder(
        prompts, defaults, architecture.vocabulary_size, positions or LONGEST_ANSWER
    )
    return Model(Runner(builder, Scheduler(loaded, reuse_prefixes)))


def _warn_of_unchecked(files: Files, telling: list[str]) -> None:
    if unchecked := [name for name in telling if name in files.unchecked]:
        warnings.warn(
            f"The hub could not be asked whether {files.name} has {' or '.join(unchecked)}. If it "
            "does, answers will differ: load the model once while online.",
            HeadlongWarning,
            stacklevel=3,
        )


def _one_of(name: str, value: object, valid: list[str]) -> None:
    if value not in valid:
        raise unknown_name(name, value, valid)
