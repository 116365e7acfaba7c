"""A checkpoint's files as a model of transformers."""

from pathlib import Path
from typing import Any

import torch
import transformers

from headlong.backends.torch.devices import is_out_of_memory
from headlong.checkpoint.config import Config
from headlong.checkpoint.files import Files
from headlong.checkpoint.weights import fetch_folder
from headlong.core.errors import HeadlongError, brief, first_line
from headlong.core.memo import ProcessLock
from headlong.core.precision import Precision

DTYPES: dict[Precision, torch.dtype] = {"full": torch.float32, "bfloat16": torch.bfloat16}
# from_pretrained patches globals while it runs, and two at once leave them patched for good.
LOADING = ProcessLock()


def load_pretrained(
    files: Files, config: Config, precision: Precision, device: torch.device, trusted: bool
) -> Any:
    model_type = config.text("model_type")
    if model_type not in transformers.CONFIG_MAPPING and not (trusted and config.has("auto_map")):
        raise HeadlongError(
            f"{files.name} brings its own code. If you trust it, set trust_remote_code."
            if config.has("auto_map")
            else f"transformers {transformers.__version__} does not know the architecture "
            f"{brief(model_type)} of {files.name}. A newer version may."
        )
    folder = fetch_folder(files)
    try:
        model, report = _from_pretrained(files, folder, DTYPES[precision], trusted)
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


def _from_pretrained(files: Files, folder: Path, dtype: torch.dtype, trusted: bool) -> Any:
    where = str(folder)
    settings: dict[str, Any] = {"trust_remote_code": trusted, "local_files_only": not trusted}
    if trusted:
        # Only transformers knows which files of code to fetch.
        where, settings["revision"] = files.name, files.revision
    config = transformers.AutoConfig.from_pretrained(where, **settings)
    if not trusted:
        # A config may name kernels on the hub, and those are remote code too.
        config._attn_implementation = config._experts_implementation = None
    kind: Any = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        kind = transformers.AutoModelForSeq2SeqLM
    with LOADING():
        return kind.from_pretrained(
            where, config=config, dtype=dtype, output_loading_info=True, **settings
        )
