"""Other programs as contenders. Converted models are kept in a folder for later runs."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.contenders import Contender, Output, from_clients, prompt_ids
from headlong.core.options import DEFAULT_BATCH_SIZE

OPENVINO_NGRAM = 3
_START_SECONDS = 120
_CONVERTER_TYPES = ("bf16", "q8_0")
_CHECKPOINT_FILES = ["*.safetensors", "*.json", "*.jinja", "merges.txt"]


def ctranslate2(
    name: str,
    threads: int,
    compute_type: str,
    converted: Path,
    beams: int = 1,
    workers: int = 1,
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> Contender:
    """Given many batches, it is fastest with a worker for each core."""
    import transformers

    library = import_module("ctranslate2")
    folder = converted / f"{Path(name).name}-ctranslate2"
    if not folder.exists():
        library.converters.TransformersConverter(name).convert(str(folder))
    translator = library.Translator(
        str(folder),
        compute_type=compute_type,
        inter_threads=workers,
        intra_threads=threads // workers,
    )
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    defaults: Any = transformers.GenerationConfig.from_pretrained(name)
    forced = [] if defaults.forced_bos_token_id is None else [defaults.forced_bos_token_id]

    def generate(prompts: Sequence[str], limit: int) -> list[Output]:
        results = translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(prompt_ids(tokenizer, text)) for text in prompts],
            target_prefix=[tokenizer.convert_ids_to_tokens(forced)] * len(prompts),
            max_batch_size=batch_size,
            beam_size=beams,
            length_penalty=defaults.length_penalty or 1,
            max_decoding_length=limit,
            min_decoding_length=min(limit, max(0, (defaults.min_length or 0) - 1)),
            no_repeat_ngram_size=defaults.no_repeat_ngram_size or 0,
            return_end_token=True,
        )
        answers = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        return [Output(tokenizer.decode(ids), ids, len(ids)) for ids in answers]

    return generate


def openvino(name: str, threads: int, draft_tokens: int, exported: Path) -> Contender:
    """OpenVINO GenAI with prompt lookup. `exported` is the model as optimum-intel exports it."""
    import transformers

    # Importing OpenVINO sends a usage report. Either variable stops its reports, and NNCF's.
    os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", CI="true")
    runtime, library = import_module("openvino"), import_module("openvino_genai")
    pipeline = library.LLMPipeline(
        exported,
        "CPU",
        prompt_lookup=True,
        INFERENCE_NUM_THREADS=threads,
        ENABLE_CPU_PINNING=False,
    )
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)

    def generate(prompts: Sequence[str], limit: int) -> list[Output]:
        (prompt,) = prompts
        result = pipeline.generate(
            runtime.Tensor(np.array([prompt_ids(tokenizer, prompt)], dtype=np.int64)),
            max_new_tokens=limit,
            do_sample=False,
            num_beams=1,
            num_assistant_tokens=draft_tokens,
            max_ngram_size=OPENVINO_NGRAM,
        )
        (ids,) = result.tokens
        passes = len(result.perf_metrics.raw_metrics.m_batch_sizes)
        return [Output(tokenizer.decode(ids, skip_special_tokens=True), ids, passes)]

    return generate


def gguf_file(name: str, kind: str, source: Path, converted: Path) -> Path:
    """The model as llama.cpp's own tools write it."""
    weights = converted / f"{Path(name).name}-{kind.upper()}.gguf"
    if not weights.exists():
        command: list[object]
        if kind.lower() in _CONVERTER_TYPES:
            folder = snapshot_download(name, allow_patterns=_CHECKPOINT_FILES)
            command = [sys.executable, source / "convert_hf_to_gguf.py", folder]
            command += ["--outtype", kind.lower(), "--outfile", weights]
        else:
            exact = gguf_file(name, "bf16", source, converted)
            command = [source / "build/bin/llama-quantize", exact, weights, kind]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return weights


@contextmanager
def llama_server(weights: Path, threads: int, source: Path, *flags: object) -> Iterator[str]:
    """Its address. `source` is llama.cpp's folder, with a native build of its server in `build`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    command = [source / "build/bin/llama-server", "--model", weights, "--threads", threads]
    # Saving old prompts to a second cache only costs time when each is met once.
    command += ["--host", "127.0.0.1", "--port", port, "--cache-ram", 0, "--offline", *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as server:
        try:
            _await_health(address, server)
            yield address
        finally:
            server.terminate()


@contextmanager
def llama_cpp(
    name: str,
    threads: int,
    kind: str,
    flags: Sequence[str],
    source: Path,
    converted: Path,
    clients: int = 1,
) -> Iterator[Contender]:
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    weights = gguf_file(name, kind, source, converted)
    usual = "--parallel", clients, "--ctx-size", 2048 * clients, "--flash-attn", "on"

    def answer(prompt: str, limit: int) -> Output:
        asked = {"prompt": prompt_ids(tokenizer, prompt), "n_predict": limit, "temperature": 0}
        reply = ask(f"{address}/completion", asked | {"top_k": 1, "return_tokens": True})
        passes = len(reply["tokens"]) - reply["timings"].get("draft_n_accepted", 0)
        return Output(reply["content"], reply["tokens"], max(1, passes))

    with llama_server(weights, threads, source, *usual, *flags) as address:
        yield from_clients(answer, clients)


def ask(url: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def _await_health(address: str, server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            ask(f"{address}/health")
        except OSError:
            time.sleep(0.1)
        else:
            return
    raise SystemExit(f"llama.cpp's server did not start: {server.args!r}")
