"""Decides whether a copy from an earlier run is kept, refreshed or converted again.

The copy may be in its folder or on the Hub. `refreshing.py` does the refreshing.
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace

import msgspec
from msgspec import structs

from hubquant import pipeline
from hubquant.checkpoints.side_files import read_side_files
from hubquant.checkpoints.source_hashes import hash_weights
from hubquant.errors import InputError, Outdated, VerificationError
from hubquant.output.generated_files import card_files
from hubquant.output.integrity import StoredArtifact, open_outputs
from hubquant.output.reconciling.contents import Contents, folder_contents
from hubquant.output.reconciling.reconcile import Wanted
from hubquant.output.reconciling.staleness import needed_work
from hubquant.output.source_checks import open_reference
from hubquant.pipeline.calibrating import SessionPool, open_calibration, open_evaluator
from hubquant.pipeline.defaults import with_defaults
from hubquant.pipeline.evaluation_request import check_max_kl, exceeded_limit
from hubquant.pipeline.finished_evaluation import evaluate_finished, record_limit, request_for_finished
from hubquant.pipeline.output_checks import check_outputs
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.refreshing import (
    may_tokenize_differently,
    refresh_folder,
    refreshed_artifacts,
    restore_companions,
    with_release_defaults,
)
from hubquant.pipeline.sinks import Sink
from hubquant.pipeline.writing.resources import Resources
from hubquant.progress import Progress
from hubquant.records.manifest import Manifest
from hubquant.records.provenance import (
    Change,
    Provenance,
    Work,
    diff,
    is_same_commit,
)
from hubquant.records.results import Conversion, Evaluation, PlanReport, Published, VerifyReport

_CHECKED_EARLIER = "An earlier run has checked and published these files."
# Under another chat template, a calibration text counts as the same if it has this share of the old phrases.
_SHARED_PHRASES = 0.25
_LENGTH_TOLERANCE = 0.1


def reuse_finished(
    planned: PlannedConversion, sink: Sink, sessions: SessionPool, progress: Progress, coming: Collection[str] = ()
) -> Conversion | None:
    """Return the result of an earlier run if that rung is kept, or None if it must be converted.

    A rung is kept if `--force` is not given, its folder or repo holds it, and `needed_work` finds the source's weights
    and the settings unchanged. In a folder it must also pass verification. A kept rung is still refreshed, evaluated
    and published if the options ask for that. Any method satisfies `auto`, so the model is opened only for what the
    user has asked for, or to measure a folder before its first push. `coming` are the variants of the later rungs.
    """
    places = find_finished(planned, sink)
    if not (places and (made := places[0].variant_named(planned.variant))):
        return None
    planned = with_release_defaults(planned, made)
    if len(places) < len(planned.plan.artifacts):
        return None
    places = places[: len(planned.plan.artifacts)]  # The plan may have lost its drafter.

    side_files = read_side_files(planned.source.store, planned.report.source)
    planned = _with_calibration_text(planned.with_side_files(side_files), made, sessions)
    try:
        _check_options_given_with_auto(planned, made, sessions)
        # Hashing a local source may mean reading it. So the cheap comparisons come first, and may raise `Outdated`.
        _keep_or_refresh(planned, places)
        planned = planned.with_weights_hash(progress)
        _check_unhashed_weights(planned, places[0])
        change = _keep_or_refresh(planned, places)
        refreshed = []
        if change.work is Work.REFRESH:
            if restore_companions(planned, places[0], sink, sessions.resources, progress):
                places = find_finished(planned, sink)
            refreshed = [replace(each, coming=coming) for each in refreshed_artifacts(planned, side_files, places)]
            progress.say(f"Refreshing {planned.title}. {change.reason}")
        if places[0].is_repo:
            result = _reuse_published(planned, sink, places, refreshed, sessions, progress)
            return replace(result, refreshed=bool(refreshed))
        if refreshed:
            refresh_folder(planned, places[0], sink.folder, refreshed, sessions.resources.max_disk, progress)
    except Outdated as reason:
        progress.say(f"{planned.title} is converted again. {reason}")
        return None
    return _reuse_folder(planned, sink, bool(refreshed), coming, sessions, progress)


def refresh_if_changed(
    planned: PlannedConversion, sink: Sink, resources: Resources, progress: Progress
) -> Conversion | None:
    """Refresh the copy of a single conversion if it needs that. Otherwise return None, and the caller converts.

    A copy needs a refresh if its template, the source's small files or the card's choices have changed, or if a refresh
    was stopped. `--chat-template` counts even if the copy has that template, so that the command can be repeated.
    """
    try:
        places = find_finished(planned, sink)
    except InputError:  # The conversion meets this fault too, and then says what becomes of any stopped work.
        return None
    if not (places and (made := places[0].variant_named(planned.variant))):
        return None
    side_files = read_side_files(planned.source.store, planned.report.source)
    wanted = replace(_provenance(planned.with_side_files(side_files)), settings=made.provenance.settings)
    work = diff(made.provenance, wanted).work
    in_journal = (each.header_checksums for each in places[0].interrupted if each.tensors == made.tensors)
    is_unfinished = made.has_old_terms or made.outdated or any(each != made.header_checksums for each in in_journal)
    if work is Work.REFRESH or (work is Work.KEEP and (planned.gives_template or is_unfinished)):
        return reuse_finished(planned, sink, SessionPool.with_all_memory(resources, {}, progress), progress)
    return None


def find_finished(planned: PlannedConversion, sink: Sink) -> Sequence[Contents]:
    """Return each artifact's folder if its weights are there, and otherwise its repo. `--force` finds nothing."""
    if sink.force:
        return []
    places = [folder_contents(sink.folder / artifact.folder) for artifact in planned.plan.artifacts]
    made = places[0].variant_named(planned.variant)
    if sink.destination and not (made and made.shards.keys() & places[0].files.keys()):
        return pipeline.pushing.find_published(planned, sink.destination)
    return places


def _provenance(planned: PlannedConversion) -> Provenance:
    return next(iter(planned.manifests("cpu").values())).provenance


def _with_calibration_text(planned: PlannedConversion, made: Manifest, sessions: SessionPool) -> PlannedConversion:
    """Return the plan with a record of its calibration text. That is the copy's own record if the text is the same."""
    if not (planned.method.calibrated and (old := made.measurements.calibration)):
        return open_calibration(planned, sessions)[0]
    asked, used = planned.method.settings, made.settings
    is_bundled = not (asked.calibration or used.calibration)
    if not (is_bundled and (asked.samples, asked.seq_len) == (used.samples, used.seq_len)):
        planned, _ = open_calibration(planned, sessions)
        if not ((new := planned.measurements.calibration) and may_tokenize_differently(made, _provenance(planned))):
            return planned
        # Another template changes the tokens of every chat, and so how many windows all of the bundled text gives.
        is_all_of_it = is_bundled and planned.method.settings.samples < asked.samples
        is_as_long = abs(new.tokens - old.tokens) <= (_LENGTH_TOLERANCE * old.tokens if is_all_of_it else 0)
        has_same_phrases = is_bundled or new.fingerprint.share_in(old.fingerprint) >= _SHARED_PHRASES
        if not (new.text == old.text and is_as_long and has_same_phrases):
            return planned
        if is_all_of_it:
            planned = replace(planned, method=planned.method.with_settings(samples=used.samples))
    return replace(planned, measurements=structs.replace(planned.measurements, calibration=old))


def _check_options_given_with_auto(planned: PlannedConversion, made: Manifest, sessions: SessionPool) -> None:
    """Raise `Outdated` if the copy does not meet an option that is given with `auto`, such as another text."""
    if not (auto := planned.auto):
        return
    if auto.must_calibrate and not made.is_calibrated:
        raise Outdated("It was not calibrated.")
    if auto.settings.measure and not made.settings.measure:
        raise Outdated("Settings changed: measure.")
    # The size of the text is no reason to calibrate, nor to give up a method that was named.
    if not made.is_calibrated or not (auto.must_calibrate or made.settings.is_default_method):
        return
    used = {"samples": made.settings.samples, "seq_len": made.settings.seq_len}
    sizes = {key: getattr(auto.settings, key) if key in auto.given else size for key, size in used.items()}
    if sizes == used and "calibration" not in auto.given:
        return
    # Only its tokens tell whether the text is the same. A short text or context may also have limited the sizes.
    chosen = with_defaults(replace(planned, evaluation=None), sessions.resources)
    chosen = _with_calibration_text(replace(chosen, method=chosen.method.with_settings(**sizes)), made, sessions)
    if chosen.measurements.calibration not in (None, made.measurements.calibration):
        raise Outdated("Settings changed: calibration text.")


def _keep_or_refresh(planned: PlannedConversion, places: Sequence[Contents]) -> Change:
    """Return the most work that any artifact needs. Raise `Outdated` if that is a conversion."""

    def wanted(draft: Manifest, place: Contents) -> Provenance:
        if not (planned.auto and (made := place.variant_named(draft.variant))):
            return draft.provenance
        return replace(draft.with_method_of(made).provenance, is_calibrated=planned.has_asked_for_calibration)

    drafts = zip(planned.manifests("cpu").values(), places, strict=True)
    changes = (needed_work(place, draft.variant, wanted(draft, place)) for draft, place in drafts)
    largest = max(changes, key=lambda change: change.work)
    if largest.work is Work.CONVERT:
        raise Outdated(largest.reason)
    return largest


def _check_unhashed_weights(planned: PlannedConversion, place: Contents) -> None:
    """For an old manifest without a hash of the source's weights, raise `Outdated` if they may have changed.

    Version 1 manifests lack that hash. The check then uses the old commit on the Hub, or the files' modification times.
    """
    old = place.variant_named(planned.variant)
    assert old
    if old.source_hashes.weights or is_same_commit(old.source, planned.report.source):
        return
    if all(part.commit for part in old.source.parts):
        try:
            old_source = open_reference(old.source, None, None, Progress(), is_needed=True)
        except InputError:
            old_source = None
        is_unchanged = (
            old_source and hash_weights(old_source.store, planned.weight_files, Progress()) == planned.hashes.weights
        )
    elif shard := None if place.is_repo else place.store.local_path(next(iter(old.shards))):
        paths = filter(None, map(planned.source.store.local_path, planned.weight_files))
        is_unchanged = old.source.commit == planned.report.source.commit and all(
            path.stat().st_mtime <= shard.stat().st_mtime for path in paths if path.exists()
        )
    else:
        is_unchanged = False
    if not is_unchanged:
        raise Outdated("The source's weights may have changed since.")


def _reuse_published(
    planned: PlannedConversion,
    sink: Sink,
    places: Sequence[Contents],
    artifacts: Sequence[Wanted],
    sessions: SessionPool,
    progress: Progress,
) -> Conversion:
    """Keep a rung that is on the Hub, and publish its refreshed `artifacts` if there are any."""
    if not artifacts:  # This changes no file, but the repo must still be as private as the source and the flags demand.
        progress.say(f"{planned.title} is already published")
        manifests = filter(None, (place.variant_named(planned.variant) for place in places))
        artifacts = [Wanted(manifest, card_files(manifest), is_published=True) for manifest in manifests]
    manifest = artifacts[0].manifest
    if planned.evaluation and not planned.evaluation.is_default:
        if _lacks_figures(planned, manifest, sessions):
            raise Outdated("Evaluating it needs its weights, which are not on this machine.")
        check_max_kl(manifest.evaluation, planned.evaluation, sink.folder)
    published = pipeline.pushing.push_refreshed(artifacts, places[0], sink, sessions.resources.max_disk, progress)
    verification = VerifyReport(len(manifest.tensors), sum(manifest.shards.values()), 0, [_CHECKED_EARLIER])
    return _reused_result(planned, sink, manifest, verification, published, is_on_disk=False)


def _lacks_figures(planned: PlannedConversion, made: Manifest, sessions: SessionPool) -> bool:
    """Whether the copy lacks the figures that the plan asks for. A default evaluation accepts any figures."""
    if not (planned.evaluation and made.evaluation):
        return bool(planned.evaluation)
    if planned.evaluation.is_default:
        return False
    _, evaluator = open_evaluator(replace(planned, measurements=made.measurements), sessions)
    if evaluator and made.is_retokenized:  # The figures still hold for these weights.
        figures = made.evaluation
        return (figures.text, figures.windows, figures.seq_len) != (evaluator.title, *evaluator.windows.shape)
    return not (evaluator and evaluator.used_same_windows(made.evaluation))


def _reuse_folder(
    planned: PlannedConversion,
    sink: Sink,
    was_refreshed: bool,
    coming: Collection[str],
    sessions: SessionPool,
    progress: Progress,
) -> Conversion | None:
    """Verify the rung in its folder, then evaluate and push it if asked. Return None if it fails verification."""

    def open_rung() -> list[StoredArtifact]:
        return [output for output in open_outputs(sink.folder) if output.manifest.variant == planned.variant]

    # A refresh downloads no weights. Their hashes have shown that the source is the same.
    reference = None if was_refreshed and planned.report.download_bytes else (planned.source, planned.inventory)
    try:
        outputs = open_rung()
        verification = check_outputs(outputs, lambda _: reference, None, Progress())
    except (InputError, VerificationError) as error:
        progress.warn(f"{planned.title} is converted again. {error}")
        return None
    if not was_refreshed:
        progress.say(f"{planned.title} is already converted")
    output, made = outputs[0], outputs[0].manifest
    request = request_for_finished(planned.evaluation, made, sink.destination)
    planned = replace(planned, evaluation=request)
    figures: Evaluation | None = made.evaluation
    if _lacks_figures(planned, made, sessions):
        figures = evaluate_finished(planned, output, sessions)
    elif sink.destination or (request and request.max_kl):
        record_limit(output, exceeded_limit(figures, request), progress)
    check_max_kl(figures, request, sink.folder)
    finished = open_rung()
    published = []
    if sink.destination:
        published = pipeline.pushing.push_folder(
            finished, sink.folder, sink.destination, progress, saw_source=True, coming=coming
        )
    verification = replace(verification, notes=[])
    result = _reused_result(planned, sink, finished[0].manifest, verification, published, is_on_disk=True)
    return replace(result, refreshed=was_refreshed)


def _reused_result(
    planned: PlannedConversion,
    sink: Sink,
    manifest: Manifest,
    verification: VerifyReport,
    published: list[Published],
    is_on_disk: bool,
) -> Conversion:
    """Return the result of a kept rung, with the plan and the evaluation that its manifest records."""
    recorded: dict[str, object] = {"companions": {}} | manifest.plan.to_dict() | {"method": manifest.settings.method}
    report = msgspec.convert(asdict(planned.report) | recorded, PlanReport)
    evaluation = msgspec.convert(asdict(manifest.evaluation), Evaluation) if manifest.evaluation else None
    return Conversion(sink.folder, report, verification, evaluation, published, 0.0, is_on_disk, reused=True)
