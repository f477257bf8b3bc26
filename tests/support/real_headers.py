"""Checkpoints of real models' size, with their real headers and no weights: the shards are sparse files of zeros."""

import json
import math
import re
import struct
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"
needs_shared = pytest.mark.skipif(
    not (SHARED / "models").is_dir(),
    reason="needs the real models' configs and tensor tables, in a folder named shared beside the repository",
)

ITEM_BYTES = {"I64": 8, "F32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "I8": 1, "U8": 1}


def tensor_table(model_name):
    """Each tensor's (safetensors dtype, shape), checked against the totals that the table states."""
    text = (SHARED / "models" / model_name / "tensors.md").read_text(encoding="utf-8")
    parse = _deepseek_table if "| stored as |" in text else _qwen_table
    table, count, size = parse(text)
    found = len(table), sum(_nbytes(*entry) for entry in table.values())
    assert found == (_number(count), _number(size)), f"{model_name}: parsed {found}, stated {count} and {size}"
    return table


def write_sparse(folder, config, table, shard_bytes=5 << 30):
    """Write config.json, shards and their index. A tensor above `shard_bytes` gets a shard to itself."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    shards = _shards(table, shard_bytes)
    weight_map, total_size = {}, 0
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        total_size += _write_shard(folder / file, shard)
        weight_map |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def real_checkpoint(folder, model_name):
    config = json.loads((SHARED / "models" / model_name / "config.json").read_text())
    return write_sparse(folder, config, tensor_table(model_name))


def _qwen_table(text):
    sets = _placeholders(text)
    table = {}
    for pattern, shape, dtype, count in _rows(text):
        names = _expand(pattern, sets)
        assert len(names) == _number(count), pattern
        table |= dict.fromkeys(names, (dtype, tuple(json.loads(shape))))
    return table, *re.search(r"([\d,]+) tensors, .* ([\d,]+) bytes", text).groups()


def _placeholders(text):
    """The numbers that each capital letter in braces stands for, from the sentence that defines them."""
    sets = {letter: range(int(last) + 1) for letter, last in re.findall(r"`\{(\w)\}`[a-z ]+ 0\.\.(\d+)", text)}
    first, second, last = map(int, re.search(r"`\{F\}`\D+(\d+), (\d+), \.\. (\d+)", text).groups())
    sets["F"] = range(first, last + 1, second - first)
    sets["G"] = [layer for layer in sets["L"] if layer not in sets["F"]]
    return sets


def _expand(pattern, sets):
    match = re.search(r"\{(.*?)\}", pattern)
    if not match:
        return [pattern]
    tails = _expand(pattern[match.end() :], sets)
    options = sets.get(match[1]) or match[1].split(",")
    return [f"{pattern[: match.start()]}{option}{tail}" for option in options for tail in tails]


def _deepseek_table(text):
    scale_suffix = re.search(r"is `<module>(\.\w+)`", text)[1]
    table = {}
    for pattern, layers, stored, scale, count, *_ in _rows(text):
        sets = {"N": _layers(layers)}
        # The number of experts is given only through the row's count, and can differ in the MTP stages.
        sets["E"] = range(_number(count) // len(sets["N"]))
        names = _expand(re.sub(r"\b[NE]\b", r"{\g<0>}", pattern), sets)
        assert len(names) == _number(count), pattern
        weight_entry, scale_entry = _stored(stored), scale and _stored(scale)
        for name in names:
            table[name] = weight_entry
            if scale:
                table[name.removesuffix(".weight") + scale_suffix] = scale_entry
    return table, *re.search(r"\| total \| (\S+) \| \S+ \| (\S+) \|", text).groups()


def _layers(cell):
    if match := re.fullmatch(r"(\d+)\.\.(\d+)(?: step (\d+))?", cell):
        return range(int(match[1]), int(match[2]) + 1, int(match[3] or 1))
    return cell.split(",")


def _stored(cell):
    dtype, shape = cell.split()
    return dtype, tuple(map(int, shape.split("x")))


def _rows(text):
    lines = [line for line in text.splitlines() if line.startswith("| `")]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]


def _number(text):
    return int(text.replace(",", ""))


def _nbytes(dtype, shape):
    return ITEM_BYTES[dtype] * math.prod(shape)


def _shards(table, shard_bytes):
    shards, room = [], -1
    for name, entry in table.items():
        if _nbytes(*entry) > room:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = entry
        room -= _nbytes(*entry)
    return shards


def _write_shard(path, shard):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    # Widest items first, as safetensors does, so that every tensor is aligned.
    for name, (dtype, shape) in sorted(shard.items(), key=lambda item: -ITEM_BYTES[item[1][0]]):
        start, end = end, end + _nbytes(dtype, shape)
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(8 + len(encoded) + end)
    return end
