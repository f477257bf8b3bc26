"""Builds the YAML metadata at the top of a card, by which the Hub lists a model."""

from collections.abc import Mapping
from typing import Any

from hubquant_cards.rendering import printable
from hubquant_cards.wording import FormatWording


def card_metadata(manifest: Mapping[str, Any], artifact: Mapping[str, Any], wording: FormatWording) -> dict[str, Any]:
    """Return the metadata of the card of one of the manifest's artifacts."""
    source, format, choices = manifest["source"], manifest["settings"]["format"], manifest["card"]
    metadata = source_metadata(source, choices)
    library = "transformers" if "transformers" in artifact["runtimes"] else wording.library
    metadata["library_name"] = library
    tags = [format, "quantized", "hubquant", *choices.get("tags", ()), *metadata.pop("tags", ())]
    if manifest["artifact"] == "mtp":
        tags += ["mtp", "speculative-decoding"]
        metadata.pop("pipeline_tag", None)  # A drafter cannot do any task alone.
    else:
        has_vision = "vision" in manifest.get("companions", ()) if manifest.get("variant") else artifact["vision"]
        metadata.setdefault("pipeline_tag", "image-text-to-text" if has_vision else "text-generation")
    return metadata | {"tags": list(dict.fromkeys(tags))}


def source_metadata(source: Mapping[str, Any], choices: Mapping[str, Any]) -> dict[str, Any]:
    """Return the card's metadata about the model itself, such as its licence. `choices` are the publisher's."""
    metadata = _lineage(source, choices)
    for key, value in source["metadata"].items():
        metadata[key] = printable(value) if isinstance(value, str) else [printable(item) for item in value]
    of_base, of_adapter = _licences(source), _licences(source.get("adapter") or source)
    if set(of_adapter) - set(of_base):  # The licences of the base and of the adapter both apply.
        metadata["license"] = [printable(name) for name in dict.fromkeys(of_base + of_adapter)]
    if "license" in choices:
        metadata = {key: value for key, value in metadata.items() if not key.startswith("license")}
        metadata["license"] = choices["license"]
    return metadata


def _licences(source: Mapping[str, Any]) -> list[str]:
    named = source["metadata"].get("license", [])
    return [named] if isinstance(named, str) else list(named)


def _lineage(source: Mapping[str, Any], choices: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata that places the model in the Hub's model tree."""
    adapter = source.get("adapter")
    if base := choices.get("base_model"):
        names = [choices.get("name", "")] if adapter else [choices.get("name", ""), source["name"]]
        is_the_base = base.rpartition("/")[2].lower() in map(str.lower, names)
        return {"base_model": base, "base_model_relation": "quantized" if is_the_base else "finetune"}
    repos = [part["repo"] for part in (source, adapter) if part and part["repo"]]
    if not repos:
        return {}
    # If the adapter has no repo to list, the model must not pass for a quantized copy of the base alone.
    relation = "finetune" if adapter and not adapter["repo"] else "quantized"
    return {"base_model": repos if len(repos) > 1 else repos[0], "base_model_relation": relation}
