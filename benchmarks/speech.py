"""Whisper beside faster-whisper, on clips of speech and on recordings that are joined from them."""

import argparse
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

import headlong
from benchmarks.race import PAUSE_SECONDS
from headlong.backends.machine import usable_cores
from headlong.core.batch import Floats
from headlong.speech.audio import SAMPLE_RATE, blocks_of

_PEER_PRECISIONS = {"full": "float32", "int8": "int8"}
_JOINED_CLIPS = 8


class Speech(NamedTuple):
    samples: Floats
    reference: str | None


class Heard(NamedTuple):
    text: str
    transcript: headlong.Transcript | None = None


Listener = Callable[[Floats], Heard]


@dataclass
class Tally:
    seconds: float = 0.0
    heard: list[Heard] = field(default_factory=list)

    @property
    def transcripts(self) -> list[headlong.Transcript]:
        return [one.transcript for one in self.heard if one.transcript]

    def total(self, stat: str) -> float:
        return float(sum(getattr(one.stats, stat) for one in self.transcripts))


def word_error_rate(texts: Sequence[str], references: Sequence[str | None]) -> float:
    """Case and punctuation do not count. Texts without a reference are left out."""

    def words(text: str) -> list[str]:
        return re.findall(r"[\w']+", text.lower())

    pairs = [(words(a), words(b)) for a, b in zip(texts, references, strict=True) if b is not None]
    return sum(Levenshtein.distance(*pair) for pair in pairs) / sum(len(b) for _, b in pairs)


def read_workloads(folder: Path) -> dict[str, list[Speech]]:
    """From a folder in LJ Speech's layout."""
    lines = (folder / "metadata.csv").read_text("utf-8").splitlines()
    texts = dict(line.split("|")[:2] for line in lines)
    clips = [
        Speech(np.concatenate(list(blocks_of(path, None, print))), texts.get(path.stem))
        for path in sorted(folder.glob("*.flac"))
    ]
    recordings = []
    for first in range(0, len(clips), _JOINED_CLIPS):
        samples, references = zip(*clips[first : first + _JOINED_CLIPS], strict=True)
        reference = None if None in references else " ".join(references)
        recordings.append(Speech(np.concatenate(samples), reference))
    return {"clips": clips, "recordings": recordings}


def ours(name: str, precision: Any, **options: Any) -> Listener:
    """It remembers no text, since the recordings repeat the clips."""
    model = headlong.load(name, precision=precision, remember=False)

    def listen(samples: Floats) -> Heard:
        transcript = model.transcribe(samples, "en", **options)
        return Heard(transcript.text, transcript)

    return listen


def faster_whisper(name: str, precision: str, beams: int, converted: Path) -> dict[str, Listener]:
    """With the language given and no fallback it does the least work."""
    converters, peer = import_module("ctranslate2.converters"), import_module("faster_whisper")
    folder = converted / f"ctranslate2-{Path(name).name}"
    if not folder.exists():
        files = ["tokenizer.json", "preprocessor_config.json"]
        converters.TransformersConverter(name, copy_files=files).convert(str(folder))
    model = peer.WhisperModel(
        str(folder), "cpu", compute_type=precision, cpu_threads=usable_cores()
    )
    options = {"beam_size": beams, "temperature": 0, "condition_on_previous_text": False}

    def listener(pipeline: Any) -> Listener:
        def listen(samples: Floats) -> Heard:
            segments, _ = pipeline.transcribe(samples, "en", without_timestamps=False, **options)
            return Heard("".join(segment.text for segment in segments))

        return listen

    return {
        "sequential": listener(model),
        "batched": listener(peer.BatchedInferencePipeline(model)),
    }


def race(listeners: Mapping[str, Listener], workload: Sequence[Speech]) -> dict[str, Tally]:
    names, tallies = list(listeners), {name: Tally() for name in listeners}
    for number, speech in enumerate(workload):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            time.sleep(PAUSE_SECONDS)
            started = time.perf_counter()
            tallies[name].heard.append(listeners[name](speech.samples))
            tallies[name].seconds += time.perf_counter() - started
    return tallies


def _cells(tallies: dict[str, Tally], workload: Sequence[Speech]) -> list[str]:
    auto, plain = tallies.pop("auto"), tallies.pop("plain")
    if [one.token_ids for one in auto.transcripts] != [one.token_ids for one in plain.transcripts]:
        raise SystemExit("Drafting has changed a transcript.")
    setting = min(tallies, key=lambda name: tallies[name].seconds)
    peer, references = tallies[setting], [speech.reference for speech in workload]
    heard = sum(len(speech.samples) for speech in workload) / SAMPLE_RATE
    decoding = [one.seconds - one.total("encoder_seconds") for one in (plain, auto)]
    errors = [word_error_rate([h.text for h in one.heard], references) for one in (auto, peer)]
    times = "\N{MULTIPLICATION SIGN}"
    return [
        f"{heard / auto.seconds:.1f}",
        f"{heard / peer.seconds:.1f}" + f", {setting}" * (setting != "sequential"),
        f"{peer.seconds / auto.seconds:.2f}{times}",
        " / ".join(f"{100 * error:.1f}" for error in errors),
        f"{auto.total('encoder_seconds') / auto.seconds:.0%}",
        f"{plain.seconds / auto.seconds:.2f}{times} ({decoding[0] / decoding[1]:.2f}{times})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with FLAC files and their metadata.csv")
    parser.add_argument("--models", nargs="+", default=["base", "small"])
    parser.add_argument("--precisions", nargs="+", default=list(_PEER_PRECISIONS))
    parser.add_argument("--beams", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--only", nargs="+", default=["clips", "recordings"])
    parser.add_argument("--converted", type=Path, default=Path("build/peers"))
    given = parser.parse_args()
    workloads = read_workloads(given.data)
    print("| model | precision | beams | workload | Headlong | faster-whisper | ratio |", end="")
    print(" word errors, % | encoder's share | gain from drafting |\n" + "|---" * 10 + "|")
    for size, precision, beams in product(given.models, given.precisions, given.beams):
        name = f"openai/whisper-{size}"
        listeners = {
            "auto": ours(name, precision, num_beams=beams),
            "plain": ours(name, precision, num_beams=beams, draft="none"),
            **faster_whisper(name, _PEER_PRECISIONS[precision], beams, given.converted),
        }
        for listen in listeners.values():
            listen(workloads["clips"][0].samples[:SAMPLE_RATE])  # It pays for page faults.
        for title in given.only:
            # A clip is one window, which leaves nothing to batch.
            rivals = {k: v for k, v in listeners.items() if (k, title) != ("batched", "clips")}
            cells = _cells(race(rivals, workloads[title]), workloads[title])
            print(
                f"| {size} | `{precision}` | {beams} | {title} | {' | '.join(cells)} |", flush=True
            )


if __name__ == "__main__":
    main()
