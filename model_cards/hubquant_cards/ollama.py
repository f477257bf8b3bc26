"""Decides what a shared card says about Ollama, and which of its files the Modelfile names."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from hubquant_cards.recommending import recommend
from hubquant_cards.usage import download_command

_LONGEST_NAME = 60


def ollama_variant(by_size: Sequence[Mapping[str, Any]]) -> Mapping[str, Any] | None:
    """Return the variant for the Modelfile, or None if Ollama is not known to run one. Split files never qualify."""
    suggested, _ = recommend(by_size)
    usable = [
        each
        for each in by_size
        if each["chat"] and not each["chat"].get("ollama_obstacle") and len(each["this"]["shards"]) == 1
    ]
    if any(each is suggested for each in usable):
        return suggested
    usable = [each for each in usable if not (each["outdated"] or each["ruin"])]
    return recommend(usable)[0] if usable else None


def ollama_commands(variant: Mapping[str, Any], suffix: str) -> list[str]:
    """Return the commands that run a variant. `suffix` is what follows the repo for llama.cpp.

    A pull from the Hub gets hubquant's template only if the repo has a `template` file. A pull also brings any vision
    projector, and Ollama then switches to an engine that was not tested. In both cases the Modelfile is used instead.
    """
    repo, folder, label, (file,) = variant["model_path"], variant["name"], variant["variant"], variant["this"]["shards"]
    if variant["chat"].get("is_plain") and "vision" not in variant["companions"]:
        is_standard = re.fullmatch(r"I?Q\d_\w+|B?F16", label) and "label" not in variant["settings"]
        tag = label if is_standard and suffix == f":{label}" else file
        return [shlex.join(["ollama", "run", f"hf.co/{repo}:{tag}"])]
    words = re.findall(r"[a-z0-9]+(?:\.[0-9]+)*", folder.lower().removesuffix("-gguf"))
    name = "-".join(words)[:_LONGEST_NAME] or "model"
    return [
        download_command(repo, [file, "Modelfile"], folder),
        shlex.join(["ollama", "create", name, "-f", f"{folder}/Modelfile"]),
        f"ollama run {name}",
    ]
