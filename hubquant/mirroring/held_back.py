"""Remembers that a copy has measured over its KL limit, in a file on the side branch of the copy's repo."""

from contextlib import suppress

import msgspec
from msgspec.structs import replace

from hubquant.calibration.method import AUTO, IMATRIX, RTN
from hubquant.checkpoints.source_hashes import hash_json
from hubquant.errors import HubquantError
from hubquant.json_text import dump_object, parse_object
from hubquant.mirroring.upstream import Upstream
from hubquant.mirroring.wanted import Copy
from hubquant.output.publishing.side_branch import put_on_branch, read_from_branch
from hubquant.pipeline.evaluation_request import RUINED_KL
from hubquant.records.manifest import MirrorSettings


class _HeldBack(msgspec.Struct):
    """The file on a side branch that records a measurement over the limit."""

    kl: float
    files: str | None = None  # A hash of the source's config and tokenizer. Earlier releases stored none.


def record_held_back(copy: Copy, upstream: Upstream, kl: float) -> None:
    """Record that a copy measured over its limit, so that later runs do not convert it again."""
    with suppress(HubquantError):  # Without the record, the next run only repeats the conversion.
        content = dump_object(msgspec.to_builtins(_HeldBack(kl, hash_json(upstream.runtime_files))))
        put_on_branch(copy.repo, copy.variant, _held_back_file(copy.record.settings, upstream), content)


def reason_to_hold_back(copy: Copy, upstream: Upstream) -> str | None:
    """Return why an earlier run held the copy back, or None if the source, the settings or the limit allow a retry."""
    if not (copy.evaluation and (record := _find_held_back(copy, upstream))):
        return None
    is_over = record.kl > copy.entry.max_kl if copy.entry.max_kl else record.kl >= RUINED_KL
    is_current = record.files in (None, hash_json(upstream.runtime_files))
    return held_back_reason(copy, record.kl) if is_current and is_over else None


def held_back_reason(copy: Copy, kl: float) -> str:
    """Return the reason for not publishing a copy with this KL divergence."""
    fact, outcome = f"Its KL divergence is {kl:.4f}", "so its repo keeps what it had."
    if copy.entry.max_kl:
        return f"{fact}, which is over `max_kl` = {copy.entry.max_kl:g}, {outcome}"
    return (
        f'{fact}. At {RUINED_KL:g} or more a copy is of little use, {outcome} Use `method = "best"` or a larger '
        "preset. To publish it all the same, give a `max_kl` that allows it, or `eval = false`."
    )


def _find_held_back(copy: Copy, upstream: Upstream) -> _HeldBack | None:
    """Return the record that an earlier run with this config has left. That run may predate the method `auto`."""

    def read(settings: MirrorSettings) -> _HeldBack | None:
        content = read_from_branch(copy.repo, copy.variant, file := _held_back_file(settings, upstream))
        return msgspec.convert(parse_object(content, file), _HeldBack) if content else None

    asked = copy.record.settings
    if (record := read(asked)) or asked.method != AUTO or not copy.entry.max_kl:
        return record
    plain = replace(asked, method=RTN, calibration=None, samples=None, seq_len=None)
    record = read(replace(asked, method=IMATRIX) if asked.measure else plain)
    return record if record and record.files is None else None  # A record with `files` is for a named method.


def _held_back_file(settings: MirrorSettings, upstream: Upstream) -> str:
    """Return the record's file name, which changes with the settings and the source's weights."""
    made_from = [settings.to_dict(), upstream.hashes.weights, upstream.hashes.weight_config]
    return f"held-back-{hash_json(made_from)}.json"
