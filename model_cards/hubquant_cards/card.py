"""Renders a model card, and its plot of the layers, from a manifest."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import yaml

from hubquant_cards.custom_template import fill_template
from hubquant_cards.llama_cpp_tags import fetch_suffix
from hubquant_cards.metadata import card_metadata
from hubquant_cards.ollama import ollama_commands, ollama_variant
from hubquant_cards.plot import bar_panels
from hubquant_cards.recommending import recommend
from hubquant_cards.rendering import printable, render
from hubquant_cards.repo_names import placeholder_paths
from hubquant_cards.sizes_table import common_context, comparable
from hubquant_cards.usage import download_command, embedding_lines, generate_command, python_lines, repeat_command
from hubquant_cards.wording import FormatWording, ruin_warning

_EMBEDDING_TASKS = ("feature-extraction", "sentence-similarity")
_FLOAT_BITS = 16
_MOSTLY_FLOAT_SHARE = 0.5


def render_card(manifest: Mapping[str, Any], wording: FormatWording, method_title: str, plot: str | None = None) -> str:
    """Render the card of one conversion. `plot` names the file that holds the result of `render_plot`."""
    facts = _template_variables(manifest, wording, method_title)
    return _finish_card(render("card", **facts, plot=plot), facts)


def render_shared_card(
    variants: Sequence[tuple[Mapping[str, Any], str]], other_files: Mapping[str, int], wording: FormatWording
) -> tuple[str, str | None]:
    """Render one card for several conversions that share a folder, as GGUF files do.

    Each variant is a manifest and its method's title. The source is described from the first variant.
    Also return the name of the variant that the card's Modelfile is for, if it needs one.
    """
    first, *others = (_template_variables(manifest, wording, title) for manifest, title in variants)
    by_size = sorted([first, *others], key=lambda facts: (facts["this"]["weight_bytes"], facts["variant"]))
    suggested, reason = recommend(by_size)
    first_files = {facts["variant"]: next(iter(facts["this"]["shards"])) for facts in by_size}
    files = [*first_files.values(), *other_files]
    suffixes = {label: fetch_suffix(file, label, files) for label, file in first_files.items()}
    ollama = ollama_variant(by_size)
    projector = first.get("companions", {}).get("vision")
    needed_files = [*suggested["this"]["shards"], *([projector["file"]] if projector else [])]
    shared_facts = {
        "projector": projector,
        "variants": by_size,
        "other_files": other_files,
        "outdated_variants": [facts["variant"] for facts in by_size if facts["outdated"]],
        "suggested": suggested,
        "reason": reason,
        "download": download_command(first["model_path"], [*needed_files, "hubquant.json"], first["name"]),
        "alike": comparable([facts["loss"] for facts in by_size if facts["loss"]]),
        "context": common_context(facts["plan"].get("run_memory") for facts in by_size),
        "suffixes": suffixes,
        "ollama": ollama,
        "ollama_commands": ollama and ollama_commands(ollama, suffixes[ollama["variant"]]),
        "details": [render("variant", **facts) for facts in by_size],
    }
    return _finish_card(render("shared", **first | shared_facts), first), ollama["variant"] if ollama else None


def _template_variables(manifest: Mapping[str, Any], wording: FormatWording, method_title: str) -> dict[str, Any]:
    """Return the variables that the templates get for one conversion: its manifest, and facts derived from that."""
    artifacts = {artifact["folder"] or "main": artifact for artifact in manifest["plan"]["artifacts"]}
    this = artifacts[manifest["artifact"]]
    model, drafter = placeholder_paths(manifest["name"])
    trust_remote_code = manifest["plan"].get("trust_remote_code", False)
    recipe_path = f"{model}/{next(iter(this['shards']))}" if manifest.get("variant") else model
    loss, is_float = manifest["measurements"].get("evaluation"), this["bpw"] >= _FLOAT_BITS
    return {
        # A manifest leaves out the fields that have their defaults.
        "sections": {},
        "card": {},
        "companions": {},
        "outdated": False,
        "chat_template": "",
        **manifest,
        "ruin": ruin_warning(loss) if loss else None,
        "loss": loss,
        "chat": manifest["plan"].get("chat"),
        "is_embedding_model": manifest["source"]["metadata"].get("pipeline_tag") in _EMBEDDING_TASKS,
        "is_mostly_float": this.get("float_share", 0) > _MOSTLY_FLOAT_SHARE and not is_float,
        "this": this,
        "is_float": bool(manifest.get("variant")) and is_float,
        "main": artifacts.get("main"),
        "drafter": artifacts.get("mtp"),
        "model_path": model,
        "drafter_path": drafter,
        "generate": partial(generate_command, trust_remote_code=trust_remote_code),
        "repeat": repeat_command(manifest, recipe_path if "main" in artifacts else drafter),
        "python_lines": partial(python_lines, trust_remote_code=trust_remote_code),
        "embedding_lines": embedding_lines,
        "wording": wording,
        "method_title": method_title,
    }


def _finish_card(body: str, facts: Mapping[str, Any]) -> str:
    """Apply the publisher's template to the body, if there is one, and put the YAML metadata in front."""
    metadata = card_metadata(facts, facts["this"], facts["wording"])
    if "template" in facts["card"] and facts["artifact"] == "main":
        custom_metadata, body = fill_template(facts["card"]["template"], body, facts)
        metadata |= custom_metadata
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n\n{printable(body)}"


def render_plot(manifest: Mapping[str, Any]) -> str | None:
    """Draw the bits and the measurements of each layer as SVG. Return None if nothing was measured."""
    measurements, panels = manifest["measurements"], []
    if "sensitivity_by_layer" in measurements:
        sensitivity = measurements["sensitivity_by_layer"]
        panels.append(("Sensitivity: the estimated KL divergence that each layer adds at 4 bits", sensitivity))
    if "evaluation" in measurements:
        drift = measurements["evaluation"]["drift_by_layer"]
        panels.append(("Relative distance from the original's hidden states after each layer", drift))
    bits = ("Bits per weight on disk, by layer", manifest["plan"]["artifacts"][0]["bits_by_layer"])
    return bar_panels([bits, *panels]) if panels else None
