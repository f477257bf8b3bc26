"""Recognises a conversion that an earlier run has finished, in its folder or on the Hub, and adds what it lacks."""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import msgspec

from hubquant.errors import InputError, VerificationError
from hubquant.execution.active import tokenizer_digest
from hubquant.execution.checking import check_outputs
from hubquant.execution.evaluating import Evaluator, hold_back
from hubquant.execution.machine import Sessions
from hubquant.execution.planned import PlannedConversion
from hubquant.execution.pushing import push_finished
from hubquant.execution.sinks import Sink
from hubquant.progress import Progress
from hubquant.records.checksum import file_checksum
from hubquant.records.files import CARD
from hubquant.records.manifest import Manifest
from hubquant.records.reports import Conversion, Evaluation, PlanReport, Published, VerifyReport
from hubquant.sources.side_files import read_side_files
from hubquant.verification.integrity import StoredArtifact, open_outputs
from hubquant.writing.artifact import record_measurements
from hubquant.writing.replacing import manifest_in

_CHECKED_EARLIER = "An earlier run has checked and published these files."


def reused(planned: PlannedConversion, sink: Sink, sessions: Sessions, progress: Progress) -> Conversion | None:
    """The result of the earlier run, evaluated and published if that is asked for. None if it must be made."""
    if sink.force:
        return None
    local, (remote, published) = _variant(manifest_in(sink.folder), planned), _on_the_hub(planned, sink)
    if not (manifest := local or remote):
        return None
    planned, _, evaluator = sessions.runners_for(planned)
    if not _is_made_as(manifest, planned):
        return None
    if local:
        if not (verification := _verified(sink.folder, planned, progress)):
            return None
        progress.say(f"{planned.title} is already made")
        manifest = _completed(sink.folder, planned, evaluator, progress)
    elif manifest == _as_asked(manifest, planned) and (not evaluator or evaluator.has_given(manifest.evaluation)):
        progress.say(f"{planned.title} is already published")
        verification = VerifyReport(len(manifest.tensors), sum(manifest.shards.values()), 0, [_CHECKED_EARLIER])
    else:
        return None
    evaluation = msgspec.convert(manifest.evaluation, Evaluation | None)
    hold_back(evaluation, planned.evaluation, sink.folder)
    if sink.destination and not (remote and _contents(remote) == _contents(manifest)):
        published = push_finished(_outputs(sink.folder, planned), sink.folder, sink.destination, progress)
    report = msgspec.convert(asdict(planned.report) | manifest.plan, PlanReport)
    return Conversion(sink.folder, report, verification, evaluation, published, 0.0, bool(local), reused=True)


def _variant(latest: Manifest | None, planned: PlannedConversion) -> Manifest | None:
    return latest.variant_named(planned.variant) if latest else None


def _on_the_hub(planned: PlannedConversion, sink: Sink) -> tuple[Manifest | None, list[Published]]:
    """The manifest of the rung's main repo, if all of its repos are whole and as private as is asked."""
    if not sink.destination:
        return None, []
    from hubquant.sources.hub_repo import HubRepo
    from hubquant.sources.published import published_manifest

    main, manifest, published = sink.destination.repo_for(planned.report.name), None, []
    for artifact in reversed(planned.plan.artifacts):
        try:
            repo = HubRepo(f"{main}-{artifact.folder}" if artifact.folder else main, None)
        except InputError:
            return None, []
        manifest = _variant(published_manifest(repo), planned)
        is_whole = manifest and all(repo.files.get(f) == size for f, size in manifest.files.items() if f != CARD)
        if not is_whole or sink.destination.private == repo.is_public:
            return None, []
        published.append(Published(repo.repo, repo.url, repo.commit, not repo.is_public))
    return manifest, published


def _is_made_as(old: Manifest, planned: PlannedConversion) -> bool:
    """Whether it has this source, these files of it and these settings. Another version of hubquant will do.

    Measured widths are not known yet, so with those it cannot be told whether a recipe has changed.
    """
    new = next(iter(planned.manifests("cpu").values()))
    files = read_side_files(planned.source.store, planned.report.source)
    expected = planned.copied(files)
    return (
        old.replaces(new)
        and [part.commit for part in old.source.parts] == [part.commit for part in new.source.parts]
        and (old.name, old.source_config_file) == (new.name, new.source_config_file)
        and old.settings | {"backend": ""} == new.settings | {"backend": ""}
        and old.measurements.get("calibration") == new.measurements.get("calibration")
        and (not planned.recipe if planned.method.settings.measure else old.schemes == new.schemes)
        and old.source_tokenizer in ("", tokenizer_digest(files))
        and all(old.file_checksums.get(file) == file_checksum(file, data) for file, data in expected.items())
    )


def _outputs(folder: Path, planned: PlannedConversion) -> list[StoredArtifact]:
    return [each for each in open_outputs(folder) if each.manifest.variant == planned.variant]


def _verified(folder: Path, planned: PlannedConversion, progress: Progress) -> VerifyReport | None:
    try:
        outputs = _outputs(folder, planned)
        if len(outputs) == len(planned.plan.artifacts) and not _has_newer_source(outputs[0], planned):
            report = check_outputs(outputs, lambda _: (planned.source, planned.inventory), None, Progress())
            return replace(report, notes=[])
    except (InputError, VerificationError) as error:
        progress.warn(f"{planned.title} is made again. {error}")
    return None


def _has_newer_source(output: StoredArtifact, planned: PlannedConversion) -> bool:
    """A folder has no commit, and its fingerprint is of a few rows only."""
    source, written = planned.source, output.folder.path / output.shards[0]
    if all(part.commit for part in planned.report.source.parts) or not written.exists():
        return False
    paths = filter(None, map(source.store.local_path, {f for each in source.tensors.values() for f in each.files}))
    return any(path.stat().st_mtime > written.stat().st_mtime for path in paths)


def _as_asked(manifest: Manifest, planned: PlannedConversion) -> Manifest:
    """With the choices that change only the card."""
    return replace(manifest, card={**planned.card}, plan=planned.plan_record_for(manifest))


def _completed(folder: Path, planned: PlannedConversion, evaluator: Evaluator | None, progress: Progress) -> Manifest:
    """Gives the folder the card and the evaluation that are now asked for, and returns its manifest."""
    manifest = _outputs(folder, planned)[0].manifest
    if manifest != _as_asked(manifest, planned):
        for note in record_measurements(folder, _as_asked(manifest, planned)):
            progress.warn(note)
    if evaluator and not evaluator.has_given(manifest.evaluation):
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
            for note in evaluator.run(_outputs(folder, planned)[0], Path(scratch)).notes:
                progress.warn(note)
    return _outputs(folder, planned)[0].manifest


def _contents(manifest: Manifest) -> object:
    return manifest.tensors, manifest.measurements, manifest.card, manifest.plan
