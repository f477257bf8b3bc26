"""Evaluates a finished folder before it is pushed, for `hubquant push` and for a ladder's kept rungs.

A new conversion is evaluated while it is written, in `lockstep.py`.
"""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from hubquant import pipeline
from hubquant.output.integrity import StoredArtifact
from hubquant.output.output_folder import amend
from hubquant.pipeline.calibrating import SessionPool, open_evaluator
from hubquant.pipeline.defaults import cause_of, is_model_error, with_default_evaluation, without_evaluation
from hubquant.pipeline.evaluation_request import RUINED_KL, EvaluationRequest
from hubquant.pipeline.planned import PlannedConversion
from hubquant.progress import Progress
from hubquant.records.manifest import Manifest
from hubquant.records.results import Evaluation
from hubquant.text import format_size

if TYPE_CHECKING:
    from hubquant.output.publishing.targets import Destination


def request_for_finished(
    request: EvaluationRequest | None, made: Manifest, destination: "Destination | None"
) -> EvaluationRequest | None:
    """Drop a default request if the copy is a drafter, has passed an evaluation, or is already published."""
    if not (request and request.is_default and destination):
        return request
    has_passed = made.evaluation and made.evaluation.kl < RUINED_KL
    return None if made.is_drafter or has_passed or pipeline.pushing.is_published(made, destination) else request


def evaluate_finished(
    planned: PlannedConversion,
    output: StoredArtifact,
    sessions: SessionPool,
    before_reading: Callable[[], None] = lambda: None,
) -> Evaluation | None:
    """Evaluate an output as its plan asks, and record the figures in its folder.

    If a default evaluation cannot be made, say why and return None. `before_reading` is called once the model is open.
    """
    progress, earlier_notes = sessions.progress, len(planned.machine_notes)
    planned = with_default_evaluation(replace(planned, measurements=output.manifest.measurements), sessions.resources)
    planned, evaluator = open_evaluator(planned, sessions)
    evaluation = None
    if evaluator:
        if missing_bytes := planned.report.download_bytes:
            title = planned.report.source.full_title
            progress.say(f"Measuring {planned.title} reads {format_size(missing_bytes)} of {title} from the Hub")
        try:
            before_reading()
            beside_model = output.folder.path if os.access(output.folder.path, os.W_OK) else None
            with tempfile.TemporaryDirectory(prefix=".", dir=beside_model) as scratch:
                evaluation = evaluator.evaluate_output(output, Path(scratch), planned.evaluation)
        except Exception as error:
            sessions.drop_unfinished_traces()
            if not (evaluator.is_default and is_model_error(error)):
                raise
            planned = without_evaluation(planned, cause_of(error))
    for note in (*planned.machine_notes[earlier_notes:], *(evaluation.notes if evaluation else ())):
        progress.warn(note)
    return evaluation


def record_limit(output: StoredArtifact, limit: float | None, progress: Progress) -> None:
    """Record in the output's manifest the KL limit that holds it back, or None if no limit does."""
    if limit != output.manifest.held_back_by:
        for note in amend(output, lambda manifest: structs.replace(manifest, held_back_by=limit)):
            progress.warn(note)
