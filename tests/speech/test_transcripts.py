"""The rules for timestamps, the times of words, and the formats of a transcript."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pysubs2
import pytest
import torch
from support import request_for
from transformers import WhisperTimeStampLogitsProcessor
from transformers.models.whisper import generation_whisper

from headlong import HeadlongError, TimedSegment, TimedWord, Transcript, TranscriptStats
from headlong.core import _native
from headlong.sampling.processors import processors_for
from headlong.speech.predictions import read_prediction
from headlong.speech.script import Script
from headlong.speech.words import AlignedToken, first_positions, timed_words


def test_the_timestamp_rules_are_those_of_transformers(llama):
    settings = {"no_timestamps_token_id": 24, "eos_token_id": 20, "max_initial_timestamp_index": 4}
    theirs = WhisperTimeStampLogitsProcessor(SimpleNamespace(**settings, bos_token_id=20), 1)
    request = request_for(llama, [21], max_new_tokens=99)
    ours = processors_for(replace(request, timestamps=_native.TimestampRules(20, 25, 5)))
    rng = np.random.default_rng(0)
    for _ in range(60):
        answer = []
        for _ in range(12):
            logits = rng.normal(0, 3, 50).astype(np.float32)
            expected = theirs(torch.tensor([[21, *answer]]), torch.tensor(logits)[None])[0]
            ours.apply(logits, answer)
            assert logits.tolist() == expected.tolist(), answer
            answer.append(int(rng.choice(np.flatnonzero(np.isfinite(logits)))))


@pytest.mark.parametrize("shape", [(3, 9, 70), (1, 30, 12), (2, 2, 3)])
def test_tokens_are_aligned_as_in_transformers(shape):
    logits = np.random.default_rng(0).normal(0, 2, shape).astype(np.float32)
    weights = torch.tensor(logits).softmax(-1)
    std, mean = torch.std_mean(weights, dim=-2, keepdim=True, unbiased=False)
    matrix = generation_whisper._median_filter((weights - mean) / std, 7).mean(dim=0)[1:]
    rows, columns = generation_whisper._dynamic_time_warping(-matrix.double().numpy())
    expected = columns[np.diff(rows, prepend=-1).astype(bool)]
    assert first_positions(logits, slice(1, None)).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("language", "pieces", "words"),
    [
        (
            "en",
            [' "', "Un", "likely", ',"', " he", " said", "."],
            [' "Unlikely,"', " he", " said."],
        ),
        ("fr", [" Quoi", " ?"], [" Quoi ?"]),
        ("zh", [b"\xe4\xbd", b"\xa0", "好", "。", "OK", "ay"], ["你", "好。", "OKay"]),
    ],
)
def test_tokens_join_into_words(language, pieces, words):
    tokens = [
        AlignedToken(piece if isinstance(piece, bytes) else piece.encode(), at, at + 1, 0.5)
        for at, piece in enumerate(pieces)
    ]
    assert [word.text for word in timed_words(tokens, language)] == words


def test_a_script_is_found_again_after_a_cut():
    words = ["".join(one) for one in np.random.default_rng(0).choice(list("abcdefgh"), (3000, 6))]
    script = Script(" ".join(words))
    script.advance(", ".join(words[1000:1050]).title())
    assert script.ahead().startswith(f" {words[1050]} {words[1051]}")
    script.advance(
        "Something that the script does not have at all, and that is said at some length."
    )
    assert script.ahead().startswith(f" {words[1050]} {words[1051]}")


def transcript_of(*cues):
    window = {"window_start": 0, "temperature": 0, "no_speech_probability": 0}
    window |= {"compression_ratio": 1, "mean_logprob": None, "token_ids": [1]}
    segments = [
        TimedSegment(text=text, start=start, end=end, words=words or None, **window)
        for text, start, end, *words in cues
    ]
    text = "".join(segment.text for segment in segments).strip()
    heard = {"language": "de", "language_probability": None, "duration": 9.0}
    return Transcript(text=text, token_ids=[1], segments=segments, stats=TranscriptStats(), **heard)


TWO = transcript_of((" Grüß Gott.", 0, 1.5), (" ", 2, 3), (" Bis\n\nbald.", 3661.25, 3661.25))


def test_the_formats():
    assert TWO.formatted("text") == "Grüß Gott.\nBis bald.\n"
    assert TWO.formatted("srt") == (
        "1\n00:00:00,000 --> 00:00:01,500\nGrüß Gott.\n\n"
        "2\n01:01:01,250 --> 01:01:01,270\nBis bald.\n\n"
    )
    assert TWO.formatted("vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nGrüß Gott.\n\n"
        "01:01:01.250 --> 01:01:01.270\nBis bald.\n\n"
    )
    assert json.loads(TWO.formatted("json", "\udcff.wav").encode())["file"] == "\udcff.wav"
    with pytest.raises(HeadlongError, match="Unknown format"):
        TWO.formatted("doc")


def test_text_stays_text_in_subtitles():
    text = r"<i>a</i> {\an8} & \N 00:00:01,000 --> 00:00:02,000"
    transcript = transcript_of((text, 0, 1))
    (cue,) = pysubs2.SSAFile.from_string(transcript.formatted("srt").replace("{", "("), "srt")
    assert cue.plaintext.replace("\N{WORD JOINER}", "").split() == text.replace("{", "(").split()
    assert "{\\" not in transcript.formatted("srt")
    assert r"&lt;i&gt;a&lt;/i&gt; {\an8} &amp; \N 00:00:01,000 --&gt;" in transcript.formatted(
        "vtt"
    )


def test_timed_words_make_cues_that_can_be_read():
    text = " When the rain had stopped at last, " + "we all went on and on and on " * 4 + "home."
    words = [
        TimedWord(text=f" {word}", start=at / 2, end=at / 2 + 0.4, probability=1)
        for at, word in enumerate(text.split())
    ]
    cues = pysubs2.SSAFile.from_string(transcript_of((text, 0, 20, *words)).formatted("srt"))
    assert " ".join(cue.plaintext for cue in cues).split() == text.split()
    assert (cues[0].plaintext, cues[0].end) == ("When the rain had stopped at last,", 3400)
    assert max(cue.duration for cue in cues) <= 7000


def test_text_without_spaces_is_cut_too():
    words = [TimedWord(text="好", start=at / 10, end=at / 10, probability=1) for at in range(56)]
    cues = pysubs2.SSAFile.from_string(transcript_of(("好" * 56, 0, 6, *words)).formatted("srt"))
    assert [len(cue.text) for cue in cues] == [28, 28]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", ["text", "srt", "vtt", "json"])
def test_every_format_is_a_prediction(tmp_path, kind, encoding):
    path = tmp_path / f"a.{kind}"
    path.write_text(TWO.formatted(kind), encoding, newline="\r\n")
    assert read_prediction(str(path), None).split() == ["Grüß", "Gott.", "Bis", "bald."]


def test_a_stored_transcript_opens(tmp_path):
    path = Path(__file__).parents[1] / "stored" / "transcript-1.json"
    assert read_prediction(str(path), None) == "Thank you very much for your attention."
    later = tmp_path / "a.json"
    for stored, message in [
        (json.loads(path.read_text()) | {"format_version": 2}, "upgrade"),
        ([], "text"),
    ]:
        later.write_text(json.dumps(stored))
        with pytest.raises(HeadlongError, match=message):
            read_prediction(str(later), None)
