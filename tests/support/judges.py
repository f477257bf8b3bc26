"""Judges of an MLX folder: its logits in the real loaders, and what transformers says that they should be.

Comparing with the unquantized model is too noisy to show a small mistake. So transformers gets the dequantized
weights, and keeps everything else from the source: the two sides then agree to rounding error, or something is wrong.
"""

import json
import re
from inspect import signature
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch

from hubquant.plugin_tools import loading
from hubquant.plugin_tools.loading import relative_error

__all__ = ["dequantized_model", "load_in_transformers", "mlx_logits", "relative_error", "transformers_logits"]

# Two-bit weights reach about 0.9; unrelated ones stay near 0.
MIN_CORRELATION = 0.7


def mlx_logits(folder, tokens, loader="mlx-lm"):
    """Logits [tokens, vocabulary] after a strict load, computed in float32."""
    return run_in_mlx(loading.load_in_mlx(Path(folder), loader), tokens)


def run_in_mlx(model, tokens):
    """Logits [tokens, vocabulary] from one call of a loaded MLX model."""
    inputs = {"pixel_values": None} if "pixel_values" in signature(model.__call__).parameters else {}
    # Use a cache, as generation does. Without one, mlx-vlm's compressed attention sees later tokens.
    if make_cache := getattr(getattr(model, "language_model", model), "make_cache", None):
        inputs["cache"] = make_cache()
    output = model(mx.array([[int(token) for token in tokens]]), **inputs)
    return np.array(getattr(output, "logits", output)[0])


def transformers_logits(source_folder, mlx_folder, tokens):
    """Logits [tokens, vocabulary] of `dequantized_model`."""
    return loading.run_in_torch(dequantized_model(source_folder, mlx_folder), tokens)


def dequantized_model(source_folder, mlx_folder):
    """The source in transformers and float32, with each weight that the MLX folder quantizes replaced."""
    model = load_in_transformers(Path(source_folder))
    parameters = {name: tensor.detach() for name, tensor in model.named_parameters(remove_duplicate=False)}
    for module, weight in _dequantized_weights(Path(mlx_folder)):
        target = _source_weight(parameters, module)
        assert weight.shape == target.shape, f"{module} is {list(weight.shape)}; the source's is {list(target.shape)}"
        _assert_correlated(module, weight, target)
        target.copy_(weight)
    return model


def load_in_transformers(folder):
    model, report = loading.load_in_transformers(folder)
    assert not report["missing_keys"], f"the source lacks {sorted(report['missing_keys'])}"
    return model


def _dequantized_weights(folder):
    quantization = json.loads((folder / "config.json").read_text()).get("quantization", {})
    arrays = {name: array for file in folder.glob("*.safetensors") for name, array in mx.load(str(file)).items()}
    for module in sorted(name.removesuffix(".scales") for name in arrays if name.endswith(".scales")):
        # An entry stands alone: without a mode it is affine, whatever the top level says.
        entry = quantization[module] if isinstance(quantization.get(module), dict) else quantization
        mode = entry.get("mode", "affine")
        scales, biases = arrays.pop(f"{module}.scales"), None
        if mode == "affine":  # the other modes' scales are bytes that encode a float
            scales, biases = scales.astype(mx.float32), arrays.pop(f"{module}.biases").astype(mx.float32)
        settings = {"group_size": entry["group_size"], "bits": entry["bits"], "mode": mode}
        weight = mx.dequantize(arrays.pop(f"{module}.weight"), scales, biases, dtype=mx.float32, **settings)
        yield module, torch.from_numpy(np.array(weight))


def _source_weight(parameters, module):
    """A writable view of the weight that an MLX module stands for. transformers holds all experts fused."""
    name, _, projection = module.partition(".switch_mlp.")
    if projection:
        name += ".experts.down_proj" if projection == "down_proj" else ".experts.gate_up_proj"
    else:
        name = re.sub(r"\.router\.layer$", ".router", name) + ".weight"
    candidates = (
        name,
        name.replace(".block_sparse_moe.", ".mlp."),
        name.replace("language_model.model.", "model.language_model."),
        name.removeprefix("language_model."),
        name.replace("vision_tower.", "model.visual."),
    )
    weight = next((parameters[candidate] for candidate in candidates if candidate in parameters), None)
    assert weight is not None, f"{module} has no counterpart in the source"
    if projection in ("gate_proj", "up_proj"):
        return weight.chunk(2, dim=1)[projection == "up_proj"]
    return weight


def _assert_correlated(module, weight, source):
    """Both sides compute with the same dequantized weights, so only this can show that they are the wrong ones."""
    # Expert by expert, or two swapped experts would hide among the rest.
    pairs = zip(weight, source, strict=True) if weight.ndim == 3 else [(weight, source)]
    for number, (ours, theirs) in enumerate(pairs):
        if theirs.any():
            correlation = float((ours * theirs).sum() / (ours.norm() * theirs.norm()))
            where = f"{module}, expert {number}," if weight.ndim == 3 else module
            assert correlation > MIN_CORRELATION, f"{where} has a correlation of {correlation:.2f} with the source"
