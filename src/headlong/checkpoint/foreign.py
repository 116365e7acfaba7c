"""What people point at and Headlong cannot run: how to tell each, and the way out."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from headlong.checkpoint.config import Config
from headlong.core.errors import HeadlongError, brief


class Foreign(NamedTuple):
    what: str
    way_out: str

    def error(self, name: object) -> HeadlongError:
        return HeadlongError(f"{name} is {self.what}. {self.way_out}")


_ORIGINAL = "Load the checkpoint that it was made from, or a GGUF file of it."
_CONVERT = "Load the model's release in transformers' format, or a GGUF file of it."
_TEXT_ONLY = "Headlong runs only models that write text from text, and Whisper."
_FOLDER = "Name the folder that holds it, with the model's config.json and its tokenizer."

_EMBEDDING = Foreign("an embedding model", f"{_TEXT_ONLY} Use sentence-transformers.")
_CLASSIFIER = Foreign("a classification model", f"{_TEXT_ONLY} Use a pipeline of transformers.")
_SPEECH = Foreign("a speech or audio model", f"{_TEXT_ONLY} Use a pipeline of transformers.")
_VISION = Foreign("a vision model", f"{_TEXT_ONLY} Use a pipeline of transformers.")
_DIFFUSERS = Foreign("a model for diffusers", f"{_TEXT_ONLY} Use diffusers.")
_EXL = Foreign("quantized for ExLlama (EXL2 or EXL3)", _ORIGINAL)
_MLX = Foreign("in Apple's MLX format", _ORIGINAL)
_DRAFTER = Foreign(
    "a published drafter (EAGLE, Medusa or the like)",
    "Load the model that it drafts for. EAGLE-3, DFlash, DSpark, an MTP head or Gemma 4's "
    "assistant can then be given as the draft.",
)
LFS_POINTER = Foreign(
    "a Git LFS pointer, not the file itself", "Run `git lfs pull`, or load the model by its name."
)

# By the name of a file. The first that fits counts.
_FORMATS = {
    r"model_index\.json|diffusion_pytorch_model.*": _DIFFUSERS,
    r"consolidated.*\.(safetensors|pth)": Foreign(
        "in Mistral's or Meta's own, consolidated format", _CONVERT
    ),
    r"openvino.*\.(xml|bin)": Foreign("an OpenVINO model", _ORIGINAL),
    r".*\.(onnx|onnx_data|ort)": Foreign("an ONNX model", _ORIGINAL),
    r"(shared_|source_)?vocabulary\.(json|txt)|model\.bin": Foreign(
        "a CTranslate2 model", _ORIGINAL
    ),
    r"output(-\d+-of-\d+)?\.safetensors": _EXL,
    r"(gptq_model.*|.*-gptq.*)\.(safetensors|bin|pt)": Foreign("quantized with GPTQ", _ORIGINAL),
    r"weights(\.\d+)?\.(npz|safetensors)|adapters\.safetensors": _MLX,
    r"mlc-chat-config\.json": Foreign("compiled for MLC", _ORIGINAL),
    r".*\.(engine|plan)": Foreign("a TensorRT engine", _ORIGINAL),
    r".*\.(mlpackage|mlmodelc?)": Foreign("a Core ML model", _ORIGINAL),
    r".*\.(tflite|task|litertlm|pte)": Foreign("compiled for LiteRT or ExecuTorch", _ORIGINAL),
    r".*\.nemo": Foreign("a NeMo archive", _CONVERT),
    r".*\.(h5|keras|msgpack)": Foreign("a TensorFlow, Keras or Flax model", _CONVERT),
    r".*\.llamafile": Foreign("a llamafile", "Take its GGUF file out with unzip, and name that."),
    r".*\.(ggml|ggmf|ggjt)|.*ggml.*\.bin": Foreign(
        "in GGML, the format that GGUF replaced", "Download the model as a GGUF file."
    ),
    r"checkpoint-\d+": Foreign(
        "the output of a training run", "Name one of its checkpoint folders."
    ),
    r"snapshots": Foreign("a folder of the hub's cache", "Give the model's name on the hub."),
}
# Only for a file that is named by itself.
_LONE_FILES = {
    r"adapter_(model|config)\..*": Foreign("a file of a LoRA adapter", "Name its folder."),
    r".*\.safetensors|pytorch_model.*\.bin": Foreign("a file of weights alone", _FOLDER),
    r".*\.(pt|pth|ckpt|bin)": Foreign(
        "a file of PyTorch's, which does not say what model it is",
        "Load it in transformers, and name the folder that save_pretrained writes.",
    ),
    r".*\.(zip|tar|t?gz|xz|zst|7z)": Foreign("an archive", "Unpack it, and name the folder."),
    r"modelfile": Foreign("a Modelfile", "Run `ollama create NAME`, and load ollama:NAME."),
}
# By quant_method: its usual name, and the package with which transformers runs it.
_QUANTIZERS = {
    "aqlm": ("AQLM", "aqlm"),
    "awq": ("AWQ", "gptqmodel"),
    "bitsandbytes": ("bitsandbytes", "bitsandbytes"),
    "compressed-tensors": ("compressed-tensors (FP8, NVFP4 or integers)", "compressed_tensors"),
    "fbgemm_fp8": ("FP8", None),
    "fp8": ("FP8", None),
    "gptq": ("GPTQ", "gptqmodel"),
    "hqq": ("HQQ", "hqq"),
    "modelopt": ("NVIDIA's ModelOpt (FP8 or NVFP4)", None),
    "torchao": ("torchao", "torchao"),
}
# By a key of config.json.
_KEYS = {
    "_diffusers_version": _DIFFUSERS,
    "dflash_config": _DRAFTER,
    "draft_vocab_size": _DRAFTER,
    "medusa_num_heads": _DRAFTER,
    "pretrained_cfg": _VISION,
    "speculators_config": _DRAFTER,
}
# By the model_type, then a space, then the class that was saved.
_TASKS = {
    r"(?i:.*(eagle3|foreagle|causallmeagle|eagle\w*(speculator|draft)|mlp_speculator)).*": _DRAFTER,
    r"gemma4_assistant .*|.*(DSpark|DFlash).*": _DRAFTER,
    r"whisper (WhisperForConditionalGeneration|WhisperModel)?": None,
    r".*For(CausalLM|MaskedLM)|.*(LMHeadModel|Decoder)": None,
    r"(wav2vec2.*|hubert|wavlm|moonshine|speecht5|speech_to_text|vits|bark|encodec|"
    r"musicgen|parakeet.*) .*|.*For(CTC|Audio.*|Speech.*|TextTo(Speech|Waveform)|XVector)": _SPEECH,
    r"(clip|siglip2?|vit|dinov[23].*|sam2?|vision-encoder-decoder) .*|"
    r".*For(.*(Image|Video)Classification|.*ObjectDetection|.*Segmentation|Depth.*)": _VISION,
    r".*For((Sequence|Token)Classification|QuestionAnswering|MultipleChoice)": _CLASSIFIER,
    r"(\S*bert\S*|electra|mpnet|new) \w*Model|.*EncoderModel": _EMBEDDING,
}
_ENCODERS = re.compile(r".*(bert|electra|mpnet|xlnet).*|new")
_HUB_URL = re.compile(
    r"(?:(?:https?://)?(?:www\.)?huggingface\.co|https?://hf\.co)/(?P<name>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?:/(?P<file>[^?#]+))?)?.*"
)


def of_url(text: str) -> Foreign | None:
    if found := _HUB_URL.fullmatch(text):
        name, revision, file = found.groups()
        name += f":{file}" if file and file.lower().endswith(".gguf") else ""
        other = f", with the revision {revision}" if revision not in (None, "main") else ""
        return Foreign("a URL", f"Give the model's name on the hub: {name}{other}")
    if found := re.fullmatch(r"(?:https?://)?ollama\.com/(?:library/)?([\w./:-]+)", text):
        return Foreign("a URL", f"Run `ollama pull {found[1]}`, and load ollama:{found[1]}")
    if re.match(r"\w+://", text):
        return Foreign("a URL", "Download the model, and name its folder or its GGUF file.")
    return None


def of_file(path: Path) -> Foreign:
    if is_lfs_pointer(path):
        return LFS_POINTER
    usual = Foreign("a file, and not in GGUF", "Name the folder that holds its config.json.")
    return _first(_FORMATS | _LONE_FILES, [path.name.lower()]) or usual


def of_listing(paths: Collection[str]) -> Foreign | None:
    """For a folder or a repository that lacks a config or weights of transformers."""
    return _first(_FORMATS, [name for path in paths for name in path.lower().split("/")])


def of_config(name: str, config: Config) -> Foreign | None:
    """Only what no back end could load."""
    values = config.values
    if found := next((kind for key, kind in _KEYS.items() if config.has(key)), None):
        return found
    # The first EAGLE's config is that of a model with one layer.
    if values.get("num_hidden_layers") == 1 and "eagle" in Path(name).name.lower():
        return _DRAFTER
    method = _quant_method(config)
    if not method and isinstance(mlx := values.get("quantization"), dict) and "bits" in mlx:
        return _MLX
    if method.startswith("exl"):
        return _EXL
    if (package := _QUANTIZERS.get(method, (method, None))[1]) and not find_spec(package):
        what = f"quantized with {_QUANTIZERS[method][0]}, which our own kernels do not read"
        return Foreign(
            what, f"{_ORIGINAL} With {package} installed, the torch back end may run it."
        )
    task = of_task(config)
    # A decoder that lost its LM head can still write text, if the embedding serves as one.
    ties = values.get("tie_word_embeddings") is not False
    may_write = ties and not _ENCODERS.fullmatch(str(values.get("model_type")))
    return None if task is _CLASSIFIER and may_write else task


def of_task(config: Config) -> Foreign | None:
    classes = config.values.get("architectures")
    saved = classes[0] if classes and isinstance(classes, list) else ""
    return _first(_TASKS, [f"{config.values.get('model_type')} {saved}"[:200]])


def of_no_text(config: Config) -> Foreign:
    """For an architecture that transformers cannot have write from text alone."""
    senses = {"vision_config": "images", "audio_config": "sound"}
    taken = " and ".join(sense for key, sense in senses.items() if config.has(key))
    what = f"a {config.text('model_type')!r} model" + f" for {taken}" * bool(taken)
    return of_task(config) or Foreign(what, _TEXT_ONLY)


def of_embeddings(config: Config, has_modules: bool) -> Foreign | None:
    """`has_modules`: whether sentence-transformers has saved its modules.json."""
    return _EMBEDDING if has_modules else of_task(config)


def of_quantization(config: Config, failure: str) -> Foreign | None:
    """For when the torch back end has failed too."""
    if not (method := _quant_method(config)):
        return None
    name = _QUANTIZERS.get(method, (brief(method),))[0]
    what = f"quantized with {name}, which our own kernels do not read"
    return Foreign(what, f"{failure.rstrip('.')}. {_ORIGINAL}")


def is_lfs_pointer(path: Path) -> bool:
    with suppress(OSError):
        return 0 < path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https:")
    return False


def _quant_method(config: Config) -> str:
    settings = config.section("quantization_config").values
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return str(settings.get("quant_method") or "").lower()


def _first(table: Mapping[str, Foreign | None], texts: Collection[str]) -> Foreign | None:
    fitting = (kind for key, kind in table.items() if any(re.fullmatch(key, t) for t in texts))
    return next(fitting, None)
