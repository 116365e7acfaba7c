"""Models in the hub's cache, while a mock hub serves them, fails or cannot be reached."""

import json

import huggingface_hub
import pytest
import tiny
import transformers
from mock_hub import go_offline, serving_hub
from support import request_for

import headlong
from headlong import HeadlongError

NAME = "someone/tiny"
TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}"


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with serving_hub(NAME, folder, tmp_path / "hub", monkeypatch) as server:
        yield server


def ids_of(model):
    return request_for(headlong.load(model), "the cat").input


def fetch(hub, but=()):
    """File by file, which leaves the cache no list of them."""
    for file in hub.folder.iterdir():
        if file.name not in but:
            huggingface_hub.hf_hub_download(NAME, file.name)


@pytest.mark.parametrize("status", [503, 401])
@pytest.mark.parametrize("chats", [True, False])
def test_a_downloaded_snapshot_loads_without_the_hub(hub, status, chats):
    if chats:
        (hub.folder / "chat_template.jinja").write_text(TEMPLATE)
    huggingface_hub.snapshot_download(NAME)
    hub.failure, hub.requests = status, []
    assert ids_of(NAME) == ids_of(hub.folder)
    assert not hub.requests


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_model_that_was_loaded_once_loads_offline(hub, is_mirror, monkeypatch):
    hub.is_mirror = is_mirror
    expected = ids_of(NAME)
    go_offline(monkeypatch)
    assert ids_of(NAME) == expected == ids_of(hub.folder)


def test_a_mirror_s_bare_404_means_that_a_file_is_absent(hub):
    hub.is_mirror, hub.lists = True, False
    assert ids_of(NAME) == ids_of(hub.folder)


def test_an_expired_token_does_not_keep_a_cached_model_from_loading(hub):
    (hub.folder / "chat_template.jinja").write_text(TEMPLATE)
    fetch(hub)
    hub.failure = 401
    assert ids_of(NAME) == ids_of(hub.folder)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    "absent", ["chat_template.jinja", "generation_config.json", "tokenizer_config.json"]
)
def test_a_file_that_may_change_the_answers_is_never_skipped(hub, absent, listed, monkeypatch):
    (hub.folder / "chat_template.jinja").write_text(TEMPLATE)
    if listed:
        huggingface_hub.snapshot_download(NAME, ignore_patterns=absent)
    else:
        fetch(hub, but=[absent])
    go_offline(monkeypatch)
    with pytest.raises(HeadlongError, match=f"Cannot .*{absent}"):
        headlong.load(NAME)


def test_a_tokenizer_that_the_caller_gives_needs_no_files(hub, tokenizer, monkeypatch):
    fetch(hub, but=["tokenizer.json", "tokenizer_config.json"])
    go_offline(monkeypatch)
    assert request_for(headlong.load(NAME, tokenizer), "the cat").input == ids_of(hub.folder)


def test_a_missing_shard_offline(hub, tmp_path, monkeypatch):
    hub.folder = tiny.save_checkpoint(tmp_path / "shards", "llama", max_shard_size="60KB")
    fetch(hub, but=[next(hub.folder.glob("*.safetensors")).name])
    go_offline(monkeypatch)
    with pytest.raises(HeadlongError, match="only a part"):
        headlong.load(NAME)


def test_transformers_knows_some_tokenizers_by_their_hub_names(hub):
    hub.name = "deepseek-ai/deepseek-coder-tiny"
    path = hub.folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "T5Tokenizer"}))
    huggingface_hub.snapshot_download(hub.name)
    expected = transformers.AutoTokenizer.from_pretrained(hub.name, local_files_only=True)
    assert ids_of(hub.name) == expected("the cat").input_ids
