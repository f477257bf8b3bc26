"""Builds the commands and programs that a card shows: how to run a model, and how to repeat its conversion."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

_PROMPT = "Why is the sky blue?"
# The settings that the command for repeating a conversion gives as flags with a value.
_FLAGS = (
    *("preset", "size", "recipe", "set", "group_size", "dtype", "format", "drop", "shard_size", "backend", "label"),
    *("method", "calibration", "samples", "seq_len", "iters", "batch_size"),
)
_SWITCHES = ("no_adapter", "accept_differences")  # A conversion that needed one of these is refused without it.
_DEFAULTS = (("format", "mlx"), ("backend", "cpu"))
_SERVERS = {"vLLM": ("vllm", "serve")}
_GENERATION_PROGRAMS = {
    "GPTQModel": (
        "from gptqmodel import GPTQModel",
        "model = GPTQModel.load({model}{trust})",
        "print(model.tokenizer.decode(model.generate({prompt}, max_new_tokens=40)[0]))",
    ),
    "transformers": (
        "from transformers import pipeline",
        'generate = pipeline("text-generation", model={model}{trust})',
        'print(generate({prompt}, max_new_tokens=40)[0]["generated_text"])',
    ),
}
_EMBEDDING_PROGRAMS = {
    "mlx-lm": (
        "import mlx.core as mx",
        "from mlx_lm import load",
        "model, tokenizer = load({model})",
        'body = getattr(model, "language_model", model).model',
        "states = body(mx.array([tokenizer.encode({prompt})]))",
    ),
    "transformers": (
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "model = AutoModelForCausalLM.from_pretrained({model})",
        'tokens = AutoTokenizer.from_pretrained({model})({prompt}, return_tensors="pt")',
        "states = model(**tokens, output_hidden_states=True).hidden_states[-1]",
    ),
}


def embedding_lines(runtime: str, model: str) -> list[str]:
    """Return the lines of a program that computes the hidden states which an embedding model pools."""
    return [
        line.format(model=json.dumps(model), prompt=json.dumps(_PROMPT))
        for line in _EMBEDDING_PROGRAMS.get(runtime, ())
    ]


def python_lines(runtime: str, model: str, trust_remote_code: bool = False) -> list[str]:
    """Return the lines of a program that generates text, or no lines if the runtime has a command for that.

    `trust_remote_code` lets the runtime run the code that comes with the tokenizer.
    """
    values = {"model": json.dumps(model), "prompt": json.dumps(_PROMPT)}
    trust = ", trust_remote_code=True" if trust_remote_code else ""
    return [line.format(**values, trust=trust) for line in _GENERATION_PROGRAMS.get(runtime, ())]


def generate_command(runtime: str, model: str, *extra: str, trust_remote_code: bool = False) -> str:
    """Return the shell command that generates text with the model, or serves the model, in a runtime."""
    if lines := python_lines(runtime, model, trust_remote_code):
        return shlex.join(["python", "-c", "; ".join(lines)])
    if runtime == "llama.cpp":  # `model` is a file or a repo.
        return shlex.join(["llama-cli", "-m" if model.endswith(".gguf") else "-hf", model, *extra])
    flags = [*extra, "--trust-remote-code"] if trust_remote_code else extra
    if runtime in _SERVERS:
        return shlex.join([*_SERVERS[runtime], model, *flags])
    return shlex.join([f"{runtime.replace('-', '_')}.generate", "--model", model, *flags, "--prompt", _PROMPT])


def download_command(repo: str, files: Sequence[str], folder: str) -> str:
    """Return the command that downloads some of a repo's files."""
    return shlex.join(["hf", "download", repo, *files, "--local-dir", folder])


def repeat_command(manifest: Mapping[str, Any], this_model: str) -> str:
    """Return the `hubquant convert` command that makes this copy again. `this_model` is the path for `--recipe`."""
    source, settings = manifest["source"], manifest["settings"]
    words = ["hubquant", "convert", source["repo"] or f"path/to/{source['name']}"]
    if source["commit"]:
        words += ["--revision", source["commit"]]
    if adapter := source.get("adapter"):
        pinned = f"https://huggingface.co/{adapter['repo']}/tree/{adapter['commit']}"
        words += ["--adapter", pinned if adapter["repo"] else f"path/to/{adapter['name']}"]
    words += [f"--{key.replace('_', '-')}" for key in _SWITCHES if settings.get(key)]
    if manifest.get("chat_template"):
        words += ["--chat-template", "path/to/hubquant.json"]
    # The recipe's file or the preset's plugin may not be at hand, but the model's own manifest is a recipe too.
    if "recipe" in settings or "preset_package" in settings:
        settings = {
            "recipe": this_model,
            **{key: settings[key] for key in ("calibration", "imatrix", "backend") if key in settings},
        }
    if imatrix := settings.get("imatrix"):  # Only a Hub repo's file has a slash in its name.
        words += ["--imatrix", imatrix if "/" in imatrix else f"path/to/{imatrix}"]
    if "measure" in settings:
        words.append("--measure")
    for key, value in settings.items():
        if key in _FLAGS and (key, value) not in _DEFAULTS:
            for item in value if isinstance(value, list) else [value]:
                words += [f"--{key.replace('_', '-')}", str(item)]
    return shlex.join(words)
