"""A checkpoint's files as a model of transformers."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from headlong.backends.torch.devices import is_out_of_memory
from headlong.checkpoint import foreign
from headlong.checkpoint.config import Config
from headlong.checkpoint.files import Files
from headlong.checkpoint.weights import fetch_weights
from headlong.core.errors import HeadlongError, brief, first_line
from headlong.core.memo import ProcessLock
from headlong.core.precision import Precision

DTYPES: dict[Precision, torch.dtype] = {"full": torch.float32, "bfloat16": torch.bfloat16}
# from_pretrained patches globals while it runs, and two at once leave them patched for good.
LOADING = ProcessLock()


def require_loadable(files: Files, config: Config, trusted: bool) -> None:
    """All that the config tells, before any weights are downloaded."""
    model_type = config.text("model_type")
    if trusted and config.has("auto_map"):
        return
    if model_type not in transformers.CONFIG_MAPPING:
        raise HeadlongError(
            f"{files.name} brings its own code. If you trust it, set trust_remote_code."
            if config.has("auto_map")
            else f"transformers {transformers.__version__} does not know the architecture "
            f"{brief(model_type)} of {files.name}. A newer version may."
        )
    writers = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    )
    if not any(transformers.CONFIG_MAPPING[model_type] in one for one in writers):
        raise foreign.of_no_text(config).error(files.name)
    # transformers would read such weights as plain numbers, without their scales.
    method = config.section("quantization_config").values.get("quant_method")
    if method and not any(known.startswith(str(method)) for known in AUTO_QUANTIZER_MAPPING):
        raise HeadlongError("Nor does transformers.")


def load_pretrained(
    files: Files, config: Config, precision: Precision, device: torch.device, trusted: bool
) -> Any:
    require_loadable(files, config, trusted)
    fetch_weights(files)
    try:
        kind, settings, source = class_and_config(files, config, trusted)
        with LOADING():
            model, report = kind.from_pretrained(
                **source, config=settings, dtype=DTYPES[precision], output_loading_info=True
            )
        if absent := sorted(report["missing_keys"]):
            # transformers would go on with random numbers in its place.
            raise HeadlongError(
                f"The checkpoint {files.name} lacks the weight {absent[0]}. It is incomplete, or "
                "not a model for generating text."
            )
        return model if model.device == device else model.to(device)
    except HeadlongError:
        raise
    except Exception as error:  # transformers and the checkpoint's code may fail in any way.
        if is_out_of_memory(error):
            raise MemoryError from error
        raise HeadlongError(
            f"transformers cannot load {files.name}: {first_line(error)}"
        ) from error


def class_and_config(
    files: Files, config: Config, trusted: bool
) -> tuple[Any, Any, dict[str, Any]]:
    """And the arguments with which `from_pretrained` finds the files."""
    source: dict[str, Any] = {
        "pretrained_model_name_or_path": str(Path(config.where).parent),
        "trust_remote_code": trusted,
        "local_files_only": not trusted,
    }
    if trusted:
        # Only transformers knows which files of code to fetch.
        source |= {"pretrained_model_name_or_path": files.name, "revision": files.revision}
    settings = transformers.AutoConfig.from_pretrained(**source)
    if not trusted:
        # A config may name kernels on the hub, and those are remote code too.
        settings._attn_implementation = settings._experts_implementation = None
    if settings.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM, settings, source
    return transformers.AutoModelForCausalLM, settings, source
