"""Chooses the file that a shared card recommends."""

from collections.abc import Mapping, Sequence
from typing import Any

from hubquant_cards.wording import LOSS_GRADES

_USUAL_BPW = 4.5


def recommend(by_size: Sequence[Mapping[str, Any]]) -> tuple[Mapping[str, Any], str]:
    """Return the variant to recommend and the reason, given each variant's template variables, the smallest first.

    The reason is "small loss", "least loss" or "usual size". It is empty if the variant should not be recommended,
    and only serves as the example in the card's commands.
    """
    current = [each for each in by_size if not each["outdated"]]
    usable = [each for each in current if not each["ruin"] and not each.get("held_back_by")]
    candidates = [each for each in usable if not each["is_float"]] or usable or current or list(by_size)
    measured = [each for each in candidates if each["loss"]]
    # A file that was not measured is a better guess than the measured ones only if it is larger than all of them.
    larger = candidates[candidates.index(measured[-1]) + 1 :] if measured else candidates
    if good := [each for each in measured if each["loss"]["kl"] < LOSS_GRADES["small"]]:
        chosen, reason = good[0], "small loss"
    elif larger:
        chosen, reason = min(larger, key=lambda each: abs(each["this"]["bpw"] - _USUAL_BPW)), "usual size"
    else:
        chosen, reason = min(measured, key=lambda each: each["loss"]["kl"]), "least loss"
    return chosen, reason if usable and len(by_size) > 1 else ""
