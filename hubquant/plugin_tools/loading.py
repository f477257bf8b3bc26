"""Loads a model in the real runtimes (MLX, transformers, GPTQModel and llama.cpp) and computes its logits.

Run as a module, this file is the child process of `run_in_subprocess`.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from hubquant.records.files import CONFIG

MLX_LM, MLX_VLM, TRANSFORMERS = "mlx-lm", "mlx-vlm", "transformers"
MLX_RUNTIMES = (MLX_LM, MLX_VLM)
# Without these flags, llama.cpp computes attention in float16, whose rounding errors could hide a conversion bug.
_LLAMA_CPP_FLOAT32 = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")
_LLAMA_CPP_FLAGS = ("--no-escape", "--no-warmup", "--ctx-size", "256", "--threads", "1", *_LLAMA_CPP_FLOAT32)


def relative_error(a: Any, b: Any) -> float:
    """Return the norm of `a - b`, divided by the norm of `b`."""
    a, b = np.asarray(a, dtype=np.float64), np.asarray(b, dtype=np.float64)
    if a.shape != b.shape:
        raise ValueError(f"shapes differ: {a.shape} and {b.shape}")
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def load_in_mlx(folder: Path, runtime: str) -> Any:
    """Load a folder strictly in mlx-lm or mlx-vlm, and set the model to compute in float32."""
    import mlx.core as mx

    loaded = _mlx_module(runtime, "utils").load_model(folder, strict=True)
    model = loaded[0] if runtime == MLX_LM else loaded
    model.set_dtype(mx.float32)
    return model


def run_as_generation(
    model: Any, runtime: str, tokens: Sequence[int], image: Mapping[str, np.ndarray] | None = None, steps: int = 0
) -> np.ndarray:
    """Return an MLX model's logits, as [tokens, vocabulary], by the calls that the runtime makes to generate text.

    The last `steps` tokens are given one at a time, after the prompt. `image` has mlx-vlm's arguments for an image.
    """
    import mlx.core as mx

    language_model = model.language_model if runtime == MLX_VLM else model
    cache = _mlx_module(runtime, "models.cache").make_prompt_cache(language_model)
    prompt, later = mx.array([list(tokens[: len(tokens) - steps])]), tokens[len(tokens) - steps :]
    inputs = {key: mx.array(value) for key, value in (image or {}).items()}
    if runtime == MLX_VLM:
        for attribute in ("_position_ids", "_rope_deltas"):  # The model remembers these from the previous prompt.
            if hasattr(language_model, attribute):
                setattr(language_model, attribute, None)
        pixels = inputs.pop("pixel_values", None)
        embedded = model.get_input_embeddings(prompt, pixels, mask=mx.ones_like(prompt), **inputs).to_dict()
        inputs |= {key: value for key, value in embedded.items() if value is not None}

    def logits(ids: Any, **inputs: Any) -> np.ndarray:
        output = language_model(ids, cache=cache, **inputs)
        return np.array(getattr(output, "logits", output)[0])

    return np.concatenate([logits(prompt, **inputs), *(logits(mx.array([[token]])) for token in later)])


def _mlx_module(runtime: str, name: str) -> Any:
    return import_module(f"{runtime.replace('-', '_')}.{name}")


def run_in_runtime(folder: Path, runtime: str, tokens: Sequence[int], steps: int = 0) -> tuple[Any, np.ndarray]:
    """Load and run a folder in a runtime. Return the MLX model, or None for another runtime, and the logits."""
    if runtime not in MLX_RUNTIMES:
        return None, run_in_subprocess(folder, runtime, tokens)
    model = load_in_mlx(folder, runtime)
    return model, run_as_generation(model, runtime, tokens, steps=steps)


def transformers_class(config: dict[str, Any]) -> Any:
    """Return the transformers class that loads a model with this config, or None.

    If transformers does not know the `model_type`, the class is looked up by the config's `architectures`.
    """
    import transformers

    if config["model_type"] not in transformers.CONFIG_MAPPING:
        return getattr(transformers, str((config.get("architectures") or ["?"])[0]), None)
    return transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM


def load_in_transformers(folder: Path, dtype: str = "float32", **settings: Any) -> tuple[Any, dict[str, Any]]:
    """Load a folder in transformers, and return the model and the report of missing and unexpected keys.

    Callers must read the report, because transformers fills a missing weight with random numbers and only warns.
    """
    from transformers.utils.quantization_config import Mxfp4Config

    config = json.loads((folder / CONFIG).read_bytes())
    if (config.get("quantization_config") or {}).get("quant_method") == "mxfp4":
        # Where Triton is installed, transformers would otherwise fetch a kernel from the Hub and run it.
        settings["quantization_config"] = Mxfp4Config(dequantize=True)
    model_class = transformers_class(config)
    model, report = model_class.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, local_files_only=True, **settings
    )
    return model.eval(), report


def run_in_torch(model: Any, tokens: Sequence[int]) -> np.ndarray:
    """Return a transformers model's logits, as [tokens, vocabulary]."""
    import torch

    with torch.no_grad():
        output = model(input_ids=torch.tensor([[int(token) for token in tokens]]), use_cache=False)
    return np.asarray(output.logits[0].float().numpy())


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers' log, warnings and progress bars."""
    from transformers.utils import logging

    level, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(level)
        if had_progress_bars:
            logging.enable_progress_bar()


def run_in_subprocess(folder: Path, runtime: str, tokens: Sequence[int]) -> np.ndarray:
    """Return the logits of a quantized folder in transformers or GPTQModel, as [tokens, vocabulary].

    The loader runs in a child process, because it may patch transformers.
    """
    command = [sys.executable, "-P", "-m", __name__, runtime, *map(str, tokens)]
    environment = {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1", "GPTQMODEL_CPU_WORKERS": "2"}
    process = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    if not (folder / "logits.npy").exists():
        failure = folder / "failure.txt"
        raise RuntimeError(failure.read_text() if failure.exists() else _last_output(process))
    return np.asarray(np.load(folder / "logits.npy"))


def _load_quantized(folder: Path, runtime: str) -> Any:
    """Load a quantized folder in transformers or GPTQModel, to compute on the CPU."""
    import torch

    if runtime == TRANSFORMERS:
        # The rounding errors of float16 add up over many layers, so it is used only where the kernels need it.
        method = json.loads((folder / CONFIG).read_bytes()).get("quantization_config", {}).get("quant_method")
        dtype = "float32" if method == "compressed-tensors" else "float16"
        model, report = load_in_transformers(folder, dtype, device_map="cpu")
        if wrong_keys := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise ValueError(f"these tensors are missing or have no place: {', '.join(wrong_keys[:4])}")
        return model
    from unittest import mock

    import transformers

    # A shrunken model has no images to process. The default kernel uses bfloat16, whose errors could hide a bug.
    with mock.patch.object(transformers.AutoProcessor, "from_pretrained"):
        loader = import_module("gptqmodel").GPTQModel
        return loader.load(str(folder), dtype=torch.float16, device="cpu", backend="gptq_torch").model


def run_in_llama_cpp(file: Path, prompt: str) -> np.ndarray:
    """Return a GGUF file's logits for the token after the prompt. llama.cpp's programs save no other logits."""
    with tempfile.TemporaryDirectory(prefix="hubquant-logits-") as folder:
        command = ["llama-debug", "--model", str(file), "--prompt", prompt, *_LLAMA_CPP_FLAGS]
        command += ["--save-logits", "--logits-output-dir", folder]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
        logits_file = Path(folder, f"llamacpp-{file.stem}.bin")
        if process.returncode or not logits_file.exists():
            errors = [line for line in process.stderr.splitlines() if "error" in line or "ASSERT" in line]
            raise RuntimeError(errors[0] if errors else _last_output(process))
        return np.fromfile(logits_file, np.float32)


def _last_output(process: subprocess.CompletedProcess[str]) -> str:
    """Return the end of a failed process's standard error, for a message."""
    return process.stderr[-400:] or "the process was killed"


if __name__ == "__main__":
    try:
        np.save("logits.npy", run_in_torch(_load_quantized(Path.cwd(), sys.argv[1]), [*map(int, sys.argv[2:])]))
    except Exception as error:
        Path("failure.txt").write_text(f"{type(error).__name__}: {error}")
