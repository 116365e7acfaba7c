"""Models in Ollama's store. Ollama need not run, and nothing is pulled."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headlong.checkpoint.config import MAX_FILE_BYTES, Config
from headlong.checkpoint.gguf.choosing import MAX_LISTED
from headlong.checkpoint.gguf.parts import GgufPart, LocalPart
from headlong.core import checks
from headlong.core.errors import HeadlongError, brief

PREFIX = "ollama:"
STORE_VARIABLE = "OLLAMA_MODELS"
# A user's own store, and that of Ollama's service on Linux.
STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")

_OWN_HOSTS = ("ollama.com", "registry.ollama.ai")
_MEDIA_TYPE = "application/vnd.ollama.image."
_DIGEST = re.compile("sha256[:-]([0-9a-fA-F]{64})")
# The layers that would change the answers, and that cannot be applied.
_REFUSED = {
    "adapter": "has an adapter in GGUF, which Headlong cannot apply",
    "tensor": "is stored as tensors for MLX, not as GGUF",
}


@dataclass(frozen=True)
class Modelfile:
    """What Ollama keeps beside the weights."""

    parameters: Mapping[str, Any] = field(default_factory=dict)
    system: str = ""
    # They come before those of every chat.
    messages: list[dict[str, str]] = field(default_factory=list)
    # A template in Go's language, or the name of code in Ollama that does a template's job.
    template: str = ""


def find_in_ollama(name: str) -> tuple[list[GgufPart], Modelfile]:
    store, path = _manifest_path(name)
    manifest = _gguf_manifest(name, store, Config.read(path))
    layers = defaultdict(list)
    for layer in _sections(manifest, "layers"):
        layers[layer.text("mediaType").removeprefix(_MEDIA_TYPE)].append(layer)
    for kind, why in _REFUSED.items():
        if kind in layers:
            raise HeadlongError(f"{name} {why}. Choose another model or tag.")
    if "model" not in layers:
        raise HeadlongError(f"{name} has no weights on this machine. It may be a cloud model.")

    def text(kind: str) -> str:
        return _text(_blob(name, store, layers[kind][-1])) if layers[kind] else ""

    parameters = Config.read(_blob(name, store, layers["params"][-1])) if layers["params"] else None
    renderer = ""
    if manifest.section("config").has("digest"):
        renderer = Config.read(_blob(name, store, manifest.section("config"))).text("renderer", "")
    modelfile = Modelfile(
        parameters.values if parameters else {},
        text("system"),
        _messages(name, text("messages") or "[]"),
        renderer or text("template"),
    )
    return [LocalPart(_blob(name, store, layer)) for layer in layers["model"]], modelfile


def _manifest_path(name: str) -> tuple[Path, Path]:
    chosen = os.environ.get(STORE_VARIABLE, "").strip().strip("\"'")
    stores = [Path(os.path.expanduser(one)) for one in ([chosen] if chosen else STORES)]  # noqa: PTH111
    asked = name.removeprefix(PREFIX)
    path, colon, tag = asked.rpartition(":")
    if not colon or "/" in tag:
        path, tag = asked, "latest"
    wanted = _short_name(*[_OWN_HOSTS[0], "library"][: max(0, 2 - path.count("/"))], path, tag)
    names = set()
    for store in stores:
        for found, manifest in _manifests(store):
            if found.lower() == wanted.lower():
                return store, manifest
            names.add(found)
    has = ", ".join(sorted(filter(str.isprintable, names))[:MAX_LISTED])
    raise HeadlongError(
        f"Ollama's store in {' or '.join(map(str, stores))} has no {brief(wanted)}. Get it with "
        f"`ollama pull`, or set {STORE_VARIABLE}." + f" The store has: {has}." * bool(has)
    )


def _manifests(store: Path) -> Iterator[tuple[str, Path]]:
    """Each with its name, and the newer layout first."""
    for layout in ("manifests-v2", "manifests"):
        try:
            paths = sorted(store.glob(f"{layout}/*/*/*/*"))
        except OSError:  # Another user's store.
            return
        for path in filter(os.path.isfile, paths):
            yield _short_name(*path.parts[-4:]).replace("%3A", ":"), path


def _short_name(*parts: str) -> str:
    """As `ollama list` writes it, from a host, a namespace, a model and a tag."""
    *path, tag = parts
    host, _, rest = "/".join(path).partition("/")
    own = host.lower() in _OWN_HOSTS
    return f"{rest.removeprefix('library/') if own else '/'.join(path)}:{tag}"


def _gguf_manifest(name: str, store: Path, manifest: Config) -> Config:
    """A manifest may list one for each of Ollama's runners, of which only some are pulled."""
    if not manifest.has("manifests"):
        return manifest
    children = [c for c in _sections(manifest, "manifests") if c.text("format", "gguf") == "gguf"]
    if not children:
        raise HeadlongError(f"{name} {_REFUSED['tensor']}. Choose another model or tag.")
    here = (child for child in children if os.path.isfile(_blob_path(store, child)))  # noqa: PTH113
    return Config.read(_blob(name, store, next(here, children[0])))


def _sections(manifest: Config, key: str) -> list[Config]:
    items = checks.items(f"{key!r} in {manifest.where}", manifest.values.get(key) or [], "a list")
    return [Config({key: item}, manifest.where).section(key) for item in items]


def _blob_path(store: Path, layer: Config) -> Path:
    if (digest := _DIGEST.fullmatch(layer.text("digest"))) is None:
        raise checks.refuse(f"A digest of {layer.where}", "a SHA-256", layer.text("digest"))
    return store / "blobs" / f"sha256-{digest[1]}"


def _blob(name: str, store: Path, layer: Config) -> Path:
    if not os.path.isfile(path := _blob_path(store, layer)):  # noqa: PTH113
        raise HeadlongError(f"{path}, a part of {name}, is missing. Run `ollama pull` again.")
    return path


def _text(path: Path) -> str:
    if (part := LocalPart(path)).size > MAX_FILE_BYTES:
        raise HeadlongError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB.")
    return part.read(0, part.size).decode(errors="replace")


def _messages(name: str, text: str) -> list[dict[str, str]]:
    try:
        messages = Config({"messages": json.loads(text)}, name)
    except (ValueError, RecursionError):
        raise HeadlongError(f"The messages of {name} are not JSON.") from None
    return [
        {"role": message.text("role"), "content": message.text("content", "")}
        for message in _sections(messages, "messages")
    ]
