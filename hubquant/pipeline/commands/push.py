"""The `push` command, which publishes a finished folder."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hubquant import pipeline
from hubquant.calibration.method import RTN
from hubquant.checkpoints.file_store import read_file
from hubquant.errors import InputError, TooLossy
from hubquant.json_text import decode_text
from hubquant.options import Location, Options
from hubquant.output.integrity import StoredArtifact, open_outputs
from hubquant.output.reconciling.variants import foreign_files
from hubquant.output.source_checks import check_source
from hubquant.pipeline.calibrating import SessionPool
from hubquant.pipeline.commands.entry_point import entry_point, progress_of
from hubquant.pipeline.defaults import cause_of
from hubquant.pipeline.downloading import download_if_it_fits
from hubquant.pipeline.evaluation_request import RUINED_KL, EvaluationRequest, exceeded_limit, requested_evaluation
from hubquant.pipeline.finished_evaluation import evaluate_finished, record_limit, request_for_finished
from hubquant.pipeline.output_checks import NO_SOURCE, check_outputs, open_source_of
from hubquant.pipeline.planned import model_name
from hubquant.pipeline.preparing import plan_with, prepare
from hubquant.pipeline.writing.resources import Resources
from hubquant.progress import Progress
from hubquant.records.files import CARD
from hubquant.records.results import Evaluation, Pushed
from hubquant.text import abbreviate, expand_home, format_size
from hubquant_cards import sizes_in

_MOST_UNASKED_BYTES = 2 * 10**9  # A push downloads more of a source only if the user asks for an evaluation.


@entry_point
def push(
    folder: Location,
    *,
    repo: str | None = None,
    private: bool | None = None,
    force: bool = False,
    eval: bool | None = None,
    max_kl: float | str | None = None,
    source: Location | None = None,
    adapter: Location | None = None,
    progress: Progress | bool | None = None,
    token: str | bool | None = None,
) -> Pushed:
    """Verify a converted folder and publish it, to the repos that `convert(push=True)` would have made.

    A copy without figures is first measured against its `source`, unless `eval` is False. A ruined copy, or one over
    `max_kl`, is not published.
    """
    path, progress = expand_home(folder), progress_of(progress)
    request = requested_evaluation(eval, max_kl, {}, for_push=True)
    outputs = open_outputs(path)
    folder = path if path.is_dir() else path.parent
    for note in check_outputs(outputs, lambda _: None, None, progress).notes:
        if note != NO_SOURCE:
            progress.warn(note)
    manifests = [output.manifest for output in outputs]
    if path.is_dir() and (left_out := foreign_files(outputs[0].folder.files, manifests)):
        progress.warn(f"A push leaves out what hubquant did not make: {abbreviate(left_out)}. `hf upload` can add it.")
    destination = pipeline.pushing.destination_from_flags(repo, private, force)
    destination.repo_for(manifests[0].name)  # This refuses a bad name or token before anything is measured.

    models = [output for output in outputs if not output.manifest.is_drafter]
    # `--force` is also given for other reasons, so it overrides an earlier `--max-kl` only for a model that is alone.
    overrides_earlier_limit = force and len(models) == 1
    gate = _PushGate(source, adapter, overrides_earlier_limit, SessionPool.with_all_memory(Resources(), {}, progress))
    verdicts = (gate.check(each, request_for_finished(request, each.manifest, destination)) for each in models)
    held_back = [held for held in verdicts if held]
    command = partial(_command, repo, private, force)
    _report_held_back(held_back, command, progress, is_any_left=len(held_back) < len(models))
    held_variants = {held.output.manifest.variant for held in held_back}
    outputs = [output for output in open_outputs(path) if output.manifest.variant not in held_variants]

    published = pipeline.pushing.push_folder(outputs, folder, destination, progress, saw_source=False)
    if not (manifest := outputs[0].manifest).is_drafter:
        is_rung = bool(sizes_in(decode_text(read_file(outputs[0].folder, CARD), errors="replace")))
        model = manifest.card.name or model_name(manifest.source)
        pipeline.pushing.link_repos(model, [published[-1].repo], progress, is_ladder=is_rung)
    return Pushed(published)


class _HeldBack(NamedTuple):
    """A model that is not published, because its KL divergence is over a limit."""

    output: StoredArtifact
    kl: float
    limit: float


@dataclass(frozen=True)
class _PushGate:
    """Decides which of a folder's models may be published. `source` and `adapter` are as the user gave them."""

    source: Location | None
    adapter: Location | None
    overrides_earlier_limit: bool
    sessions: SessionPool

    def check(self, output: StoredArtifact, request: EvaluationRequest | None) -> _HeldBack | None:
        """Evaluate the model if it has no figures. Return why it is held back, or None if it may be published."""
        made = output.manifest
        if not (figures := made.evaluation):
            measured = self._evaluate(output, request) if request else None
            limit = exceeded_limit(measured, request)
            return _HeldBack(output, measured.kl, limit) if measured and limit else None
        limit = exceeded_limit(figures, request)
        # An earlier command's `--max-kl` holds until another is given. NaN is exempt, as no other limit could allow it.
        has_earlier_limit = made.held_back_by not in (None, RUINED_KL) and math.isfinite(figures.kl)
        if has_earlier_limit and not (self.overrides_earlier_limit or (request and request.max_kl)):
            limit = made.held_back_by
        record_limit(output, limit, self.sessions.progress)
        return _HeldBack(output, figures.kl, limit) if limit else None

    def _evaluate(self, output: StoredArtifact, request: EvaluationRequest) -> Evaluation | None:
        """Evaluate a model against its source. Without the source, a default evaluation only warns."""
        progress, origin = self.sessions.progress, output.manifest.source
        is_asked_for = not request.is_default or self.source is not None or self.adapter is not None
        unmeasured = f"The loss of {_path_of(output)} is not measured, so it is published even if it is ruined, because"
        if not is_asked_for and (local := [part for part in origin.parts if not part.repo]):
            flags = " and ".join("--adapter" if part is origin.adapter else "--source" for part in local)
            progress.warn(f"{unmeasured} it was made from a folder ({local[0].name}). To measure it, give {flags}.")
            return None
        try:
            reference = open_source_of(output, self.source, self.adapter, progress)
            # The manifest serves as a recipe. The plan says what running the model needs, and is never carried out.
            options = Options(recipe=_path_of(output), method=RTN, accept_differences=True, no_adapter=True)
            planned = prepare(reference, None, options, Progress(), evaluation=request)
            planned = plan_with(planned, planned.card, output.manifest.chat_template)
        except InputError as error:
            if is_asked_for:
                raise
            progress.warn(f"{unmeasured} {cause_of(error).rstrip('.')}.")
            return None
        if not is_asked_for and (missing_bytes := planned.report.download_bytes) > _MOST_UNASKED_BYTES:
            size, remedy = format_size(missing_bytes), f"To measure it anyway, give --source {origin.repo}."
            progress.warn(f"{unmeasured} that would download {size} of its source. {remedy}")
            return None
        for note in check_source(output, planned.source, planned.inventory.weights, progress):
            progress.warn(note)
        download = partial(download_if_it_fits, planned.source, planned.plan.source_tensors, origin, progress)
        return evaluate_finished(planned, output, self.sessions, download)


def _report_held_back(
    held_back: list[_HeldBack], command: Callable[[_HeldBack], str], progress: Progress, is_any_left: bool
) -> None:
    """Warn of each model that is held back. If no other model is left, raise `TooLossy` for the last of them."""
    for held in held_back:
        path = _path_of(held.output)
        if held.limit == RUINED_KL:
            fault = f"The KL divergence of {path} is {held.kl:.4f}. At {RUINED_KL:g} or more a copy is of little use"
        else:
            fault = f"{path} measured over --max-kl {held.limit:g}, at {held.kl:.4f}"
        message = (
            f"{fault}, so it is not published. Convert with --method best or a larger preset. "
            f"To publish it anyway, run: {command(held)}"
        )
        if held is held_back[-1] and not is_any_left:
            raise TooLossy(message, held.kl)
        progress.warn(message)


def _command(repo: str | None, private: bool | None, force: bool, held: _HeldBack) -> str:
    """Return the command that publishes a model which is held back."""
    # A folder that cannot be written to has not kept its figures, and another limit would measure them again.
    is_recorded = open_outputs(_path_of(held.output))[0].manifest.evaluation
    flags = _flags_that_allow(held.kl) if is_recorded else ["--no-eval"]
    return pipeline.pushing.push_command(_path_of(held.output), repo, private, force, *flags)


def _path_of(output: StoredArtifact) -> Path:
    """Return the folder of a model, or its first file where several models share the folder."""
    return output.folder.path / output.shards[0] if output.manifest.variant else output.folder.path


def _flags_that_allow(kl: float) -> list[str]:
    """Return the flags with which `hubquant push` publishes a copy that has this KL divergence."""
    return ["--max-kl", f"{math.floor(kl * 10 + 1) / 10:g}"] if math.isfinite(kl) else ["--no-eval"]
