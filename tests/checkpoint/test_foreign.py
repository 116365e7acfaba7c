"""What cannot run is refused in words that name it."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from support import answer_of

import headlong
from headlong import HeadlongError, HeadlongWarning
from headlong.checkpoint import foreign

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"


def alter(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def refusal(*arguments, **keywords):
    with pytest.raises(HeadlongError) as caught:
        headlong.load(*arguments, **keywords)
    return str(caught.value)


@pytest.mark.parametrize(
    ("files", "has_config", "words"),
    [
        ("onnx/model_q4.onnx", True, "an ONNX model"),
        ("openvino_model.xml openvino_model.bin", True, "an OpenVINO model"),
        ("model.bin shared_vocabulary.json", True, "a CTranslate2 model"),
        ("output-00001-of-00002.safetensors", True, "ExLlama"),
        ("gptq_model-4bit-128g.safetensors", True, "GPTQ"),
        ("weights.npz", True, "MLX"),
        ("tf_model.h5", True, "TensorFlow"),
        ("consolidated.safetensors params.json", False, "Mistral's or Meta's own"),
        ("model_index.json unet/config.json", False, "for diffusers"),
        ("ggml-model-q4_0.bin", False, "in GGML"),
        ("checkpoint-500/adapter_config.json", False, "one of its checkpoint folders"),
    ],
)
def test_a_folder_in_another_format(folder, files, has_config, words):
    (folder / "model.safetensors").unlink()
    if not has_config:
        (folder / "config.json").unlink()
    for name in files.split():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    assert words in refusal(folder)


def test_other_formats_beside_the_usual_one_do_not_matter(folder, llama):
    for name in ("model.onnx", "consolidated.safetensors", "pytorch_model.bin"):
        (folder / name).write_text(POINTER)
    expected = answer_of(llama.generate("a", max_new_tokens=3))
    assert answer_of(headlong.load(folder).generate("a", max_new_tokens=3)) == expected
    alter(folder, hidden_size=55)
    assert "calls for" in refusal(folder)


def quantized(method, **more):
    return {"quantization_config": {"quant_method": method, **more}}


def saved_as(model_type, name):
    return {"model_type": model_type, "architectures": [name]}


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (quantized("gptq", bits=4), "quantized with GPTQ"),
        (quantized("awq", bits=4), "quantized with AWQ"),
        (quantized(None, load_in_8bit=True), "quantized with bitsandbytes"),
        (quantized("compressed-tensors"), "quantized with compressed-tensors"),
        (quantized("exl2", bits=4.25), "ExLlama"),
        (quantized("modelopt"), "ModelOpt"),
        (quantized("unheard-of"), "quantized with 'unheard-of'"),
        (quantized(None, bits=4) | {"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        (saved_as("llama", "LlamaForSequenceClassification"), "a classification model"),
        (saved_as("roberta", "RobertaForTokenClassification"), "a classification model"),
        (saved_as("bert", "BertModel"), "an embedding model"),
        (saved_as("t5", "T5EncoderModel"), "an embedding model"),
        (saved_as("speech_to_text", "Speech2TextForConditionalGeneration"), "a speech or audio"),
        (saved_as("wav2vec2", "Wav2Vec2ForCTC"), "a speech or audio model"),
        (saved_as("clip", "CLIPModel"), "a vision model"),
        (saved_as("resnet", "ResNetForImageClassification"), "a vision model"),
        (saved_as("llava", "LlavaForConditionalGeneration") | {"vision_config": {}}, "for images"),
        (saved_as("llama", "LlamaForCausalLMEagle3"), "a published drafter"),
        ({"draft_vocab_size": 32000}, "a published drafter"),
        ({"_diffusers_version": "0.30.0", "model_type": None}, "for diffusers"),
    ],
)
def test_the_config_tells_before_any_weights_are_read(folder, values, words, monkeypatch):
    monkeypatch.setattr(foreign, "find_spec", lambda package: None)
    (folder / "model.safetensors").write_text("not read")
    alter(folder, **values)
    assert words in refusal(folder)


def test_the_first_eagle_is_known_by_its_name_also_as_a_draft(folder, llama):
    alter(folder, num_hidden_layers=1)
    eagle = shutil.move(folder, folder.with_name("EAGLE-tiny"))
    with pytest.raises(HeadlongError, match="a published drafter"):
        llama.generate("a", draft=str(eagle))


def test_a_decoder_for_embeddings(folder):
    alter(folder, architectures=["LlamaModel"])
    (folder / "modules.json").write_text("[]")
    assert "is an embedding model" in refusal(folder)


def test_a_classifier_that_can_still_write_does_so_with_a_warning(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("gpt2"), tmp_path / "model")
    alter(folder, architectures=["GPT2ForSequenceClassification"])
    with pytest.warns(HeadlongWarning, match="a classification model"):
        assert headlong.load(folder).backend == "native"


def test_fp8_still_runs_on_the_torch_back_end(folder):
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.ones(1, 1)
    safetensors.torch.save_file(tensors, path)
    alter(folder, **quantized("fp8", weight_block_size=[128, 128]))
    with pytest.warns(HeadlongWarning, match="quantized with 'fp8'.*torch back end"):
        assert len(headlong.load(folder).generate("a", max_new_tokens=2).token_ids) == 2
    path.write_text("damaged")
    assert "is quantized with FP8" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("model.safetensors", "weights alone. Name the folder"),
        ("last.pt", "a file of PyTorch's"),
        ("llama-7b.ggmlv3.q4_0.bin", "in GGML"),
        ("model.ggml", "in GGML"),
        ("model.onnx", "an ONNX model"),
        ("adapter_model.safetensors", "a LoRA adapter. Name its folder"),
        ("model.tar.gz", "an archive"),
        ("config.json", "a file, and not in GGUF"),
    ],
)
def test_a_lone_file(tmp_path, name, words):
    (tmp_path / name).write_text("something")
    assert words in refusal(tmp_path / name)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_clone_without_git_lfs(folder, name):
    (folder / name).write_text(POINTER)
    assert f"{folder / name} is a Git LFS pointer" in refusal(folder)
    (lone := folder.with_name("model.bin")).write_text(POINTER)
    assert "Git LFS pointer" in refusal(lone)


@pytest.mark.parametrize(
    ("url", "ending"),
    [
        ("https://huggingface.co/some/one", "hub: some/one"),
        ("huggingface.co/some/one/tree/main", "hub: some/one"),
        ("https://hf.co/some/one/tree/v2", "hub: some/one, with the revision v2"),
        ("https://huggingface.co/a/b/resolve/main/b.Q8_0.gguf?download=true", "a/b:b.Q8_0.gguf"),
        ("https://ollama.com/library/qwen3:4b", "load ollama:qwen3:4b"),
        ("s3://bucket/model", "its folder or its GGUF file."),
    ],
)
def test_a_url(url, ending):
    assert refusal(url).endswith(ending)
