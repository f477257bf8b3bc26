"""The parts of a config.json that must not be followed."""

from collections.abc import Mapping
from typing import Any


def without_code(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keys that name code: the repo's own, or a kernel on the Hub that transformers would fetch and run."""

    def is_code(key: str, value: Any) -> bool:
        return key in ("auto_map", "model_file") or ("_implementation" in key and "/" in str(value))

    kept = {key: value for key, value in config.items() if not is_code(key, value)}
    return {key: without_code(value) if isinstance(value, Mapping) else value for key, value in kept.items()}
