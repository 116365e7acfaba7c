"""The methods for long prompts: the cache's bytes, the speed, and the planted facts found."""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import transformers

import headlong
from benchmarks.long_prompts import QUESTION, news
from benchmarks.workloads import SMALL_CHAT, add_row_arguments
from headlong.api.model import runner_of
from headlong.approximations.leank import mask_config
from headlong.core import _native
from headlong.core.batch import SequenceRows

_NAMES = ["Marlow", "Okafor", "Lindqvist", "Tanaka", "Ferreira", "Novak", "Haddad", "Quinn"]
_PLAIN = {"draft": "none"}
_SAMPLED = {"temperature": 0.3, "seed": 0}


@dataclass
class _Tally:
    loading: dict[str, Any]
    options: dict[str, Any]
    found: int = 0
    tokens: int = 0
    passes: int = 0
    seconds: float = 0.0
    cache_bytes: list[int] = field(default_factory=list)


def _methods(given: argparse.Namespace, scratch: Path) -> dict[str, _Tally]:
    calibration = scratch / "calibration.txt"
    with (given.data / "wmt14-ende.jsonl").open(encoding="utf-8") as file:
        calibration.write_text(" ".join(json.loads(line)["input"] for line in file), "utf-8")
    scap = f"calibration={calibration},texts=16"
    named = {
        f"`{one}`": one
        for one in [
            *(
                f"kv-adaquant:keys={k},values={v}"
                for k, v in [(8, 8), (8, 4), (4, 4), (4, 2), (2, 4)]
            ),
            "scope:budget=32,recent=8",
            "scope:policy=discontinuous,budget=32,recent=8,delta=4",
            "specpv:blocks=32",
        ]
    } | {"`scap`": f"scap:{scap}"}
    for mask in given.masks:
        named[f"`leank`, {mask.name}"] = f"leank:mask={mask}"
    if given.masks:
        channels = json.loads((given.masks[0] / "config.json").read_text("utf-8"))["channels"]
        size, rng = (
            1 + max(max(head, default=0) for layer in channels for head in layer),
            random.Random(0),
        )
        drawn = [[rng.sample(range(size), len(head)) for head in layer] for layer in channels]
        (scratch / "config.json").write_text(mask_config(drawn, given.model), "utf-8")
        named[f"`leank`, as many random channels as {given.masks[0].name}"] = (
            f"leank:mask={scratch}"
        )
    return {
        "plain": _Tally({}, _PLAIN),
        "`auto`": _Tally({}, {}),
        **{
            f'`cache_precision="{one}"`': _Tally({"cache_precision": one}, _PLAIN)
            for one in ("bfloat16", "int8")
        },
        **{name: _Tally({}, _PLAIN | {"approximation": spec}) for name, spec in named.items()},
        "`model`": _Tally({}, {"draft": "model"}),
        "`model` with `specpv:blocks=32`": _Tally(
            {}, {"draft": "model", "approximation": "specpv:blocks=32"}
        ),
        "`scap-draft`": _Tally({}, {"draft": f"scap-draft:{scap}"}),
        "`rapid-draft`": _Tally({}, {"draft": "rapid-draft"}),
        "plain, sampled": _Tally({}, _PLAIN | _SAMPLED),
        "`rapid-draft` with `rapid`, sampled": _Tally(
            {}, {"draft": "rapid-draft", "verifier": "rapid"} | _SAMPLED
        ),
    }


def _planted(text: str, rng: random.Random) -> tuple[str, dict[str, str]]:
    """Each fact follows the end of a sentence, at depths that are evenly spread."""
    codes = {name: str(rng.randrange(10**4, 10**5)) for name in rng.sample(_NAMES, len(_NAMES))}
    sentences = text.split(". ")
    for number, (name, code) in enumerate(codes.items()):
        at = len(sentences) * (2 * number + 1) // (2 * len(codes))
        sentences.insert(at, f"The door code of Doctor {name} is {code}")
    return ". ".join(sentences), codes


@contextmanager
def _last_rows(model: headlong.Model) -> Iterator[list[SequenceRows]]:
    """Of the target's passes."""
    decoder, seen = runner_of(model).scheduler.backend.decoder, list[SequenceRows]()
    run = decoder.run

    def noting(batch: list[SequenceRows]) -> Any:
        seen[:] = batch
        return run(batch)

    with mock.patch.object(decoder, "run", noting):
        yield seen


def _time(model: headlong.Model, prompt: str, tally: _Tally, limit: int) -> None:
    with _last_rows(model) as last:
        started = time.perf_counter()
        result = model.generate(prompt, max_new_tokens=limit, min_new_tokens=limit, **tally.options)
        tally.seconds += time.perf_counter() - started
    tally.tokens, tally.passes = tally.tokens + limit, tally.passes + result.stats.passes
    slots, extra = result.stats.prompt_tokens + limit, 0
    distant = getattr(last[0].table, "distant", None)
    if isinstance(distant, _native.CompressedKV):
        slots, extra = slots - distant.replaced, distant.bytes
    elif isinstance(distant, _native.BlockSelection):
        extra = distant.bytes
    tally.cache_bytes.append(slots * runner_of(model).scheduler.backend.slot_bytes + extra)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_arguments(parser)
    parser.add_argument("--model", default=SMALL_CHAT)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--answer", type=int, default=96, help="the tokens that are timed")
    parser.add_argument("--masks", type=Path, nargs="*", default=[], help="folders, for leank")
    given = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    rows = range(given.first, given.first + (given.rows or 3))
    with tempfile.TemporaryDirectory() as scratch:
        tallies = _methods(given, Path(scratch))
        kinds = {str(one.loading): one.loading for one in tallies.values()}
        models = {
            name: headlong.load(given.model, device="cpu", **one) for name, one in kinds.items()
        }
        for row in rows:
            text, codes = _planted(
                news(given.data, row, tokenizer, given.tokens), random.Random(row)
            )
            prompt = f"{text}\n\n{QUESTION}"
            # Each prefills once. The methods then start from the prefix cache.
            for model in models.values():
                model.generate(prompt, max_new_tokens=1)
            for tally in tallies.values():
                model = models[str(tally.loading)]
                for name, code in codes.items():
                    # The first token is exact with every method, so the code must not start there.
                    chat = [
                        {
                            "role": "user",
                            "content": f"{text}\n\nWhat is the door code of Doctor {name}?",
                        },
                        {"role": "assistant", "content": f"The door code of Doctor {name}"},
                    ]
                    said = model.generate(
                        chat, continue_final_message=True, max_new_tokens=8, **tally.options
                    )
                    tally.found += code in said.text
                _time(model, prompt, tally, given.answer)
    print("| method | cache, MB | tokens/s | tokens per pass | facts found |\n" + "|---" * 5 + "|")
    for name, one in tallies.items():
        speed = f"{one.tokens / one.seconds:.1f} | {one.tokens / one.passes:.2f}"
        found = f"{one.found} of {len(rows) * len(_NAMES)}"
        print(f"| {name} | {sum(one.cache_bytes) / len(rows) / 1e6:.0f} | {speed} | {found} |")


if __name__ == "__main__":
    main()
