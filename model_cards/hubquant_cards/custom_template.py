"""Fills a publisher's custom card, which is Markdown with a few `{{ name }}` placeholders.

Jinja is not used for this, because the template travels in hubquant.json, and a downloaded folder must not run code.
"""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from hubquant_cards.rendering import escape_markdown, format_size
from hubquant_cards.wording import preset_label

_PLACEHOLDER_NAMES = ("card", "body", "name", "repo", "source", "preset", "format", "method", "size", "kl")
# The Hub takes only text under these keys, so a value such as 1.10 must not be read as a number.
_TEXT_KEYS = ("language", "tags", "license", "license_name", "datasets", "base_model", "model_name")
_PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^---[ \t]*$\n*", re.DOTALL | re.MULTILINE)


class _MetadataLoader(yaml.SafeLoader):
    """A YAML loader that keeps text as text. PyYAML would read `no` as false, `010` as 8 and `12:30` as 750."""

    yaml_implicit_resolvers: dict[Any, Any] = {}


for _tag, _pattern in {
    "bool": "true|True|TRUE|false|False|FALSE",
    "null": "~|null|Null|NULL|",
    "int": "0|-?[1-9][0-9]*",
    "float": r"-?(0|[1-9][0-9]*)\.[0-9]+([eE][-+][0-9]+)?",
    "merge": "<<",
}.items():
    _MetadataLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"({_pattern})\Z"), None)


def check_template(template: str) -> None:
    """Raise ValueError, with the reason, if a template has an unknown placeholder or bad metadata."""
    if unknown := [name for name in _PLACEHOLDER.findall(template) if name not in _PLACEHOLDER_NAMES]:
        raise ValueError(f"{{{{ {unknown[0]} }}}} is no placeholder. Use one of {', '.join(_PLACEHOLDER_NAMES)}")
    _split_front_matter(template)


def template_metadata(template: str) -> dict[str, Any]:
    """Return the metadata at a template's top, which overrides the card's."""
    return _split_front_matter(template)[0]


def fill_template(template: str, card: str, facts: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """Return the template's metadata, and its text with the placeholders filled. `card` is the default card's text."""
    metadata, text = _split_front_matter(template)
    loss = facts["loss"]
    values = {
        "card": card.strip(),
        "body": card.partition("\n")[2].strip(),
        "name": escape_markdown(facts["name"]),
        "repo": facts["model_path"],
        "source": escape_markdown(facts["source"]["repo"] or facts["source"]["name"]),
        "preset": escape_markdown(preset_label(facts)),
        "format": facts["settings"]["format"],
        "method": escape_markdown(facts["settings"]["method"]),
        "size": format_size(facts["this"]["weight_bytes"]),
        "kl": f"{loss['kl']:.4f}" if loss else "not measured",
    }
    text = _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text).strip()
    if facts["ruin"] and facts["ruin"] not in text:
        text = f"> [!WARNING]\n> {facts['ruin']}\n\n{text}"
    return metadata, f"{text}\n\n"


def _split_front_matter(template: str) -> tuple[dict[str, Any], str]:
    """Return a template's parsed YAML metadata, and the text after the metadata."""
    if not (match := _FRONT_MATTER.match(template)):
        return {}, template
    try:
        metadata = yaml.load(match[1], _MetadataLoader) or {}
        as_written = yaml.load(match[1], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"its metadata is not valid YAML ({' '.join(str(error).split())})") from error
    if not isinstance(metadata, dict):
        raise ValueError("what stands between its first two --- lines is not a list of `key: value`")
    metadata |= {key: as_written[key] for key in _TEXT_KEYS if metadata.get(key) is not None and key in as_written}
    return metadata, template[match.end() :]
