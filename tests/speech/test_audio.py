"""From files and arrays to samples, and from those to features."""

import io
from contextlib import closing, suppress
from types import SimpleNamespace

import numpy as np
import pytest
from spoken import babble, pause, reference_features, save_audio, say

from headlong import HeadlongError
from headlong.speech.audio import SAMPLE_RATE, blocks_of
from headlong.speech.quality import first_syllable
from headlong.speech.spectrogram import Spectrogram

SOUND = babble(5)
TIMES = np.arange(10 * SAMPLE_RATE) / SAMPLE_RATE
HISS = np.random.default_rng(0).normal(size=len(TIMES))


def read(audio, sample_rate=None, warn=pytest.fail):
    return np.concatenate(list(blocks_of(audio, sample_rate, warn)))


def features_of(samples, bins=80, block=10**9):
    with closing(Spectrogram(bins, 3000)) as spectrogram:
        spectrogram.fill(np.split(samples.astype("f"), range(block, len(samples), block)))
        windows = [spectrogram.window(first) for first in range(0, spectrogram.frames + 1, 3000)]
        return np.concatenate(windows), spectrogram.frames


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize(("seconds", "block"), [(0.01, 7), (3.3, 333), (29.999, 9999), (71.3, 801)])
def test_the_features_are_those_of_transformers(bins, seconds, block):
    config = SimpleNamespace(num_mel_bins=bins, max_source_positions=1500)
    expected = reference_features(config, samples := babble(seconds)).input_features[0].numpy().T
    ours, _ = features_of(samples, bins, block)
    np.testing.assert_allclose(ours[: len(expected)], expected, atol=2e-4)
    assert not ours[len(expected) :].any()
    assert np.array_equal(ours, features_of(samples, bins)[0])


def test_every_way_to_give_a_recording(tmp_path):
    path = save_audio(tmp_path / "http:a b.wav", SOUND, "pcm_f32le")
    for given in (path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes())):
        assert np.array_equal(read(given), SOUND)
    both = np.stack([SOUND, SOUND])
    for given in (SOUND.tolist(), SOUND.astype("d"), both, both.T, (SOUND * 2**15).astype("h")):
        np.testing.assert_allclose(read(given), SOUND, atol=1e-4)


@pytest.mark.parametrize("rate", [8000, 22050, 48000])
def test_other_rates_give_the_same_tone(rate):
    tone = read(np.sin(2 * np.pi * 440 * np.arange(5 * rate) / rate), rate)
    expected = np.sin(2 * np.pi * 440 * TIMES[: 5 * SAMPLE_RATE])
    np.testing.assert_allclose(tone[99:-99], expected[99:-99], atol=0.01)


def test_sound_that_starts_after_the_picture_keeps_its_time(tmp_path):
    samples = read(save_audio(tmp_path / "a.mkv", SOUND, "pcm_f32le", video=True, delay=3))
    assert np.array_equal(samples, np.r_[pause(3), SOUND])


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        ([], "no samples"),
        ([0.0, np.nan], "a sample of nan"),
        (SOUND * 2**15, "between -1 and 1"),
        ([1, 2], "floats, int16 or int32"),
        (None, "a path, a file"),
        (np.zeros((80, 3000)), r"shape \(80, 3000\)"),
        (b"", "no audio or video file"),
        (b"Only some text.\n" * 99, "no audio"),
        (io.StringIO(), "mode 'rb'"),
        ("missing.wav", "Cannot read missing.wav: No such file"),
        (".", "Is a directory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_audio(audio, message):
    with pytest.raises(HeadlongError, match=message):
        read(audio)


def test_a_silent_film(tmp_path):
    with pytest.raises(HeadlongError, match=r"a\.mp4 has no audio"):
        read(save_audio(tmp_path / "a.mp4", SOUND, None, video=True))


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.wav", "pcm_s16le"), ("a.flac", "flac"), ("a.mp3", "libmp3lame"), ("a.mka", "flac")],
)
def test_half_a_file_is_read_with_a_warning(tmp_path, name, codec):
    content, warnings = save_audio(tmp_path / name, babble(20), codec).read_bytes(), []
    whole, half = read(content), read(content[: len(content) // 2], warn=warnings.append)
    assert 7 < len(half) / SAMPLE_RATE < 11
    assert np.array_equal(half[: 7 * SAMPLE_RATE], whole[: 7 * SAMPLE_RATE])
    # FFmpeg takes a WAV file's length from its size, since recorders leave the header unfinished.
    assert ["cut short" in one for one in warnings] == [True] * (name != "a.wav")


def test_an_open_file_is_read_whole_wherever_it_stands(tmp_path):
    path = save_audio(tmp_path / "a.m4a", babble(30), "aac")
    (written := io.BytesIO()).write(path.read_bytes())
    stream = SimpleNamespace(read=io.BytesIO(path.read_bytes()).read)
    assert np.array_equal(read(written), read(path))
    assert np.array_equal(read(stream), read(path))


def test_a_length_that_is_only_guessed_is_no_sign_of_damage(tmp_path):
    samples = read(save_audio(tmp_path / "a.aac", np.r_[pause(5), SOUND], "aac"))
    assert round(len(samples) / SAMPLE_RATE) == 10


def test_a_hole_keeps_its_length_and_has_a_warning(tmp_path):
    content, warnings = (
        bytearray(save_audio(tmp_path / "a.flac", babble(20), "flac").read_bytes()),
        [],
    )
    fifth = len(content) // 5
    content[2 * fifth : 3 * fifth] = bytes(fifth)
    assert round(len(read(bytes(content), warn=warnings.append)) / SAMPLE_RATE) == 20
    assert ["damaged" in one for one in warnings] == [True]


def test_flipped_bits_give_samples_or_an_error(tmp_path):
    clean, lengths = save_audio(tmp_path / "a.ts", SOUND, "mp2").read_bytes(), []
    for seed in range(60):
        content, rng = np.frombuffer(clean, np.uint8).copy(), np.random.default_rng(seed)
        # The third byte of a packet has the number of its stream.
        content[rng.integers(len(content) // 188, size=20) * 188 + 2] ^= 4
        with suppress(HeadlongError):
            lengths.append(len(read(content.tobytes(), warn=lambda _: None)))
    assert np.median(lengths) > len(SOUND) / 2


def test_half_an_mp4_lacks_its_index(tmp_path):
    content = save_audio(tmp_path / "a.m4a", SOUND, "aac").read_bytes()
    with pytest.raises(HeadlongError, match="cut short"):
        read(content[: len(content) // 2])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile other.mp3\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:5,\nother.mp3\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    save_audio(tmp_path / "other.mp3", SOUND, "libmp3lame")
    (tmp_path / name).write_text(text)
    for given in (name, text.encode()):
        with pytest.raises(HeadlongError, match="no audio"):
            read(given)


def has_syllables(samples):
    features, frames = features_of(samples)
    return first_syllable(features[:frames]) is not None


@pytest.mark.parametrize(
    "noise",
    [
        pause(3),
        np.round(HISS / 2) / 2**15,
        HISS / 100,
        np.sin(2 * np.pi * 50 * TIMES) / 50 + HISS / 10**4,
        np.sin(2 * np.pi * 440 * TIMES) / 3,
        HISS / 100 * (1.2 + np.sin(TIMES)),
        HISS / 1000 + 0.5 * (abs(TIMES - 3.123) < 0.002),
    ],
    ids=["zeros", "dither", "hiss", "hum", "tone", "swell", "click"],
)
def test_noise_has_no_syllables(noise):
    assert not has_syllables(noise)


def test_faint_and_short_speech_has_syllables():
    word = say("Yes.")
    noise = HISS[: len(word)] * word.std()
    for speech in (word / 1000, word + noise, word[:5000], np.r_[pause(29), word][:480000]):
        assert has_syllables(speech)
