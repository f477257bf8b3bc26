"""Judges compressed-tensors output with transformers, against weights that are decoded without the product's code."""

import shutil
from pathlib import Path

import torch

from hubquant.plugin_tools import loading
from support.outputs import edit_json
from support.tiny import read_tensors
from support.torch_judges import TOKENS, bit_fields, drafter_prefixes

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def dequantized(folder):
    """Every tensor in float32, with each packed module as `<module>.weight`. The config is not read."""
    stored = read_tensors(folder)
    for module in [name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")]:
        kinds = ("weight", "weight_packed", "weight_scale", "weight_shape", "weight_global_scale")
        stored[f"{module}.weight"] = _decoded(*(stored.pop(f"{module}.{kind}", None) for kind in kinds))
    return {name: tensor.float() for name, tensor in stored.items()}


def _decoded(fp8, packed, scales, shape, global_scale):
    if fp8 is not None:
        codes = fp8.float()
    elif shape is not None:
        bits = 32 * packed.shape[1] // int(shape[1])
        codes = torch.from_numpy(bit_fields(packed.numpy(), bits) - 2 ** (bits - 1)).float()
    else:
        codes = _FP4[bit_fields(packed.numpy(), 4)]
    scales = 2 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    if global_scale is not None:
        scales = scales / global_scale
    if len(scales) < len(codes):
        scales = scales.repeat_interleave(128, dim=0)[: len(codes)]
    return codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], dim=1)


def loaded_logits(folder, rounds_activations=False):
    """Of transformers, which must report no key. Rounded activations would hide a fault in the weights."""
    if not rounds_activations:
        folder = shutil.copytree(folder, f"{folder}-weights-only", dirs_exist_ok=True)
        edit_json(f"{folder}/config.json", _without_activations)
    model, report = loading.load_in_transformers(Path(folder), "auto")
    drafter = drafter_prefixes(folder)
    report["unexpected_keys"] = [name for name in report["unexpected_keys"] if not name.startswith(drafter)]
    assert {key: sorted(names) for key, names in report.items() if names} == {}
    return loading.run_in_torch(model, TOKENS[0])


def _without_activations(config):
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"] = None
