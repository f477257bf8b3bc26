"""The `compare` command, which measures the size and quality loss of quantized copies of one source, from any tool."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from hubquant.calibration.batching import EVALUATED_WINDOWS, SEQ_LEN
from hubquant.checkpoints.adapters.open_adapter import open_with_adapter
from hubquant.checkpoints.source import Source
from hubquant.errors import InputError
from hubquant.options import Location
from hubquant.output.integrity import StoredArtifact
from hubquant.output.source_checks import check_source, open_reference
from hubquant.pipeline.calibrating import open_session
from hubquant.pipeline.commands.entry_point import entry_point, progress_of
from hubquant.pipeline.downloading import download_if_it_fits
from hubquant.pipeline.evaluation_request import EvaluationRequest
from hubquant.pipeline.evaluator import Evaluator, Traces, with_notes
from hubquant.pipeline.foreign.finding import FoundModel, find_models
from hubquant.pipeline.foreign.foreign_weights import open_model
from hubquant.pipeline.preparing import inspect_source
from hubquant.pipeline.writing.resources import model_threads
from hubquant.planning.choices import parse_dtype
from hubquant.progress import Progress
from hubquant.records.results import Compared, Comparison
from hubquant.registry import load_plugins
from hubquant.text import expand_home
from hubquant_cards import Point, size_against_loss


@entry_point
def compare(
    models: Location | Iterable[Location],
    *,
    source: Location | None = None,
    adapter: Location | None = None,
    text: Location | None = None,
    samples: int = EVALUATED_WINDOWS,
    seq_len: int = SEQ_LEN,
    device: str | None = None,
    plot: Location | None = None,
    progress: Progress | bool | None = None,
    token: str | bool | None = None,
) -> Comparison:
    """Measure folders, GGUF files or repos against their `source`, on the same windows of `text`. They stay unchanged.

    The source may be left out if hubquant made one of the models from a Hub model. `plot` names an SVG file to write.
    """
    progress = progress_of(progress)
    locations = [models] if isinstance(models, str | os.PathLike) else models
    copies = [copy for location in locations for copy in find_models(location)]
    if plot is not None and (Path(plot).suffix != ".svg" or not expand_home(plot).parent.is_dir()):
        raise InputError(f"--plot {plot} is not possible. Name an .svg file in a folder that exists.")
    comparison = compare_models(copies, source, adapter, EvaluationRequest(text, samples, seq_len), device, progress)
    if plot is not None:
        points = [
            Point(result.weight_bytes, result.kl, Path(result.model).name, result.format)
            for result in comparison.results
        ]
        expand_home(plot).write_text(size_against_loss(points), encoding="utf-8")
    return comparison


def compare_models(
    copies: list[FoundModel],
    source: Location | None,
    adapter: Location | None,
    request: EvaluationRequest,
    device: str | None,
    progress: Progress,
) -> Comparison:
    """Evaluate each copy against the source, which is run once. All copies are opened first, to fail early."""
    reference, registry = _open_source(copies, source, adapter, progress), load_plugins(progress)
    measurements = [copy.manifest.measurements for copy in copies if copy.manifest]
    traces: Traces = {}
    runs = []
    for copy in copies:
        format = registry.formats[copy.format]
        settings = copy.manifest.settings if copy.manifest else None
        drop, dtype = (tuple(settings.drop), parse_dtype(settings.dtype)) if settings else ((), None)
        renamed_source, _, inventory = inspect_source(reference, format, drop, registry, progress, dtype)
        if copy.manifest:
            output = StoredArtifact(copy.store, copy.manifest)
            for note in check_source(output, renamed_source, inventory.weights, progress):
                progress.warn(note)
        session = open_session(renamed_source, inventory, device, model_threads(None), progress)
        evaluator = Evaluator.open(session, request, measurements, traces)
        copy.store.fetch(copy.files, progress)
        runs.append((copy, evaluator, open_model(copy, format, renamed_source, inventory.weights)))
    tensors = {piece.tensor for weight in inventory.weights for piece in weight.pieces}
    download_if_it_fits(renamed_source, tensors, renamed_source.store.origin, progress)

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for copy, evaluator, model in runs:
            progress.say(f"Measuring {copy.title}")
            evaluation = evaluator.evaluate(model.read, Path(scratch), model.rounding_of)
            evaluation = with_notes(evaluation, [*model.notes, *evaluation.notes])
            results.append(Compared(copy.title, copy.format, copy.weight_bytes, evaluation.kl, evaluation))
    return Comparison(reference.store.origin.full_title, results)


def _open_source(
    copies: list[FoundModel], source: Location | None, adapter: Location | None, progress: Progress
) -> Source:
    """Open the source that the user gave, or else the source that the first hubquant manifest names."""
    if not copies:
        raise InputError("There is nothing to compare. Give at least one model.")
    if manifest := next((copy.manifest for copy in copies if copy.manifest), None):
        reference = open_reference(manifest.source, source, adapter, progress, is_needed=True)
        assert reference
        return reference
    if source is None:
        raise InputError(f"hubquant did not make {copies[0].title}, and does not know its source. Give it as --source.")
    return open_with_adapter(source, None, adapter, progress)
