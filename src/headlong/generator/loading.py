"""From a model's name to a model."""

import os

from headlong.backends import native
from headlong.checkpoint.config import LARGEST_SIZE, Config
from headlong.checkpoint.files import locate
from headlong.checkpoint.weights import Weights
from headlong.core import checks
from headlong.core.errors import HeadlongError, unknown_name
from headlong.decoding.scheduler import Scheduler
from headlong.generator.defaults import read_defaults
from headlong.generator.model import Model
from headlong.generator.requests import RequestBuilder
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
        defaults = read_defaults(config, generation, architecture.encoder is not None)
        tokenizer = load_tokenizer(files)
        loaded = native.build_backend(engine, architecture)
    except MemoryError:
        raise HeadlongError(
            f"{files.name} does not fit in memory. Choose a smaller model."
        ) from None
    vocabulary = architecture.vocabulary_size
    checks.integer(
        f"The start token of {files.name}", defaults.start_token or 0, high=vocabulary - 1
    )
    context_length = context_length or architecture.context_length
    builder = RequestBuilder(tokenizer, defaults, vocabulary, context_length)
    return Model(Runner(builder, Scheduler(loaded, reuse_prefixes)))


def _one_of(name: str, value: object, valid: list[str]) -> None:
    if value not in valid:
        raise unknown_name(name, value, valid)
