"""Turns a tiny checkpoint into an FP8 or FP4 one."""

from support.tiny import edit_config, read_tensors
from support.tiny_deepseek import encode, write_shards

CODES, SCALES = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def scale_down(folder, tile, dtype, suffix="_scale_inv", bits=8, reshape=lambda scales: scales, declared=False):
    """Store the projections as codes, with their scales in another shard. Returns the values that they stand for."""
    tensors, values, shard_of = read_tensors(folder), {}, {}
    for name in [name for name in tensors if "_proj" in name and tensors[name].ndim > 1]:
        scale = name.removesuffix(".weight") + suffix if suffix == ".scale" else name + suffix
        tensors[name], scales, values[name] = encode(tensors[name].float().numpy(), bits, tile, dtype)
        tensors[scale], shard_of[scale] = reshape(scales).contiguous(), SCALES
    write_shards(folder, tensors, dict.fromkeys(tensors, CODES) | shard_of)
    storage = {"quant_method": "fp8"} | ({"weight_block_size": list(tile)} if declared else {})
    edit_config(folder, lambda config: config.update(quantization_config=storage))
    return values
