"""Renders a model card and its metadata from a manifest, and puts the repos' names into a card that is published."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import yaml

from hubquant_cards.custom_template import fill_template
from hubquant_cards.ollama import ollama_commands, ollama_variant
from hubquant_cards.plot import bar_panels
from hubquant_cards.recommending import recommend
from hubquant_cards.rendering import escape_markdown, printable, render
from hubquant_cards.sizes_table import common_context, comparable
from hubquant_cards.tags import fetch_suffix
from hubquant_cards.usage import download_command, embedding_lines, generate_command, python_lines, repeat_command
from hubquant_cards.wording import FormatWording, explain_loss, ruin_warning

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
    needed = [*suggested["this"]["shards"], *([projector["file"]] if projector else [])]
    shared_facts = {
        "projector": projector,
        "variants": by_size,
        "other_files": other_files,
        "outdated_variants": [facts["variant"] for facts in by_size if facts["outdated"]],
        "suggested": suggested,
        "reason": reason,
        "download": download_command(first["model_path"], [*needed, "hubquant.json"], first["name"]),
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
    model, drafter = _placeholders(manifest["name"])
    trust_remote_code = manifest["plan"].get("trust_remote_code", False)
    recipe_path = f"{model}/{next(iter(this['shards']))}" if manifest.get("variant") else model
    loss, is_float = manifest["measurements"].get("evaluation"), this["bpw"] >= _FLOAT_BITS
    return {
        "sections": {},
        "card": {},
        "companions": {},
        "outdated": False,
        "chat_template": "",
        **manifest,
        "ruin": ruin_warning(loss) if loss else None,
        "loss": loss,
        "chat": manifest["plan"].get("chat"),
        "meaning": explain_loss(loss) if loss else None,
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
    metadata = _metadata(facts, facts["this"], facts["wording"])
    if "template" in facts["card"] and facts["artifact"] == "main":
        custom_metadata, body = fill_template(facts["card"]["template"], body, facts)
        metadata |= custom_metadata
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n\n{printable(body)}"


def render_plot(manifest: Mapping[str, Any]) -> str | None:
    """Draw the bits and the measurements of each layer as SVG. Return None if nothing was measured."""
    measurements, panels = manifest["measurements"], []
    if "sensitivity_by_layer" in measurements:
        panels.append(
            (
                "Sensitivity: the estimated KL divergence that a layer adds at 4 bits",
                measurements["sensitivity_by_layer"],
            )
        )
    if "evaluation" in measurements:
        drift = measurements["evaluation"]["drift_by_layer"]
        panels.append(("Relative distance from the source's hidden states after each layer", drift))
    bits = ("Bits per weight on disk, by layer", manifest["plan"]["artifacts"][0]["bits_by_layer"])
    return bar_panels([bits, *panels]) if panels else None


def with_repos(card: str, name: str, model_repo: str, drafter_repo: str) -> str:
    """Return the card for publishing, with the repos' names in its title and commands. The user's edits stay."""
    model, drafter = _placeholders(name)
    card = _replace_title(card, name, model_repo.rpartition("/")[2])
    return card.replace(drafter, drafter_repo).replace(model, model_repo)


def without_repos(card: str, name: str, model_repo: str, drafter_repo: str) -> str:
    """Undo `with_repos`: return a published card with the local title and paths again."""
    model, drafter = _placeholders(name)
    card = _replace_title(card, model_repo.rpartition("/")[2], name)
    for repo, placeholder in ((drafter_repo, drafter), (model_repo, model)):
        # In Ollama's command the repo follows `hf.co/`. In a recipe's path, a GGUF file follows the repo.
        whole_repo = rf"(?:(?<![\w./-])|(?<= hf\.co/)){re.escape(repo)}(?:(?![\w./-])|(?=/\S+\.gguf))"
        card = re.sub(whole_repo, placeholder, card)
    return card


def _replace_title(card: str, old: str, new: str) -> str:
    title = rf"^# {re.escape(escape_markdown(old))}(?=(-mtp)?\r?$)"
    return re.sub(title, lambda _: f"# {escape_markdown(new)}", card, count=1, flags=re.MULTILINE)


def _placeholders(name: str) -> tuple[str, str]:
    """Return the paths that stand for the model and for its drafter in a card that is not published."""
    return f"path/to/{name}", f"path/to/{name}/mtp"


def _metadata(manifest: Mapping[str, Any], artifact: Mapping[str, Any], wording: FormatWording) -> dict[str, Any]:
    """Return the card's YAML metadata for the Hub."""
    source, format, card_options = manifest["source"], manifest["settings"]["format"], manifest["card"]
    metadata = source_metadata(source, card_options)
    library = "transformers" if "transformers" in artifact["runtimes"] else wording.library
    metadata["library_name"] = library
    tags = [format, "quantized", "hubquant", *card_options.get("tags", ()), *metadata.pop("tags", ())]
    if manifest["artifact"] == "mtp":
        tags += ["mtp", "speculative-decoding"]
        metadata.pop("pipeline_tag", None)  # A drafter cannot do any task alone.
    else:
        sees = "vision" in manifest.get("companions", ()) if manifest.get("variant") else artifact["vision"]
        metadata.setdefault("pipeline_tag", "image-text-to-text" if sees else "text-generation")
    return metadata | {"tags": list(dict.fromkeys(tags))}


def source_metadata(source: Mapping[str, Any], card_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the card's metadata about the model itself, such as its base model and its licence."""
    metadata = _lineage(source, card_options)
    for key, value in source["metadata"].items():
        metadata[key] = printable(value) if isinstance(value, str) else [printable(item) for item in value]
    licences = [_licences(part) for part in (source, source.get("adapter") or source)]
    if {*licences[1]} - {*licences[0]}:  # The licences of the base and of the adapter both apply.
        metadata["license"] = [printable(name) for name in dict.fromkeys(licences[0] + licences[1])]
    if "license" in card_options:
        metadata = {key: value for key, value in metadata.items() if not key.startswith("license")}
        metadata["license"] = card_options["license"]
    return metadata


def _licences(source: Mapping[str, Any]) -> list[str]:
    named = source["metadata"].get("license", [])
    return [named] if isinstance(named, str) else list(named)


def _lineage(source: Mapping[str, Any], card_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata that places the model in the Hub's model tree. `card_options` come from the publisher."""
    adapter = source.get("adapter")
    if base := card_options.get("base_model"):
        names = [card_options.get("name", "")] if adapter else [card_options.get("name", ""), source["name"]]
        is_the_base = base.rpartition("/")[2].lower() in map(str.lower, names)
        return {"base_model": base, "base_model_relation": "quantized" if is_the_base else "finetune"}
    repos = [part["repo"] for part in (source, adapter) if part and part["repo"]]
    if not repos:
        return {}
    # If the adapter has no repo to list, the model must not pass for a quantized copy of the base alone.
    relation = "finetune" if adapter and not adapter["repo"] else "quantized"
    return {"base_model": repos if len(repos) > 1 else repos[0], "base_model_relation": relation}
