"""Checkpoints of real models' size, with their real headers and no weights: the shards are sparse files of zeros."""

import json
import math
import struct
from pathlib import Path

from support.real_configs import QWEN_SIZES, real_config
from support.tiny_deepseek_layouts import headers

ITEM_BYTES = {"I64": 8, "F32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "I8": 1, "U8": 1}


def tensor_table(model_name):
    """Each tensor's (safetensors dtype, shape), by name."""
    config = real_config(model_name)
    return qwen_table(config) if model_name in QWEN_SIZES else headers(config)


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
    return write_sparse(folder, real_config(model_name), tensor_table(model_name))


def qwen_table(config):
    # Imported late, because most benchmarks need only write_sparse, and torch takes seconds to load.
    import torch

    from support.tiny import _tensors

    # On the meta device, the tiny checkpoints' builder gives tensors of any size without their values.
    with torch.device("meta"):
        tensors = _tensors(config["model_type"], config, torch.bfloat16, seed=0)
    dtypes = {torch.bfloat16: "BF16", torch.float32: "F32"}
    return {name: (dtypes[tensor.dtype], tuple(tensor.shape)) for name, tensor in tensors.items()}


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
