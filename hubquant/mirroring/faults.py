"""Decides which failed conversions to remember, so that later runs do not download a faulty source again."""

import math
from datetime import timedelta

from hubquant.errors import SourceValueError, TooLossy, UnsupportedError, VerificationError
from hubquant.mirroring.state import Fault, now
from hubquant.mirroring.upstream import Upstream
from hubquant.mirroring.wanted import Copy
from hubquant.records.provenance import hash_values

_RETRY_INTERVAL = timedelta(days=30)


def fault_of(error: Exception, copy: Copy, upstream: Upstream, earlier: Fault | None) -> Fault | None:
    """Return what to remember of a failed conversion, or None if the Hub, the network or the machine is to blame.

    A wrong shard or a KL divergence of NaN may come from a bad source or from a failing device. So after either one,
    the next run tries again, and later runs try once a month.
    """
    key = _key(copy, upstream)
    if isinstance(error, SourceValueError):
        return Fault(key=key, reason=str(error))
    is_not_finite = isinstance(error, TooLossy) and not math.isfinite(error.kl)
    if not (is_not_finite or isinstance(error, VerificationError | UnsupportedError)):
        return None
    reason = f"Its KL divergence measured as {error.kl}." if isinstance(error, TooLossy) else str(error)
    is_repeated = earlier and earlier.key == key
    return Fault(key=key, reason=reason, retry_at=now() + _RETRY_INTERVAL if is_repeated else now())


def reason_not_to_retry(fault: Fault | None, copy: Copy, upstream: Upstream) -> str | None:
    """Return why an earlier failure still stands, or None if the conversion should be tried."""
    if not fault or fault.key != _key(copy, upstream) or (fault.retry_at and fault.retry_at <= now()):
        return None
    until = f"on {fault.retry_at:%Y-%m-%d}, " if fault.retry_at else ""
    return (
        f"It failed before: {fault.reason} It is tried again {until}when the source or a setting changes, or with "
        f"--only {copy.source} --force."
    )


def _key(copy: Copy, upstream: Upstream) -> str:
    """Hash the inputs of a conversion. An edit of the source's card does not count."""
    files = sorted(upstream.runtime_files.items())
    return hash_values(copy.record.settings.to_dict(), copy.entry.eval, upstream.hashes.weights, files)
