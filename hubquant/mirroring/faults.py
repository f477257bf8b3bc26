"""Decides which failures of a conversion are the source's own, so that later runs do not download it in vain."""

import math
from datetime import timedelta

from hubquant.errors import SourceValueError, TooLossy, UnsupportedError, VerificationError
from hubquant.mirroring.state import Fault, now
from hubquant.mirroring.upstream import Upstream
from hubquant.mirroring.wanted import Copy
from hubquant.records.files import CONFIG, is_read_by_runtimes
from hubquant.records.provenance import hash_values

_REST = timedelta(days=30)


def fault_of(error: Exception, copy: Copy, upstream: Upstream, earlier: Fault | None) -> Fault | None:
    """Return what to remember of a failed conversion, or None if the Hub, the network or the machine is to blame.

    A failing device gives a wrong shard or a figure of NaN as readily as a bad source does. So such a conversion is
    tried once more at once, and after that once in a month.
    """
    key = _key(copy, upstream)
    if isinstance(error, SourceValueError):
        return Fault(key=key, reason=str(error))
    is_not_finite = isinstance(error, TooLossy) and not math.isfinite(error.kl)
    if not (is_not_finite or isinstance(error, VerificationError | UnsupportedError)):
        return None
    reason = f"Its KL divergence measured as {error.kl}." if isinstance(error, TooLossy) else str(error)
    return Fault(key=key, reason=reason, retry_at=now() + _REST if earlier and earlier.key == key else now())


def reason_not_to_retry(fault: Fault | None, copy: Copy, upstream: Upstream) -> str | None:
    if not fault or fault.key != _key(copy, upstream) or (fault.retry_at and fault.retry_at <= now()):
        return None
    until = f"on {fault.retry_at:%Y-%m-%d}, " if fault.retry_at else ""
    return (
        f"It failed before: {fault.reason} It is tried again {until}when the source or a setting changes, or with "
        f"--only {copy.source} --force."
    )


def _key(copy: Copy, upstream: Upstream) -> str:
    """Hash what a conversion computes from. An edit of the source's card does not count."""
    hashes = upstream.hashes
    files = sorted(item for item in hashes.files.items() if item[0] == CONFIG or is_read_by_runtimes(item[0]))
    return hash_values(copy.record.settings.to_dict(), copy.entry.eval, hashes.weights, files)
