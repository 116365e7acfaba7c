"""The GGUF files in stored/gguf, and copies of them that the gguf package writes with changes."""

import json
import lzma
from pathlib import Path

import gguf

STORED = Path(__file__).parent / "stored" / "gguf"
EXPECTED = json.loads((STORED / "expected.json").read_text(encoding="utf-8"))


def stored(name, folder, to=None):
    path = folder / (to or f"{name}.gguf")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.decompress((STORED / f"{name}.gguf.xz").read_bytes()))
    return path


def stored_split(folder):
    """The parts of a Llama in Q4_K_M."""
    names = sorted(path.name.removesuffix(".gguf.xz") for path in STORED.glob("tiny-Q4_K_M-*"))
    return [stored(name, folder) for name in names]


def contents(*paths):
    """The first file's metadata, and all files' tensors, each an array with its type."""
    readers = [gguf.GGUFReader(path) for path in paths]
    fields = readers[0].fields.items()
    metadata = {key: one.contents() for key, one in fields if not key.startswith(("GGUF", "split"))}
    tensors = [tensor for reader in readers for tensor in reader.tensors]
    return metadata, {one.name: (one.data.copy(), one.tensor_type) for one in tensors}


def write(path, metadata, tensors):
    """What is None is left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if isinstance(value, bytes):
            writer.add_array(key, value)
        elif value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def changed(name, folder, metadata=None, tensors=None):
    old_metadata, old_tensors = contents(stored(name, folder))
    path = folder / "changed.gguf"
    return write(path, old_metadata | (metadata or {}), old_tensors | (tensors or {}))
