"""The workload `long`: a question about thousands of tokens of news."""

import argparse
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import transformers

from benchmarks.contenders import Contender, ours, prompt_ids
from benchmarks.long_prompts import question_about_news
from benchmarks.peer_programs import llama_cpp
from benchmarks.process import ours_in
from benchmarks.race import PAUSE_SECONDS, Lap
from benchmarks.workloads import SMALL_CHAT, add_row_arguments
from headlong.backends.machine import usable_cores

_ANSWER_TOKENS, _USUAL_ROWS = 256, 3
_PLAIN = {"draft": "none"}
# The best found for its prefill, and for its decoding. Its default, in float16, is slower at both.
_LLAMA_SETTINGS = {"flash attention, f32 cache": ("on", "f32"), "bf16 cache": ("off", "bf16")}


def _contenders(given: argparse.Namespace, stack: ExitStack) -> dict[str, Contender]:
    name, threads, loading = given.model, usable_cores(), {"precision": given.precision}
    found: dict[str, Contender] = {
        "plain": ours(name, threads, _PLAIN, **loading),
        "auto": ours(name, threads, {}, **loading),
    }
    for cache in given.caches:
        found[f"plain, {cache} cache"] = ours(
            name, threads, _PLAIN, **loading, cache_precision=cache
        )
    if given.baseline:
        found["baseline, plain"] = stack.enter_context(
            ours_in(given.baseline, name, threads, _PLAIN, **loading)
        )
    for setting, (flash, cache) in _LLAMA_SETTINGS.items() if given.llama_cpp else ():
        flags = ["--ctx-size", str(max(given.tokens) + 2 * _ANSWER_TOKENS), "--flash-attn", flash]
        flags += ["--cache-type-k", cache, "--cache-type-v", cache]
        peer = llama_cpp(name, threads, "q8_0", flags, given.llama_cpp, given.converted)
        found[f"llama.cpp Q8_0, {setting}"] = stack.enter_context(peer)
    return found


def _race(contenders: dict[str, Contender], prompts: list[str]) -> dict[str, tuple[Lap, Lap]]:
    """A request for one token times the prefill. The next finds that in its prefix cache."""
    names, laps = list(contenders), {name: (Lap(), Lap()) for name in contenders}
    for number, prompt in enumerate(prompts):
        turn = number % len(names)
        for part, limit in enumerate([1, _ANSWER_TOKENS]):
            for name in names[turn:] + names[:turn]:
                time.sleep(PAUSE_SECONDS)
                started = time.perf_counter()
                laps[name][part].outputs += contenders[name]([prompt], limit)
                laps[name][part].turn_seconds.append(time.perf_counter() - started)
    return laps


def _memory(given: argparse.Namespace, tokenizer: object) -> None:
    print("| tokens | cache | prefill, s | answer, tokens/s | peak, MB |\n" + "|---" * 5 + "|")
    for cache in ["full", *given.caches]:
        for tokens in given.tokens:
            loading = {"precision": given.precision, "cache_precision": cache}
            with ours_in(sys.executable, given.model, usable_cores(), _PLAIN, **loading) as one:
                prompt = question_about_news(given.data, given.first, tokenizer, tokens)
                prefill, answer = _race({"": one}, [prompt])[""]
            cells = (
                f"{prefill.turn_seconds[0]:.1f} | {answer.rate:.1f} | {one.peak_bytes / 1e6:,.0f}"
            )
            print(f"| {tokens:,} | `{cache}` | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_arguments(parser)
    parser.add_argument("--model", default=SMALL_CHAT)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--tokens", type=int, nargs="+", default=[4000, 7500])
    parser.add_argument("--caches", nargs="*", default=["bfloat16", "int8"])
    parser.add_argument("--baseline", help="the Python of another installation of Headlong")
    parser.add_argument("--llama-cpp", type=Path, help="llama.cpp's folder, with a native build")
    parser.add_argument("--converted", type=Path, default=Path("build/peers"))
    parser.add_argument("--memory", action="store_true", help="one run each, with its peak memory")
    given = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    if given.memory:
        return _memory(given, tokenizer)
    given.converted.mkdir(parents=True, exist_ok=True)
    print(
        "| tokens | contender | prefill, tokens/s | answer, tokens/s | tokens per pass | same ids |"
    )
    print("|---" * 6 + "|")
    for tokens in given.tokens:
        rows = range(given.first, given.first + (given.rows or _USUAL_ROWS))
        prompts = [question_about_news(given.data, row, tokenizer, tokens) for row in rows]
        read = sum(len(prompt_ids(tokenizer, prompt)) for prompt in prompts)
        with ExitStack() as stack:
            contenders = _contenders(given, stack)
            for contender in contenders.values():
                contender(["Hello."], 2)  # The first pass pays for page faults.
            laps = _race(contenders, prompts)
        for name, (prefill, answer) in laps.items():
            rates = f"{read / sum(prefill.turn_seconds):.0f} | {answer.rate:.1f}"
            same = answer.equal_to(laps["plain"][1])
            print(
                f"| {tokens:,} | {name} | {rates} | {answer.tokens_a_pass:.2f} | {same} |",
                flush=True,
            )
    return None


if __name__ == "__main__":
    main()
