"""Remembers, on a side branch of its repo, that a copy measured over `max_kl`, so that it is not made in every run."""

from contextlib import suppress
from typing import Any

from hubquant.errors import HubquantError
from hubquant.json_text import dump_object, parse_object
from hubquant.mirroring.wanted import Copy, digest
from hubquant.publishing.side_branch import found_on_branch, kept_on_branch


def remember(copy: Copy, record: dict[str, Any], kl: float) -> None:
    with suppress(HubquantError):  # Then the next run makes the copy again, and finds the same.
        kept_on_branch(copy.repo, copy.variant, _file(record), lambda: dump_object({"kl": kl}))


def reason_to_hold_back(copy: Copy, record: dict[str, Any]) -> str | None:
    """Another source, other settings or a higher limit give the copy a new chance."""
    if copy.entry.max_kl and (found := found_on_branch(copy.repo, copy.variant, _file(record))):
        kl = float(parse_object(found, _file(record))["kl"])
        return None if kl <= copy.entry.max_kl else explanation(copy, kl)
    return None


def explanation(copy: Copy, kl: float) -> str:
    return (
        f"Its KL divergence is {kl:.4f}, which is over `max_kl` = {copy.entry.max_kl:g}, so its repo keeps what it had."
    )


def _file(record: dict[str, Any]) -> str:
    return f"held-back-{digest([record[key] for key in ('settings', 'weights', 'config')])}.json"
