"""Parses and checks a source's generation settings, such as its end token and its temperature."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from hubquant.errors import InputError

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_NUMERIC_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_length", "max_new_tokens")


def parse_numbers(
    settings: Mapping[str, Any], file: str, keys: Iterable[str] = TOKEN_IDS + _NUMERIC_SETTINGS
) -> dict[str, Any]:
    """Return generation settings with quoted numbers such as "2" parsed, because loaders fail on them or ignore them.

    Raises InputError if one of `keys` has a value that is not a number.
    """
    numbers = dict(settings)
    for key in (key for key in keys if settings.get(key) is not None):
        kind: Any = int | list[int] if key in TOKEN_IDS else int | float
        try:
            numbers[key] = msgspec.convert(settings[key], kind, strict=False)
        except msgspec.ValidationError as error:
            wanted = "the token's id, or a list of ids," if key in TOKEN_IDS else "a number"
            raise InputError(f"{key} in {file} is {settings[key]!r:.80}. Write {wanted} there.") from error
    return numbers


def check_generation_config(settings: Mapping[str, Any], file: str) -> None:
    """Raise InputError for the common mistakes that make transformers' `GenerationConfig` raise."""
    numbers = parse_numbers(settings, file, ("max_new_tokens", "num_return_sequences", "num_beams"))
    if (length := numbers.get("max_new_tokens")) is not None and length <= 0:
        raise InputError(f"max_new_tokens in {file} is {length}. Remove it, or write a number above 0.")
    answers, beams = numbers.get("num_return_sequences") or 1, numbers.get("num_beams") or 1
    if answers > max(beams, 1) and (beams > 1 or not settings.get("do_sample")):
        raise InputError(
            f"num_return_sequences in {file} is {answers}, which needs as many num_beams, or do_sample without beams. "
            "Remove it."
        )
    if settings.get("early_stopping") not in (None, True, False, "never"):
        raise InputError(f'early_stopping in {file} is not true, false or "never". Write one of these.')
