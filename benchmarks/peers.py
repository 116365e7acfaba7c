"""Headlong beside the fastest peer for each task, with the peer at its best setting."""

import argparse
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import headlong
from benchmarks.contenders import NO_THINKING, Contender, hugging_face, ours, prompt_ids
from benchmarks.peer_programs import OPENVINO_NGRAM, ctranslate2, gguf_file, llama_cpp, openvino
from benchmarks.race import race
from benchmarks.workloads import CHAT_3B, SMALL_CHAT, WORKLOADS, Workload, add_row_arguments
from headlong.backends.machine import usable_cores

_NGRAMS = ["--spec-type", "ngram-simple"]
_SHORT_NGRAMS = [*_NGRAMS, "--spec-ngram-simple-size-n", "2", "--spec-ngram-simple-size-m"]
_NO_FLASH = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
# The settings that have come close to being its best.
LLAMA_SETTINGS: dict[str, dict[str, list[str]]] = {
    "proofread": {"n-grams 2, 4": [*_SHORT_NGRAMS, "4"], "n-grams 2, 12": [*_SHORT_NGRAMS, "12"]},
    "code-edit": {"n-grams 2, 12": [*_SHORT_NGRAMS, "12"], "n-grams 12, 48": _NGRAMS},
    "chat": {"plain": [], "n-grams 2, 4": [*_SHORT_NGRAMS, "4"]},
    "prefill": {"plain": []},
    "agent": {
        "plain": [],
        "n-grams 12, 48": _NGRAMS,
        "n-grams 2, 4, no flash attention": [*_SHORT_NGRAMS, "4", *_NO_FLASH],
    },
}
_LLAMA_TASKS = ("chat", "proofread", "code-edit")
# On two cores, even these take the larger model most of an hour.
_ROWS_OF_3B = {"proofread": 12, "code-edit": 3}
# The best draft lengths found, on a processor with AMX.
_OPENVINO_DRAFT_TOKENS = {"chat": 5, "proofread": 10, "code-edit": 32}
_PREFILL = Workload(SMALL_CHAT, "news-articles", "{input}", 1, rows=3)
_PREFILL_TOKENS = 1024


@dataclass(frozen=True)
class Match:
    workload: str
    peer: str
    peer_precision: str
    precision: str = "full"
    draft: str = "auto"
    backend: str = "native"
    # A model of which Headlong runs llama.cpp's very file, in place of the workload's checkpoint.
    gguf: str | None = None
    # If not the workload's own number.
    rows: int | None = None

    @property
    def title(self) -> str:
        model = Path(self.gguf or "").name.removesuffix("-Instruct")
        notes = {
            f"{model} {self.peer_precision}": self.gguf,
            "drafting off": self.draft == "none" and self.workload != "prefill",
            "torch back end": self.backend == "torch",
        }
        return ", ".join([self.workload, *(note for note, holds in notes.items() if holds)])


_TRANSLATE = Match("translate", "CTranslate2", "float32", draft="none")
_TRANSLATE_INT8 = replace(_TRANSLATE, peer_precision="int8", precision="int8")
MATCHES = [
    Match("near-copy", "CTranslate2", "float32"),
    Match("near-copy", "CTranslate2", "int8", "int8"),
    Match("near-copy", "transformers", "float32", backend="torch"),
    replace(_TRANSLATE, draft="auto"),
    replace(_TRANSLATE_INT8, draft="auto"),
    _TRANSLATE,
    _TRANSLATE_INT8,
    Match("summarise", "CTranslate2", "float32"),
    Match("summarise", "CTranslate2", "int8", "int8"),
    *(
        Match(workload, "llama.cpp", theirs, precision, "none" if workload == "prefill" else "auto")
        for workload in (*_LLAMA_TASKS, "prefill")
        for theirs, precision in (("bf16", "bfloat16"), ("q8_0", "int8"))
    ),
    *(
        Match(workload, "llama.cpp", kind, draft=draft, gguf=model, rows=rows.get(workload))
        for model, rows in ((SMALL_CHAT, dict[str, int]()), (CHAT_3B, _ROWS_OF_3B))
        for kind in ("Q4_K_M", "Q8_0")
        for workload, draft in (*((task, "auto") for task in _LLAMA_TASKS), ("chat", "none"))
    ),
    # With activations of 8 bits, like llama.cpp's own.
    *(
        Match(workload, "llama.cpp", "Q4_K_M", "int8", gguf=CHAT_3B, rows=rows)
        for workload, rows in _ROWS_OF_3B.items()
    ),
    # OpenVINO computes in bfloat16 or float32, as suits the processor. In 8 bits it was slower.
    *(
        Match(workload, "OpenVINO", "fp16", precision)
        for workload in _OPENVINO_DRAFT_TOKENS
        for precision in ("full", "bfloat16")
    ),
]


def long_prompts(articles: list[str], count: int) -> list[str]:
    """Prompts of _PREFILL_TOKENS tokens, each made of three articles."""
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(_PREFILL.model)
    room = _PREFILL_TOKENS - len(prompt_ids(tokenizer, ""))
    texts = ["\n\n".join(articles[3 * number : 3 * number + 3]) for number in range(count)]
    return [tokenizer.decode(tokenizer.encode(text)[:room]) for text in texts]


def peer_settings(
    match: Match, model: str, arguments: argparse.Namespace, stack: ExitStack
) -> dict[str, Contender]:
    threads, kind, converted = arguments.threads, match.peer_precision, arguments.converted
    if match.peer == "transformers":
        return {"plain": hugging_face(model, threads)}
    if match.peer == "CTranslate2":
        return {"plain": ctranslate2(model, threads, kind, converted)}
    if match.peer == "OpenVINO":
        tokens = _OPENVINO_DRAFT_TOKENS[match.workload]
        setting = f"n-grams {OPENVINO_NGRAM}, {tokens}"
        return {setting: openvino(model, threads, tokens, arguments.openvino)}
    settings = {"plain": []} if match.draft == "none" else LLAMA_SETTINGS[match.workload]
    return {
        name: stack.enter_context(
            llama_cpp(model, threads, kind, flags, arguments.llama_cpp, converted)
        )
        for name, flags in settings.items()
    }


def play(match: Match, arguments: argparse.Namespace) -> str:
    workload = WORKLOADS.get(match.workload, _PREFILL)
    count = arguments.rows or match.rows or workload.rows
    if workload is _PREFILL:
        articles = workload.prompts(workload.read(arguments.data, arguments.first, 3 * count))
        prompts = long_prompts(articles, count)
    else:
        prompts = workload.prompts(workload.read(arguments.data, arguments.first, count))
    loading = {"precision": match.precision, "backend": match.backend}
    with ExitStack() as stack:
        model = match.gguf or workload.model
        peers = peer_settings(match, model, arguments, stack)
        options: dict[str, Any] = {"draft": match.draft}
        if match.gguf:
            places = arguments.llama_cpp, arguments.converted
            model = str(gguf_file(model, match.peer_precision, *places))
            options |= {"temperature": 0, "chat_template_kwargs": NO_THINKING}
        us = ours(model, arguments.threads, options, **loading)
        laps = race({"": us} | peers, prompts, workload.max_new_tokens)
    lap = laps.pop("")
    setting = max(laps, key=lambda name: laps[name].rate)
    scale = _PREFILL_TOKENS if workload is _PREFILL else 1
    peer = f"{match.peer} {match.peer_precision}" + f", {setting}" * (setting != "plain")
    cells = [match.title, len(prompts), f"`{match.precision}`", f"{lap.rate * scale:.1f}"]
    cells += [f"{lap.tokens_a_pass:.2f}", peer, f"{laps[setting].rate * scale:.1f}"]
    cells += [f"{lap.rate / laps[setting].rate:.2f}\N{MULTIPLICATION SIGN}"]
    return f"| {' | '.join(map(str, cells))} | {laps[setting].equal_to(lap)} |"


def parse(flags: Sequence[str] | None = None) -> tuple[list[Match], argparse.Namespace]:
    """The matches that the command line asks for, and its arguments."""
    peers = list(dict.fromkeys(match.peer for match in MATCHES))
    precisions = list(dict.fromkeys(match.precision for match in MATCHES))
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_arguments(parser)
    parser.add_argument("--llama-cpp", type=Path, help="its folder; without it, it is left out")
    parser.add_argument(
        "--openvino", type=Path, help=f"its export of {SMALL_CHAT}; without it, it is left out"
    )
    parser.add_argument("--converted", type=Path, default=Path("build/peers"))
    parser.add_argument("--peers", nargs="+", choices=peers, help="only these")
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--only", nargs="+", default=[""], help="tasks whose title starts so")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args(flags)

    for peer, flag, folder in (
        ("llama.cpp", "--llama-cpp", arguments.llama_cpp),
        ("OpenVINO", "--openvino", arguments.openvino),
    ):
        if folder is None:
            if peer in (arguments.peers or ()):
                parser.error(f"{peer} needs {flag}")
            peers.remove(peer)
    matches = [
        match
        for match in MATCHES
        if match.peer in (arguments.peers or peers)
        and match.precision in arguments.precisions
        and match.title.startswith(tuple(arguments.only))
    ]
    return matches, arguments


def main() -> None:
    matches, arguments = parse()
    warnings.simplefilter("ignore", headlong.HeadlongWarning)
    arguments.converted.mkdir(parents=True, exist_ok=True)

    print(
        "| task | rows | precision | Headlong | tokens a pass | peer | its speed | ratio |", end=""
    )
    print(" same output |\n" + "|---" * 9 + "|")
    for match in matches:
        print(play(match, arguments), flush=True)


if __name__ == "__main__":
    main()
