"""The loopback Hub's checks of a model card's front matter."""

import re

import yaml

FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
HUB_ID = r"(\w([\w.-]*\w)?/)?\w([\w.-]*\w)?"
LICENSE_ID = r"[a-z0-9][a-z0-9.-]*"
HTTPS_OR_FILE = r"https://\S+|\w[\w.-]*"
RELATIONS = "adapter|finetune|merge|quantized"


def card_metadata(text):
    match = FRONT_MATTER.match(text)
    metadata = yaml.safe_load(match[1]) if match else None
    return {} if metadata is None else metadata


def card_errors(text):
    try:
        metadata = card_metadata(text)
    except yaml.YAMLError as error:
        return [f"Invalid YAML in README.md: {error}"]
    if not isinstance(metadata, dict):
        return ["The metadata must be a mapping"]
    errors = [
        *_mismatches(metadata, "base_model", HUB_ID, "a model id from the Hub", many=True),
        *_mismatches(metadata, "base_model_relation", RELATIONS, f"one of {RELATIONS}"),
        *_mismatches(metadata, "license", LICENSE_ID, "a lower-case licence id", many=True),
        *_mismatches(metadata, "license_name", LICENSE_ID, "a lower-case name without spaces"),
        *_mismatches(metadata, "license_link", HTTPS_OR_FILE, "an https address or a file name"),
    ]
    if metadata.get("license") in ("other", ["other"]) and not metadata.get("license_name"):
        errors.append('"license_name" is required when "license" is "other"')
    return errors


def _mismatches(metadata, key, pattern, expected, many=False):
    if key not in metadata:
        return []
    values = metadata[key] if many and isinstance(metadata[key], list) else [metadata[key]]
    wrong = [value for value in values if not (isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII))]
    return [f'"{key}" with value "{value}" is not valid: it must be {expected}' for value in wrong]
