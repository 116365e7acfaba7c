"""A tiny Whisper with random weights, which wanders through all of the timestamps' rules."""

import dataclasses
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import spoken
import torch
import transformers
from spoken import babble, pause, reference_features, reference_ids, reference_segments
from support import scheduler_of

import headlong
from headlong import HeadlongError, HeadlongWarning
from headlong.backends.audio import AudioEncoder
from headlong.speech import quality

pytestmark = pytest.mark.filterwarnings("ignore:.*(repeats itself|token limit)")
# Random weights write nonsense at any speed, which must not be taken for an invention.
RAW = {"no_speech_threshold": 1, "max_new_tokens": 24}
LONG, SHORT = babble(7.3), babble(1.5, 1)


@pytest.fixture(scope="module")
def model(whisper_folder):
    return headlong.load(whisper_folder)


@pytest.fixture(scope="module")
def reference(whisper_folder):
    return transformers.WhisperForConditionalGeneration.from_pretrained(whisper_folder)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"language": "de", "task": "translate"},
        {"num_beams": 3},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
    ],
)
def test_the_ids_are_those_of_transformers(model, reference, seed, options):
    samples = babble(6.1 + seed, seed)
    transcript = model.transcribe(samples, **RAW, **options)
    assert transcript.token_ids == reference_ids(reference, samples, max_new_tokens=24, **options)
    assert transcript.stats.windows > 3


def test_the_segments_have_the_times_of_transformers(model, reference):
    theirs = reference_segments(reference, LONG, max_new_tokens=24)
    times = [min(round(float(one[end]), 2), 7.3) for one in theirs for end in ("start", "end")]
    ours = model.transcribe(LONG, **RAW).segments
    assert [time for one in ours for time in (one.start, one.end)] == times


def test_a_clip_without_timestamps(model, reference):
    # Unlike a trained model, it would write them all the same.
    first = reference.generation_config.no_timestamps_token_id
    banned = {"suppress_tokens": list(range(first, reference.config.vocab_size))}
    expected = reference_ids(reference, SHORT, return_timestamps=False, max_new_tokens=24, **banned)
    assert model.transcribe(SHORT, timestamps=False, **RAW, **banned).token_ids == expected
    with pytest.raises(HeadlongError, match="more than 2 s, so it needs timestamps"):
        model.transcribe(LONG, timestamps=False)


def test_earlier_text_is_shown_as_in_transformers(model, reference):
    expected = reference_ids(reference, LONG, max_new_tokens=24, condition_on_prev_tokens=True)
    assert model.transcribe(LONG, condition_on_previous_text=True, **RAW).token_ids == expected
    assert model.transcribe(LONG, **RAW).token_ids != expected


def test_the_language_and_silence_are_read_after_the_start_token(model, reference):
    settings, features = reference.generation_config, reference_features(reference.config, SHORT)
    start = torch.tensor([[settings.decoder_start_token_id]])
    with torch.no_grad():
        logits = reference(features.input_features, decoder_input_ids=start).logits[0, 0]
    chances = logits[[settings.lang_to_id[f"<|{one}|>"] for one in spoken.LANGUAGES]].softmax(0)
    transcript = model.transcribe(SHORT, **RAW)
    assert transcript.language == spoken.LANGUAGES[chances.argmax()]
    assert transcript.language_probability == pytest.approx(chances.max().item(), rel=1e-3)
    silence = logits.softmax(0)[settings.no_timestamps_token_id - 1].item()
    assert transcript.segments[0].no_speech_probability == pytest.approx(silence, rel=1e-3)


def heard(transcript):
    return dataclasses.replace(transcript, stats=None)


DRAFTS = [
    *("auto", "model:model=int4", "model:model=int8", "model:model=exit-1", "dyspec", "svip"),
    *("copy", "iad", "recycle", "suffix", "anpd", "graft", "staged", "pj", "lookahead", "bandit"),
]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 3}])
@pytest.mark.parametrize("draft", DRAFTS)
def test_no_drafter_changes_a_bit(model, draft, sampling):
    options = RAW | sampling | {"mean_logprobs": True, "word_timestamps": True}
    plain = model.transcribe(LONG, draft="none", **options)
    drafted = model.transcribe(LONG, draft=draft, prediction=plain, **options)
    assert heard(drafted) == heard(plain)
    assert scheduler_of(model).slots.in_use == 0


@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("beams", [1, 3])
def test_the_copy_drafts_under_the_rules(whisper_folder, precision, beams):
    model, options = headlong.load(whisper_folder, precision=precision), RAW | {"num_beams": beams}
    plain = model.transcribe(LONG, draft="none", **options)
    drafted = model.transcribe(LONG, draft="model:model=int4,length=3", **options)
    assert heard(drafted) == heard(plain)
    assert drafted.stats.accepted > 0


def test_a_distilled_model_takes_the_targets_hidden_states(whisper_folder, tmp_path, monkeypatch):
    encodings, encode = [], AudioEncoder.encode
    monkeypatch.setattr(AudioEncoder, "encode", lambda *a: encodings.append(a[0]) or encode(*a))
    model = headlong.load(whisper_folder)
    plain = model.transcribe(LONG, draft="none", **RAW)
    distilled = spoken.save_whisper(tmp_path / "distilled", 0, whisper_folder, decoder_layers=1)
    smaller = spoken.save_whisper(tmp_path / "smaller", 1, d_model=30)
    for folder, encoders in {distilled: 1, whisper_folder: 1, smaller: 2}.items():
        encodings.clear()
        drafted = model.transcribe(LONG, draft=f"model:model={folder},length=3", **RAW)
        assert heard(drafted) == heard(plain)
        assert (len(set(encodings)), drafted.stats.drafted > 0) == (encoders, True)
        if folder == whisper_folder:
            assert drafted.stats.accepted == drafted.stats.drafted


def test_a_draft_model_must_hear_the_same_features(model, tmp_path, checkpoint):
    with pytest.raises(HeadlongError, match="32 mel bins"):
        model.transcribe(SHORT, draft=str(spoken.save_whisper(tmp_path, num_mel_bins=48)))
    with pytest.raises(HeadlongError, match="Choose a Whisper"):
        model.transcribe(SHORT, draft=str(checkpoint()))


def test_threads_share_passes_and_change_nothing(model):
    clips = [babble(2 + seed, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda clip: heard(model.transcribe(clip, **RAW)), clips))
    assert together == [heard(model.transcribe(clip, **RAW)) for clip in clips]


def test_the_fallback_samples_hotter_until_the_last(model):
    transcript = model.transcribe(SHORT, temperature_fallback=True, seed=0, **RAW)
    assert {one.temperature for one in transcript.segments} == {1.0}
    assert {one.temperature for one in model.transcribe(SHORT, **RAW).segments} == {0.0}


def test_progress_rises_to_the_duration(model):
    told = []
    model.transcribe(LONG, progress=lambda *pair: told.append(pair), **RAW)
    assert told == sorted(set(told))
    assert (len(told) > 3, told[-1]) == (True, (7.3, 7.3))


def test_an_interrupt_leaves_the_model_as_it_was(model):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = heard(model.transcribe(LONG, **RAW))
    with pytest.raises(KeyboardInterrupt):
        model.transcribe(LONG, progress=interrupt, **RAW)
    assert (heard(model.transcribe(LONG, **RAW)), scheduler_of(model).slots.in_use) == (before, 0)


def test_memory_does_not_grow_with_the_recording(model, tmp_path):
    peaks = []
    for minutes in (4, 16):
        path = spoken.save_audio(tmp_path / "a.flac", np.r_[SHORT, pause(60 * minutes)], "flac")
        tracemalloc.start()
        assert model.transcribe(path, max_new_tokens=4).duration > 60 * minutes
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_only_a_remainder_with_too_many_tokens_is_dropped(model, monkeypatch):
    monkeypatch.setattr(quality, "first_syllable", lambda _: 0)
    options = {"no_speech_threshold": 0.99, "max_new_tokens": 24}
    clips = [babble(1.9, seed) for seed in range(6)]
    kept = [model.transcribe(clip, **options).segments for clip in clips]
    monkeypatch.setattr(quality, "max_tokens", lambda _: 2)
    firsts = [[one for one in segments if one.window_start == 0] for segments in kept]
    assert [model.transcribe(clip, **options).segments for clip in clips] == firsts != kept


def test_a_prompt_is_text_and_its_end_is_kept(model):
    with pytest.warns(HeadlongWarning, match="last 31 tokens"):
        long = model.transcribe(SHORT, initial_prompt="two " * 99 + "<|de|>" * 9, **RAW)
    with pytest.warns(HeadlongWarning, match="last 31 tokens"):
        assert heard(model.transcribe(SHORT, initial_prompt="<|de|>" * 9, **RAW)) == heard(long)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "Japanese"}, "lacks the language 'Japanese'. It has: de, en, fr"),
        ({"task": "summarise"}, "Unknown task"),
        ({"stop": "a"}, "stop does not apply to speech"),
        ({"beam_size": 2}, "Unknown option 'beam_size'"),
        ({"no_speech_threshold": 2}, "no_speech_threshold"),
        ({"progress": True}, "progress must be"),
        ({"suppress_tokens": [10**6]}, "suppress_tokens"),
    ],
)
def test_bad_options_are_refused_before_the_audio_is_read(model, options, message):
    with pytest.raises(HeadlongError, match=message):
        model.transcribe("missing.wav", **options)


@pytest.mark.parametrize("name", ["German", "DE", "de-AT", "deu", "<|de|>"])
def test_a_language_has_many_names(model, name):
    transcript = model.transcribe(SHORT, name, **RAW)
    assert (transcript.language, transcript.language_probability) == ("de", None)


def test_each_kind_of_model_refuses_the_others_input(model, llama, whisper_folder):
    with pytest.raises(HeadlongError, match="takes no audio"):
        llama.transcribe(SHORT)
    for call in (
        lambda: model.generate("a"),
        lambda: model.generate([3, 4]),
        lambda: list(model.stream("a")),
        lambda: model.score("a", "b"),
        lambda: model.edit("The cat sit on the mat.", "Fix it"),
        lambda: model.translate("The cat sat on the mat.", target_language="de"),
    ):
        with pytest.raises(HeadlongError, match="takes audio"):
            call()
    with pytest.raises(HeadlongError, match="only on the native and Triton"):
        headlong.load(whisper_folder, backend="torch")
