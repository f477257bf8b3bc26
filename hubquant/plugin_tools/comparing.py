"""Computes the reference logits of a shrunken source in transformers, and compares a runtime's results with them."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hubquant.plugin_tools import loading
from hubquant.plugin_tools.outcomes import Failed, NotChecked, summarize, with_wildcards
from hubquant.plugin_tools.shrinking import TOKENS
from hubquant.text import abbreviate

MLX_TOLERANCE = 1e-3  # MLX runs in float32.
_LLAMA_CPP_TOLERANCE = 0.01  # llama.cpp looks some activation functions up in float16 tables.
_FLOAT16_TOLERANCE = 0.03  # Most other loaders run in float16.


class BadShrunkenSource(Failed):
    """transformers rejects the shrunken source's tensors. `finding` is the message without its advice on plugins."""

    def __init__(self, message: str, finding: str) -> None:
        super().__init__(message)
        self.finding = finding


def reference_in_transformers(source: Path, tokens: Sequence[int] = TOKENS) -> tuple[Any, np.ndarray]:
    """Load a shrunken source in transformers, and return the model and its logits for the tokens."""
    import torch

    try:
        model, report = loading.load_in_transformers(source, ignore_mismatched_sizes=True)
        torch.nn.Module.float(model)  # MXFP4 is decoded to bfloat16, whatever was asked for.
        for name in report["missing_keys"]:  # NaN reaches the logits only if the missing tensor is needed.
            if (tensor := model.state_dict()[name]).is_floating_point():
                tensor.fill_(float("nan"))
        logits = loading.run_in_torch(model, tokens)
    except Exception as error:
        raise NotChecked(f"transformers fails on the shrunken source: {summarize(error)}") from error
    mismatches = {
        with_wildcards(name): f"{with_wildcards(name)} is {list(stored)}, not {list(expected)}"
        for name, stored, expected in report["mismatched_keys"]
    }
    if mismatches:
        clause = f"shapes differ from transformers': {abbreviate(sorted(mismatches.values()))}"
        raise BadShrunkenSource(
            f"With other sizes in the config, the plugin's {clause}. Express these shapes by the right keys.",
            finding=f"With other sizes in the config, the {clause}",
        )
    if not np.isfinite(logits).all():
        if missing := sorted({with_wildcards(name) for name in report["missing_keys"]}):
            finding = f"transformers needs {abbreviate(missing)}"
            raise BadShrunkenSource(
                f"{finding}. Give these tensors entries, and narrow the `Dropped` that matches them.", finding
            )
        raise NotChecked("transformers' own logits are not finite.")
    return model, logits


def tolerance_of(runtime: str) -> float:
    """Return the `logit_distance` from the reference below which a runtime's logits count as right."""
    if runtime in loading.MLX_RUNTIMES:
        return MLX_TOLERANCE
    return _LLAMA_CPP_TOLERANCE if runtime == "llama.cpp" else _FLOAT16_TOLERANCE


def logit_distance(logits: np.ndarray, reference: np.ndarray) -> float:
    """Return the 75th percentile of the tokens' relative errors.

    The worst tokens are left out, because rounding can flip a near tie between two experts in a router.
    """
    return float(np.quantile([loading.relative_error(*pair) for pair in zip(logits, reference, strict=True)], 0.75))


def describe_config_differences(torch_model: Any, mlx_model: Any) -> str:
    """Return a sentence that names the numbers which MLX and transformers read differently from the config, or ""."""
    mlx_args = getattr(getattr(mlx_model, "language_model", mlx_model), "args", None)
    if not is_dataclass(mlx_args):
        return ""
    config = torch_model.config.get_text_config()
    settings = {**(getattr(config, "rope_parameters", None) or {}), **config.to_dict()}
    differences = []
    for field in fields(mlx_args):
        in_mlx, in_torch = getattr(mlx_args, field.name), settings.get(field.name)
        if isinstance(in_mlx, int | float) and isinstance(in_torch, int | float) and in_mlx != in_torch:
            differences.append(f"{field.name} is {in_mlx} there and {in_torch} in transformers")
    return f"It reads the config differently: {abbreviate(differences)}." if differences else ""
