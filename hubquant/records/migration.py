"""Upgrades a manifest from format version 1 to the current version."""

from typing import Any

import msgspec

from hubquant.records.files import CARD, CONFIG, is_model_file, is_read_by_runtimes
from hubquant.records.provenance import SourceHashes, hash_values, side_files_hash


class _MirrorState(msgspec.Struct):
    weights: str = ""
    config: str = ""
    files: dict[str, str] = {}
    settings: dict[str, Any] = {}


class _Format1(msgspec.Struct):
    """The fields in which format 1 recorded its source. The earliest manifests have none but `mirror`."""

    file_checksums: dict[str, str] = {}
    mirror: _MirrorState | None = None
    source_rows: dict[str, str] = {}
    source_config: str = ""
    source_config_file: str = ""
    source_tokenizer: str = ""
    siblings: list[dict[str, Any]] = []


def from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Gather the hashes of the source under `source_hashes`, and mark the outdated variants as the card did."""
    latest = msgspec.convert(record, _Format1)

    def migrated(variant: dict[str, Any]) -> dict[str, Any]:
        old = msgspec.convert(variant, _Format1)
        has_same_rows = all(latest.source_rows.get(id, row) == row for id, row in old.source_rows.items())
        has_same_files = (old.source_config, old.source_tokenizer) == (latest.source_config, latest.source_tokenizer)
        hashes = msgspec.to_builtins(_hashes(old))
        if old.mirror and old.mirror.settings.get("method") == "rtn":  # That was the default.
            variant = variant | {"mirror": variant["mirror"] | {"may_lack_method": True}}
        return variant | {"source_hashes": hashes, "outdated": not (has_same_rows and has_same_files)}

    return migrated(record) | {"siblings": [migrated(sibling) for sibling in latest.siblings]}


def _hashes(old: _Format1) -> SourceHashes:
    """Translate the hashes. Only a mirror recorded a hash of all weights, and each side file's hash on the Hub."""
    side_files = old.source_tokenizer or side_files_hash(old.file_checksums)
    if old.mirror:
        files = {file: value for file, value in old.mirror.files.items() if not file.endswith(CARD)}
    else:  # A file that is no longer copied, such as training data, stays listed so that a refresh removes it.
        generated = {file for file in old.file_checksums if is_model_file(file) and not is_read_by_runtimes(file)}
        files = {file: value for file, value in old.file_checksums.items() if file not in generated}
        files[CONFIG] = old.source_config_file
    return SourceHashes(
        weights=old.mirror.weights if old.mirror else "",
        files=files,
        weight_config=old.mirror.config if old.mirror else "",
        run_config=old.source_config,
        runtime_files=hash_values(old.source_config_file, side_files) if old.source_config_file else "",
        rows=old.source_rows,
    )
