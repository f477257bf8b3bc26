"""Decides whether a published copy has the method and the figures that its config asks for.

The config and the copy's record may differ in three ways. Any method satisfies `auto`. A method that `auto` has chosen
satisfies a config that names that method. A copy may have figures that the config does not ask for.
"""

from dataclasses import replace

from hubquant.calibration.method import AUTO
from hubquant.mirroring.upstream import Upstream
from hubquant.mirroring.wanted import Copy
from hubquant.records.manifest import Manifest, MirrorSettings
from hubquant.records.provenance import Provenance


def wanted_provenance(copy: Copy, upstream: Upstream, made: Manifest) -> Provenance:
    """Return what the config asks for. A setting that `made` satisfies is taken from the record in `made`."""
    assert made.mirror
    record, asked = copy.record, copy.record.settings
    if _satisfies_auto(made, asked) if asked.method == AUTO else _has_named_method(made, copy):
        record = record.with_method_of(made.mirror)
    if asked.eval is None:
        record = record.with_evaluation(made.mirror.settings.eval)
    wanted = record.provenance(upstream.origin, upstream.hashes, copy.method.calibrated or asked.needs_calibration)
    return replace(wanted, chat_template=copy.chat_template)


def _satisfies_auto(made: Manifest, asked: MirrorSettings) -> bool:
    """Return whether the copy was made with the calibration settings that the config gives along with `auto`."""
    assert made.mirror
    recorded = made.mirror.settings
    if asked.measure and not (recorded.measure or made.settings.measure):
        return False
    if asked.calibration not in (None, recorded.calibration) and not made.mirror.may_lack_method:
        return False
    # `samples` and `seq_len` alone do not outdate a copy that is uncalibrated, or whose method was named.
    if not made.is_calibrated or not (asked.needs_calibration or made.settings.is_default_method):
        return True
    sizes = ((getattr(each, key) for each in (asked, recorded, made.settings)) for key in ("samples", "seq_len"))
    return all(wanted in (None, *known) for wanted, *known in sizes)


def _has_named_method(made: Manifest, copy: Copy) -> bool:
    """Return whether the copy was made with the method that the config names, and with that method's settings."""
    assert made.mirror
    asked, recorded, used = copy.record.settings, made.mirror.settings, made.settings.to_dict()
    wanted = {key: value for key, value in copy.method.record().items() if key not in ("calibration", "imatrix")}
    # Only a mirror's record has the hashes of local files.
    has_same_files = (asked.calibration, asked.imatrix) == (recorded.calibration, recorded.imatrix)
    has_same_settings = wanted.items() <= used.items() and asked.measure == made.settings.measure
    return has_same_settings and (has_same_files or not copy.method.calibrated)
