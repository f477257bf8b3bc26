"""Looks at output folders with the safetensors library and plain JSON, not with the product's own readers."""

import json
from pathlib import Path


def weight_files(folder):
    """The bytes of every weight file, the drafter's too, by relative path."""
    return {str(file.relative_to(folder)): file.read_bytes() for file in sorted(Path(folder).rglob("*.safetensors"))}


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, edit):
    value = read_json(path)
    edit(value)
    Path(path).write_text(json.dumps(value))


def split_shard(path):
    """A shard's header, and its data as a mutable array."""
    raw = Path(path).read_bytes()
    length = int.from_bytes(raw[:8], "little")
    return json.loads(raw[8 : 8 + length]), bytearray(raw[8 + length :])


def edit_shard(path, edit):
    """Let `edit` mutate the header and the data. A header that does not grow keeps its length."""
    header, data = split_shard(path)
    length = Path(path).stat().st_size - len(data) - 8
    edit(header, data)
    text = json.dumps(header, separators=(",", ":")).encode().ljust(length)
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


def span(header, name):
    return slice(*header[name]["data_offsets"])
