"""Audio for the tests, and a tiny Whisper with random weights and a window of two seconds."""

import functools
import subprocess

import av
import numpy as np
import tiny
import torch
import transformers

from headlong.speech.audio import SAMPLE_RATE, blocks_of

WHISPER = "openai/whisper-tiny"
SENTENCES = [
    "Thank you very much for your attention.",
    "My brother works in a small office near the station.",
    "Please remember to bring your passport.",
    "We are going to the market on Saturday morning.",
    "The children played in the garden until dinner.",
    "She opened the window and looked at the mountains.",
]
GERMAN = "Ich habe eine Frage, und ich möchte eine Antwort.", "de+f5"
POSITIONS, MEL_BINS, LANGUAGES = 100, 32, ("en", "de", "fr")
_SPECIAL = [
    *("endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "startoflm"),
    *("startofprev", "nospeech", "notimestamps"),
]


@functools.cache
def say(text, voice="en-us"):
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    wave = subprocess.run(command, capture_output=True, check=True).stdout
    # A piped WAV file declares no true length.
    return np.concatenate(list(blocks_of(wave, None, lambda _: None)))


def pause(seconds):
    return np.zeros(round(seconds * SAMPLE_RATE), np.float32)


def talk(seconds):
    """The sentences in ever other orders, for a little more than so long."""
    rng, parts = np.random.default_rng(0), []
    while sum(map(len, parts)) < seconds * SAMPLE_RATE:
        for at in rng.permutation(len(SENTENCES)):
            parts += [say(SENTENCES[at]), pause(rng.uniform(0.1, 0.8))]
    return np.concatenate(parts)


def babble(seconds, seed=0):
    """Bursts of tones, which rise and fall as syllables do."""
    rng, times = np.random.default_rng(seed), np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    pitches = rng.uniform(100, 3000, round(seconds * 4) + 2)[(times * 4).astype(int)]
    tones = np.sin(2 * np.pi * pitches * times) * np.sin(4 * np.pi * times) ** 4
    return (0.3 * tones + rng.normal(0, 1e-3, len(times))).astype(np.float32)


def words_of(text):
    return "".join(one for one in text.lower() if one.isalnum() or one.isspace()).split()


def save_audio(path, samples, codec, rate=SAMPLE_RATE, gains=(1,), video=False, delay=0):
    """With a channel for each gain. The sound starts `delay` seconds after the picture."""
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(gains)]
    frame = av.AudioFrame.from_ndarray(np.outer(gains, samples).astype("f"), "fltp", layout)
    frame.sample_rate, frame.pts = SAMPLE_RATE, delay * SAMPLE_RATE
    with av.open(str(path), "w") as container:
        picture = container.add_stream("mpeg4", 5, width=32, height=32) if video else None
        sound = codec and container.add_stream(codec, rate, layout=layout)
        if picture:
            black = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
            container.mux([*picture.encode(black), *picture.encode(None)])
        if sound:
            container.mux([*sound.encode(frame), *sound.encode(None)])
    return path


def save_whisper(folder, seed=0, encoder_of=None, **settings):
    """With `encoder_of`, a folder, it has that model's encoder, as a distilled Whisper does."""
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_tokens([f"<|{name}|>" for name in _SPECIAL], special_tokens=True)
    tokenizer.add_tokens([f"<|{at / 50:.2f}|>" for at in range(POSITIONS + 1)])
    ids = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in _SPECIAL}
    tokens = {
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], ids["endoftext"]),
        "decoder_start_token_id": ids["startoftranscript"],
    }
    sizes = {"d_model": 42, "encoder_layers": 2, "decoder_layers": 2, "num_mel_bins": MEL_BINS}
    sizes |= {"encoder_attention_heads": 3, "decoder_attention_heads": 3, "init_std": 0.25}
    sizes |= {"encoder_ffn_dim": 50, "decoder_ffn_dim": 70, "tie_word_embeddings": False}
    sizes |= {"max_source_positions": POSITIONS, "max_target_positions": 64}
    torch.manual_seed(seed)
    kind = transformers.WhisperForConditionalGeneration
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer), begin_suppress_tokens=None, **tokens, **sizes | settings
    )
    model = kind(config)
    with torch.no_grad():
        for tensor in model.parameters():
            if tensor.ndim == 1:
                tensor.add_(0.2 * torch.randn_like(tensor))
        model.proj_out.weight[ids["endoftext"]] *= 2
    if encoder_of:
        model.model.encoder = kind.from_pretrained(encoder_of).model.encoder
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        max_length=64,
        begin_suppress_tokens=[ids["endoftext"]],
        suppress_tokens=[0, 1, 7, *(ids[name] for name in _SPECIAL[1:-1])],
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in LANGUAGES},
        task_to_id={task: ids[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        prev_sot_token_id=ids["startofprev"],
        max_initial_timestamp_index=10,
        alignment_heads=[[1, 0], [1, 2]],
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def reference_features(config, samples):
    seconds = config.max_source_positions // 50
    extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins, chunk_length=seconds)
    whole = {"truncation": False, "padding": "longest"}
    return extractor(
        samples,
        sampling_rate=SAMPLE_RATE,
        return_tensors="pt",
        return_attention_mask=True,
        **(whole if len(samples) > seconds * SAMPLE_RATE else {}),
    )


def reference_segments(model, samples, **options):
    """Those of a model of transformers."""
    given = {"return_timestamps": True, "return_segments": True} | options
    if model.generation_config.is_multilingual:
        given.setdefault("task", "transcribe")
    return model.generate(**reference_features(model.config, samples), **given)["segments"][0]


def reference_ids(model, samples, **options):
    segments = reference_segments(model, samples, **options)
    return [token for segment in segments for token in segment["tokens"].tolist()]
