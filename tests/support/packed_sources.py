"""Turns a tiny checkpoint into a release in compressed-tensors' integers, with that package's own code."""

import torch
from compressed_tensors.compressors import pack_to_int32

from support.tiny import edit_config, rewrite


def pack_source(folder, wanted="_proj.weight", bits=4, group=32, section=None):
    """Packs the matrices whose names hold `wanted`. Returns the values that each stands for."""
    values = {}

    def pack(tensors):
        for name in [name for name in tensors if wanted in name]:
            groups = tensors.pop(name).float().unflatten(1, (-1, group))
            scales = (groups.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 0.5)).bfloat16()
            codes = (groups / scales).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
            values[name] = (codes.int() * scales.float()).flatten(1)
            tensors[f"{name}_packed"] = pack_to_int32(codes.flatten(1).to(torch.int8), bits)
            tensors[f"{name}_scale"] = scales[..., 0]
            tensors[f"{name}_shape"] = torch.tensor(values[name].shape, dtype=torch.int32)

    rewrite(folder, pack)
    weights = {"num_bits": bits, "type": "int", "symmetric": True, "strategy": "group", "group_size": group}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    settings["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    edit_config(folder, lambda config: (config[section] if section else config).update(quantization_config=settings))
    return values
