"""Each setting for generation gives transformers' tokens, or is refused by name."""

import json
import shutil

import pytest
import tiny
import transformers
from support import greedy_ids, request_for

import headlong
from headlong import HeadlongError, HeadlongWarning
from headlong.api import defaults

PROMPT = [5, 9, 77, 30, 8]


@pytest.fixture
def altered(checkpoint, tmp_path):
    def alter(kind, generation, **changes):
        """Without `generation`, there is no generation_config.json."""
        folder = shutil.copytree(checkpoint(kind), tmp_path / "model", dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        (folder / "generation_config.json").write_text(json.dumps(generation))
        if generation is None:
            (folder / "generation_config.json").unlink()
        return folder

    return alter


def assert_same_ids(folder, **loading):
    kind = tiny.model_class(transformers.AutoConfig.from_pretrained(folder))
    ids = headlong.load(folder, **loading).generate(PROMPT, max_new_tokens=12).token_ids
    assert ids == greedy_ids(kind.from_pretrained(folder), PROMPT, 12)
    return ids


@pytest.mark.parametrize(
    ("generation", "changes", "start"),
    [
        (None, {"decoder_start_token_id": None, "bos_token_id": 7}, 7),
        (None, {"decoder_start_token_id": 9, "bos_token_id": 7}, 9),
        ({"bos_token_id": 7}, {"decoder_start_token_id": 9}, 7),
        ({"bos_token_id": 7, "decoder_start_token_id": 8}, {"decoder_start_token_id": 9}, 8),
    ],
)
def test_the_start_token(altered, generation, changes, start):
    folder = altered("mbart", generation, **changes)
    assert request_for(headlong.load(folder), PROMPT).prompt == [start]
    assert_same_ids(folder)


def test_an_old_bart_that_forces_its_first_token(altered):
    folder = altered("bart", None, force_bos_token_to_be_generated=True, bos_token_id=7)
    assert assert_same_ids(folder)[0] == 7


def test_the_end_token(altered, llama):
    end = llama.generate(PROMPT, max_new_tokens=3).token_ids[-1]
    assert len(assert_same_ids(altered("llama", None, eos_token_id=end))) == 3
    assert len(assert_same_ids(altered("llama", {"pad_token_id": 0}, eos_token_id=end))) == 12
    with pytest.warns(HeadlongWarning, match="eos_token_id=9999"):
        assert len(assert_same_ids(altered("llama", {"eos_token_id": [9999, end]}))) == 3


def test_the_end_token_in_a_composite_model_s_text_config(checkpoint, tokenizer, tmp_path):
    text = json.loads((checkpoint("gemma3") / "config.json").read_text())
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=1
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    config.text_config.eos_token_id = greedy_ids(model, PROMPT, 1)[0]
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    assert len(assert_same_ids(tmp_path, backend="torch")) == 1


@pytest.mark.parametrize("in_config", [False, True])
@pytest.mark.parametrize(
    "setting",
    [
        {"begin_suppress_tokens": [5]},
        {"cache_implementation": "quantized"},
        {"exponential_decay_length_penalty": [2, 1.5]},
        {"guidance_scale": 2.0},
        {"num_beams": 1000},
        {"sequence_bias": [[[5], 2.0]]},
        {"stop_strings": [""]},
        {"token_healing": True},
        {"watermarking_config": {"bias": 2.0}},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_settings_that_would_change_every_answer(altered, setting, in_config):
    folder = altered("llama", None, **setting) if in_config else altered("llama", setting)
    with pytest.raises(HeadlongError, match=f"asks for {next(iter(setting))}="):
        headlong.load(folder)


@pytest.mark.parametrize(
    ("settings", "way_out"),
    [
        ({"typical_p": 0.5, "do_sample": True}, {"temperature": 0}),
        ({"top_h": 0.5, "do_sample": True}, {"temperature": 0}),
        ({"top_k": -1, "do_sample": True}, {"top_k": 5}),
        ({"num_beams": 2, "do_sample": True}, {"num_beams": 1}),
        ({"num_beam_groups": 2, "num_beams": 2}, {"num_beams": 1}),
        ({"penalty_alpha": 0.6}, {"temperature": 1}),
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_that_would_change_some_answers(altered, settings, way_out):
    model = headlong.load(altered("llama", settings))
    with pytest.raises(HeadlongError, match=f"asks for {next(iter(settings))}="):
        model.generate(PROMPT)
    assert len(model.generate(PROMPT, max_new_tokens=2, **way_out).token_ids) == 2


def test_the_penalties_for_the_input_are_the_checkpoint_s(altered):
    favour = {"decoder_start_token_id": 0, "encoder_repetition_penalty": 9.0}
    answers = [
        assert_same_ids(altered("t5-gated", favour | {"encoder_no_repeat_ngram_size": size}))
        for size in (0, 1)
    ]
    assert set(answers[0]) & set(PROMPT)
    assert not set(answers[1]) & set(PROMPT)


def test_every_setting_of_transformers_has_been_judged():
    judged = {*defaults._SAME_AS_OUR_OPTIONS, *defaults._TRANSLATED, *defaults._INERT}
    names = transformers.GenerationConfig().to_dict().keys() - judged - defaults._LACKING.keys()
    assert not [name for name in names if not name.startswith(defaults._INERT_PREFIXES)]
