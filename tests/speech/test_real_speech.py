"""Real Whispers, on speech that eSpeak NG synthesises."""

import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from spoken import GERMAN, SENTENCES, WHISPER, pause, reference_ids, save_audio, say, talk, words_of

from headlong import HeadlongWarning
from headlong.speech.audio import SAMPLE_RATE

SENTENCE = SENTENCES[0]


@pytest.fixture
def whisper(real):
    return real(WHISPER)


@pytest.fixture(scope="module")
def reference():
    kind = transformers.WhisperForConditionalGeneration
    return functools.cache(lambda name: kind.from_pretrained(name, dtype=torch.float32))


@pytest.mark.parametrize(
    ("name", "seconds", "options"),
    [
        (WHISPER, 130, {}),
        (WHISPER, 1, {"num_beams": 5}),
        ("openai/whisper-tiny.en", 1, {}),
        ("openai/whisper-base", 1, {}),
    ],
)
def test_the_ids_are_those_of_transformers(real, reference, name, seconds, options):
    samples = talk(seconds)
    expected = reference_ids(reference(name), samples, **options)
    assert real(name).transcribe(samples, **options).token_ids == expected


def test_an_initial_prompt_is_that_of_transformers(whisper, reference):
    text, samples = "Good weather, nice weather.", say("The weather is very nice today.")
    ids = transformers.AutoTokenizer.from_pretrained(WHISPER).get_prompt_ids(text, "pt")
    expected = reference_ids(reference(WHISPER), samples, prompt_ids=ids)
    assert whisper.transcribe(samples, initial_prompt=text).token_ids == expected
    assert whisper.transcribe(samples).token_ids != expected


def test_each_source_of_drafts_saves_passes(real):
    base, samples = real("openai/whisper-base"), talk(1)
    plain = base.transcribe(samples, draft="none")
    for options in (
        {"draft": "model:model=int4"},
        {"draft": f"model:model={WHISPER}"},
        {"draft": "copy", "prediction": plain},
    ):
        drafted = base.transcribe(samples, **options)
        assert drafted.segments == plain.segments
        assert drafted.stats.passes < 0.6 * plain.stats.passes, options


def test_a_script_is_followed_from_window_to_window(whisper):
    plain = whisper.transcribe(samples := talk(70), draft="none")
    drafted = whisper.transcribe(samples, draft="auto:model=none", prediction=plain.text)
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.accepted_prediction_tokens > 0.5 * len(plain.token_ids)


def test_a_language_is_detected_and_translated(real):
    base, samples = real("openai/whisper-base"), say(*GERMAN)
    transcript = base.transcribe(np.r_[pause(35), samples])
    assert (transcript.language, words_of(transcript.text)[:2]) == ("de", ["ich", "habe"])
    assert words_of(base.transcribe(samples, task="translate").text)[:2] == ["i", "have"]


def test_words_are_timed_where_they_are_spoken(whisper):
    first, second = say(SENTENCES[0]), say(SENTENCES[2])
    transcript = whisper.transcribe(np.r_[first, pause(1), second], word_timestamps=True)
    words = [word for segment in transcript.segments for word in segment.words]
    assert "".join(word.text for word in words).strip() == transcript.text
    times = [time for word in words for time in (word.start, word.end)]
    assert times == sorted(times)
    by_text, gap = {words_of(word.text)[0]: word for word in words}, len(first) / SAMPLE_RATE
    assert gap - 0.8 < by_text["attention"].end < gap + 0.2
    assert gap + 1.2 < by_text["remember"].start < gap + 1.7


@pytest.mark.parametrize(
    ("name", "codec", "settings"),
    [
        ("a.wav", "pcm_u8", {"rate": 8000}),
        ("a.mp3", "libmp3lame", {"rate": 44100, "gains": (0, 1)}),
        ("a.flac", "flac", {"rate": 96000, "gains": (1, -1)}),
        ("a.ogg", "libopus", {"rate": 48000}),
        ("a.mp4", "aac", {"rate": 48000, "gains": (0, 0, 1, 0, 0, 0), "video": True}),
    ],
)
def test_files_as_people_have_them(whisper, tmp_path, name, codec, settings):
    path = save_audio(tmp_path / name, say(SENTENCE), codec, **settings)
    assert words_of(whisper.transcribe(path).text) == words_of(SENTENCE)


def test_a_clip_of_less_than_a_second(whisper):
    clip = say("Hello.")[: round(0.7 * SAMPLE_RATE)]
    assert words_of(whisper.transcribe(clip, "en").text) == ["hello"]


def test_a_truncated_file_gives_the_words_that_it_has(whisper, tmp_path):
    path = save_audio(tmp_path / "a.flac", talk(1), "flac")
    whole = words_of(whisper.transcribe(path).text)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.warns(HeadlongWarning, match="cut short"):
        assert words_of(whisper.transcribe(path).text)[:8] == whole[:8]


def test_silence_gives_no_text(whisper):
    hiss = np.random.default_rng(0).normal(0, 0.01, 10 * SAMPLE_RATE)
    assert whisper.transcribe(pause(5), no_speech_threshold=1).text
    for silence in (pause(0.001), pause(5), pause(70), hiss):
        transcript = whisper.transcribe(silence)
        assert (transcript.text, transcript.segments, transcript.language) == ("", [], None)
    ending = np.r_[say(SENTENCE), np.tile(hiss, 7) / 10]
    assert words_of(whisper.transcribe(ending).text) == words_of(SENTENCE)


def test_sound_that_is_taken_for_silence_has_a_warning(whisper):
    mumble = say("Guten Morgen, wie geht es Ihnen heute?", "de+f4")
    with pytest.warns(HeadlongWarning, match="hears no speech is left out, first at 0 s"):
        assert not whisper.transcribe(mumble).text
    assert whisper.transcribe(mumble, no_speech_threshold=1).text


@pytest.mark.parametrize("seconds", [8, 25, 29.5, 59.7])
def test_speech_after_a_long_silence_keeps_its_words_and_its_time(whisper, seconds):
    (segment,) = whisper.transcribe(np.r_[pause(seconds), say(SENTENCE)]).segments
    assert words_of(segment.text) == words_of(SENTENCE)
    assert seconds - 0.7 < segment.start <= seconds + 0.1


@pytest.mark.filterwarnings("ignore::headlong.HeadlongWarning")
def test_a_ringing_telephone_does_not_settle_the_language(whisper):
    times = np.arange(30 * SAMPLE_RATE) / SAMPLE_RATE
    ringing = (np.sin(2764 * times) + np.sin(3016 * times)) * (times % 1 < 0.4) / 5
    samples = np.r_[ringing, say(*GERMAN)]
    assert whisper.transcribe(samples, no_speech_threshold=0.99).language == "de"
    assert whisper.transcribe(samples, no_speech_threshold=1).language != "de"


def test_text_that_the_token_limit_cuts_off_has_a_warning(whisper):
    with pytest.warns(HeadlongWarning, match="token limit has cut"):
        assert whisper.transcribe(say(SENTENCE), max_new_tokens=3).text == "Thank you"


def test_it_needs_no_pytorch(tmp_path):
    path = save_audio(tmp_path / "a.wav", say(SENTENCE), "pcm_s16le")
    program = (
        "import sys; sys.modules['torch'] = None; import headlong; "
        f"print(headlong.load({WHISPER!r}).transcribe(sys.argv[1]).text)"
    )
    said = subprocess.run([sys.executable, "-c", program, path], capture_output=True, check=True)
    assert words_of(said.stdout.decode()) == words_of(SENTENCE)
