"""The commands that a card, and the end of a conversion, give."""

import shlex
from collections.abc import Mapping
from typing import Any

_PROMPT = "Why is the sky blue?"


def generate_command(runtime: str, model: str, *extra: str) -> str:
    return shlex.join([f"{runtime.replace('-', '_')}.generate", "--model", model, *extra, "--prompt", _PROMPT])


def repeat_command(source: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    words = ["hubquant", "convert", source["repo"] or f"path/to/{source['name']}"]
    if source["commit"]:
        words += ["--revision", source["commit"]]
    for key, value in settings.items():
        if (key, value) not in (("method", "rtn"), ("format", "mlx"), ("backend", "cpu")):
            for item in value if isinstance(value, list) else [value]:
                words += [f"--{key.replace('_', '-')}", str(item)]
    return shlex.join(words)
