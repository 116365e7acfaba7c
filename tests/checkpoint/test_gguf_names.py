"""Finding a GGUF model: on disk, on a mock hub, and in Ollama's store."""

import hashlib
import json

import huggingface_hub
import pytest
from gguf_files import changed, stored, stored_split
from mock_hub import go_offline, serving_hub
from support import request_for

import headlong
from headlong import HeadlongError, HeadlongWarning
from headlong.checkpoint.files import GgufFiles, locate, model_config
from headlong.checkpoint.gguf.choosing import choose
from headlong.checkpoint.gguf.ollama import STORE_VARIABLE

NAME = "someone/tiny-GGUF"
PUBLISHED = [
    "README.md",
    "imatrix.gguf",
    "mmproj-F16.gguf",
    "Model-4B-BF16.gguf",
    "Model-4B-F16.gguf",
    "Model-4B-IQ4_XS.gguf",
    "Model-4B-Q2_K.gguf",
    "Model-4B-Q2_K_L.gguf",
    "Model-4B-UD-Q4_K_XL.gguf",
    "model-4b.q4_k_m.gguf",
    "Q8_0/Model-4B-Q8_0-00001-of-00002.gguf",
    "Q8_0/Model-4B-Q8_0-00002-of-00002.gguf",
]


def type_of(model):
    return model_config(locate(model, None)).text("model_type")


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        (None, "model-4b.q4_k_m.gguf"),
        ("Q4_K_M", "model-4b.q4_k_m.gguf"),
        ("f16", "Model-4B-F16.gguf"),
        ("Q2_K", "Model-4B-Q2_K.gguf"),
        ("UD-Q4_K_XL", "Model-4B-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "Model-4B-UD-Q4_K_XL.gguf"),
        ("Q8_0", "Q8_0/Model-4B-Q8_0-00001-of-00002.gguf"),
        ("Model-4B-BF16.gguf", "Model-4B-BF16.gguf"),
    ],
)
def test_a_quantization_names_one_file(tag, chosen):
    assert choose(PUBLISHED, tag, NAME) == chosen


@pytest.mark.parametrize(
    ("names", "tag", "message"),
    [
        (
            PUBLISHED,
            "Q4",
            "no file for 'Q4'.*: BF16, F16, IQ4_XS, Q2_K, Q2_K_L, UD-Q4_K_XL, Q8_0, Q4_K_M",
        ),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], "Q8_0", "several files.*a-Q8_0.gguf, b-Q8_0.gguf"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], None, "several GGUF models"),
        (["a-Q8_0.gguf", "b-Q4_K_M.gguf"], None, "several GGUF models"),
        (["a-Q2_K.gguf", "a-F16.gguf"], None, "none of the usual.*F16, Q2_K"),
        (["mmproj-F16.gguf", "._a.gguf"], None, "no GGUF file"),
        (["a\x1b[2J.gguf", "b.gguf"], "c", r"'a\\x1b\[2J.gguf', b.gguf"),
    ],
)
def test_otherwise_the_choices_are_listed(names, tag, message):
    with pytest.raises(HeadlongError, match=message):
        choose(names, tag, NAME)


def test_a_folder_with_a_quantization_or_without(tmp_path):
    stored("qwen2", tmp_path, "tiny-F32.gguf")
    (tmp_path / "config.json").write_text("{}")
    assert type_of(tmp_path) == "qwen2"
    stored_split(tmp_path / "Q4_K_M")
    assert (type_of(tmp_path), type_of(f"{tmp_path}:f32")) == ("llama", "qwen2")


def test_a_checkpoint_comes_before_a_gguf_file_beside_it(folder):
    stored("qwen2", folder)
    assert not isinstance(locate(folder, None), GgufFiles)


def test_a_file_needs_no_suffix(tmp_path):
    assert type_of(stored("qwen2", tmp_path, "sha256-0")) == "qwen2"


def test_any_part_names_a_split_file_and_all_are_needed(tmp_path):
    first, second = stored_split(tmp_path)
    assert type_of(second) == "llama"
    for part, number in (first, 1), (second, 2):
        (alone := tmp_path / "alone.gguf").write_bytes(part.read_bytes())
        with pytest.raises(HeadlongError, match=f"is part {number} of 2"):
            locate(alone, None)
    second.unlink()
    with pytest.raises(HeadlongError, match=f"{second.name} is missing"):
        locate(first, None)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.gguf", "no file absent.gguf"),
        ("models/absent.gguf", "no file models/absent.gguf"),
        ("qwen3:4b", "write ollama:qwen3:4b"),
    ],
)
def test_a_mistaken_name_does_not_go_to_the_hub(hub, name, message):
    with pytest.raises(HeadlongError, match=message):
        locate(name, None)
    assert not hub.requests


@pytest.fixture
def hub(tmp_path, monkeypatch):
    stored_split(folder := tmp_path / "repository")
    stored("phi3", folder, "F32/tiny-F32.gguf")
    (folder / ".gitattributes").write_text("*.gguf filter=lfs\n")
    with serving_hub(NAME, folder, tmp_path / "cache", monkeypatch) as server:
        yield server


def answer_of(model):
    return headlong.load(model).generate("the cat", max_new_tokens=4).token_ids


@pytest.mark.parametrize("name", [NAME, f"{NAME}:Q4_K_M", f"hf.co/{NAME}:q4_k_m", "someone/tiny"])
def test_only_the_chosen_files_are_downloaded_and_only_once(hub, name, monkeypatch):
    expected = answer_of(hub.folder)
    assert answer_of(name) == expected
    assert sorted(hub.downloads) == [
        ".gitattributes",
        *sorted(p.name for p in hub.folder.glob("tiny-*")),
    ]
    hub.requests = []
    assert answer_of(name) == expected
    assert not hub.requests
    go_offline(monkeypatch)
    assert answer_of(name) == expected


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_the_config_and_the_shapes_need_no_download(hub, serves_ranges):
    hub.serves_ranges = serves_ranges
    remote, local = (locate(f"{where}:F32", None).gguf for where in (NAME, hub.folder))
    assert remote.config.values == local.config.values
    assert remote.config.section("rope_parameters").values["long_factor"] == [1.5, 4.0, 9.0]
    assert remote.tensors["model.embed_tokens.weight"].shape == (331, 24)
    assert hub.downloads == [".gitattributes"]


@pytest.mark.parametrize(
    "metadata", [{"general.architecture": "bloom"}, {"tokenizer.ggml.pre": "new"}]
)
def test_a_refusal_comes_before_the_download(hub, metadata):
    changed("qwen2", hub.folder, metadata)
    with pytest.raises(HeadlongError, match=r"'bloom'|'new'"):
        headlong.load(f"{NAME}:changed.gguf")
    assert hub.downloads == [".gitattributes"]


def test_a_config_json_without_weights_does_not_hide_the_files(hub):
    (hub.folder / "config.json").write_text(json.dumps({"model_type": "other"}))
    assert type_of(NAME) == "llama"


def test_a_checkpoint_may_have_gguf_in_its_name(hub, folder):
    hub.folder = folder
    assert answer_of(NAME) == answer_of(folder)


def test_an_absent_quantization_lists_the_others(hub):
    with pytest.raises(
        HeadlongError, match=f"no file for 'Q5_K_M'.*{NAME}:NAME, from: F32, Q4_K_M"
    ):
        locate(f"{NAME}:Q5_K_M", None)


def test_a_file_that_was_added_later_is_found(hub):
    locate(NAME, None)
    stored("qwen2", hub.folder, "tiny-F16.gguf")
    hub.commit = "3" * 40
    assert type_of(f"{NAME}:F16") == "qwen2"


def test_offline_the_cache_says_what_it_holds(hub, monkeypatch):
    headlong.load(f"{NAME}:F32")
    go_offline(monkeypatch)
    with pytest.raises(HeadlongError, match=r"not in the cache.*The cache holds F32"):
        locate(NAME, None)
    for name in "someone/other-GGUF:Q8_0", "someone/other-GGUF":
        with pytest.raises(HeadlongError, match=r"files of 'someone/other-GGUF'.*not in the cache"):
            locate(name, None)


def test_a_file_that_another_program_cached(hub, monkeypatch):
    huggingface_hub.hf_hub_download(NAME, "F32/tiny-F32.gguf")
    hub.requests = []
    assert type_of(f"{NAME}:F32") == "phi3"
    assert not hub.requests
    go_offline(monkeypatch)
    assert type_of(NAME) == "phi3"
    with pytest.raises(HeadlongError, match=r"cannot be reached.*from: F32"):
        locate(f"{NAME}:Q8_0", None)


class Store:
    def __init__(self, folder):
        self.folder = folder
        (folder / "blobs").mkdir(parents=True)

    def blob(self, content):
        if not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        digest = hashlib.sha256(content).hexdigest()
        (self.folder / "blobs" / f"sha256-{digest}").write_bytes(content)
        return {"digest": f"sha256:{digest}", "size": len(content)}

    def manifest(self, *paths, config=None, **others):
        contents = [*(("model", path.read_bytes()) for path in paths), *others.items()]
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", **self.blob(content)}
            for kind, content in contents
        ]
        return {"schemaVersion": 2, "config": self.blob(config or {}), "layers": layers}

    def add(self, manifest, path="manifests/registry.ollama.ai/library/tiny/latest"):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(json.dumps(manifest))


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv(STORE_VARIABLE, str(tmp_path / "store"))
    return Store(tmp_path / "store")


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("tiny", "manifests/registry.ollama.ai/library/tiny/latest"),
        ("Tiny:4B", "manifests/registry.ollama.ai/library/tiny/4b"),
        ("library/tiny:4b", "manifests-v2/ollama.com/library/tiny/4b"),
        ("someone/tiny:4b", "manifests-v2/ollama.com/someone/tiny/4b"),
        ("hf.co/someone/tiny-GGUF:Q4_K_M", "manifests/hf.co/someone/tiny-GGUF/Q4_K_M"),
        ("example.org:5000/a/tiny", "manifests-v2/example.org%3A5000/a/tiny/latest"),
    ],
)
def test_ollama_s_names(store, name, path, tmp_path):
    store.add(store.manifest(*stored_split(tmp_path), projector="for images"), path)
    assert type_of(f"ollama:{name}") == "llama"


def test_a_manifest_for_each_runner(store, tmp_path):
    own = store.blob(store.manifest(stored("qwen2", tmp_path))) | {"format": "gguf"}
    absent = [{"digest": f"sha256:{'0' * 64}", "format": kind} for kind in ("safetensors", "gguf")]
    store.add({"manifests": [*absent, own]})
    assert type_of("ollama:tiny") == "qwen2"


def test_a_modelfile_s_settings_apply(store, tmp_path):
    path = changed("qwen2", tmp_path, {"general.sampling.temp": 0.2, "general.sampling.top_p": 0.5})
    params = {"temperature": 0.7, "stop": ["<s>", "User:"], "num_predict": -1, "num_ctx": 4096}
    primer = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
    store.add(store.manifest(path, params=params, system="Be brief.", messages=primer))
    model, plain = headlong.load("ollama:tiny"), headlong.load(path)
    options = request_for(model, "the").options
    assert (options.temperature, options.top_p) == (0.7, 0.5)
    assert (options.stop, options.eos_token_id) == (("User:",), (1, 326, 0))
    user, other = {"role": "user", "content": "the"}, {"role": "system", "content": "Other."}
    brief = {"role": "system", "content": "Be brief."}
    assert request_for(model, "the").input == request_for(plain, [brief, *primer, user]).input
    assert (
        request_for(model, [other, user]).input == request_for(plain, [other, *primer, user]).input
    )
    assert plain.generate("a", max_new_tokens=2, draft="ollama:tiny").token_ids


def test_a_parameter_that_is_not_applied_is_named(store, tmp_path):
    store.add(store.manifest(stored("qwen2", tmp_path), params={"typical_p": 0.5}))
    with pytest.warns(HeadlongWarning, match=r"typical_p=0\.5"):
        headlong.load("ollama:tiny")


@pytest.mark.parametrize(
    "more", [{"template": "[INST] {{ .Prompt }} [/INST]"}, {"config": {"renderer": "qwen3-coder"}}]
)
def test_a_template_that_only_ollama_runs_is_never_skipped(store, more, tmp_path):
    path = changed("qwen2", tmp_path, {"tokenizer.chat_template": None})
    store.add(store.manifest(path, **more))
    model = headlong.load("ollama:tiny")
    with pytest.raises(HeadlongError, match="only Ollama can run it"):
        model.generate("the cat")
    store.add(store.manifest(path, template="{{ .Prompt }}"))
    as_base = request_for(headlong.load("ollama:tiny"), "the cat")
    assert as_base.input == request_for(model, "the cat", raw=True).input


def test_ollama_s_gemma_3_chats(store, tmp_path):
    path = changed("gemma3", tmp_path, {"tokenizer.chat_template": None})
    store.add(store.manifest(path, template="<start_of_turn>user\n{{ .Prompt }}", system="Be."))
    model = headlong.load("ollama:tiny")
    text = "<start_of_turn>user\nBe.\n\nthe cat<end_of_turn>\n<start_of_turn>model\n"
    assert request_for(model, " the cat ").input == request_for(model, text, raw=True).input


def test_what_ollama_s_store_cannot_give_is_named(store, tmp_path):
    path = stored("qwen2", tmp_path)
    usual = store.manifest(path)
    model = usual["layers"][0]
    for manifest, message in [
        (store.manifest(path, adapter="lora"), "has an adapter"),
        (store.manifest(tensor="weights"), "for MLX"),
        ({"manifests": [{"format": "safetensors"}]}, "for MLX"),
        (store.manifest(), "cloud model"),
        ({"layers": [model | {"digest": f"sha256:{'0' * 64}"}]}, "is missing"),
        ({"layers": [model | {"digest": "../../qwen2.gguf"}]}, "must be a SHA-256"),
        ({"layers": [1]}, "must be a JSON object"),
        (store.manifest(path, messages="["), "not JSON"),
        (store.manifest(path, params={"temperature": "hot"}), "'temperature' in .* a number"),
    ]:
        store.add(manifest)
        with pytest.raises(HeadlongError, match=message):
            headlong.load("ollama:tiny")
    with pytest.raises(HeadlongError, match=r"no 'tiny:7b'.*ollama pull.*has: tiny:latest"):
        headlong.load("ollama:tiny:7b")
