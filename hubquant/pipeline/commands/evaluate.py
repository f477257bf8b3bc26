"""The `evaluate` command, which measures how much quality a model has lost, from its files as they were written."""

import tempfile
from pathlib import Path

from hubquant.calibration.batching import EVALUATED_WINDOWS, SEQ_LEN
from hubquant.errors import InputError
from hubquant.options import Location
from hubquant.output.folder_tables import link_folders
from hubquant.output.integrity import open_outputs
from hubquant.pipeline.calibrating import open_session
from hubquant.pipeline.commands.compare import compare_models
from hubquant.pipeline.commands.entry_point import entry_point, progress_of
from hubquant.pipeline.downloading import download_if_it_fits
from hubquant.pipeline.evaluation_request import EvaluationRequest
from hubquant.pipeline.evaluator import Evaluator
from hubquant.pipeline.foreign.finding import find_models
from hubquant.pipeline.output_checks import check_outputs, inspect_reference, open_source_of
from hubquant.pipeline.writing.resources import model_threads
from hubquant.progress import Progress
from hubquant.records.files import MANIFEST
from hubquant.records.results import Evaluation
from hubquant.text import abbreviate, expand_home


@entry_point
def evaluate(
    folder: Location,
    *,
    source: Location | None = None,
    adapter: Location | None = None,
    text: Location | None = None,
    samples: int = EVALUATED_WINDOWS,
    seq_len: int = SEQ_LEN,
    device: str | None = None,
    progress: Progress | bool | None = None,
    token: str | bool | None = None,
) -> Evaluation:
    """Measure a folder, a GGUF file or a repo against its source, whatever tool has made it.

    A folder that hubquant made gets the figures in its manifest and card.
    """
    progress, path = progress_of(progress), expand_home(folder)
    request = EvaluationRequest(text, samples, seq_len)
    if not (path / MANIFEST).is_file():
        first, *others = find_models(folder)
        if others:
            names = abbreviate(model.files[0] for model in (first, *others))
            raise InputError(f"{folder} has several models ({names}). Name one file, or use `hubquant compare`.")
        if not (first.manifest and path.is_file()):
            return compare_models([first], source, adapter, request, device, progress).results[0].evaluation
    output = open_outputs(path)[0]
    manifest = output.manifest
    if manifest.siblings and path.is_dir():
        progress.say(f"Evaluating {output.shards[0]}, the latest of this folder's files. To choose, give a file.")
    if manifest.is_drafter:
        raise InputError(f"{folder} is a drafter, which cannot predict text alone. Evaluate its main model.")
    reference = open_source_of(output, source, adapter, progress)
    reference, inventory = inspect_reference(reference, output, progress)
    threads = model_threads(None)
    session = open_session(reference, inventory, device, threads, progress)
    evaluator = Evaluator.open(session, request, [manifest.measurements], {})

    tensors = {piece.tensor for weight in inventory.weights for piece in weight.pieces}
    download_if_it_fits(reference, tensors, manifest.source, progress)
    for note in check_outputs([output], lambda _: (reference, inventory), threads, progress).notes:
        progress.warn(note)
    with tempfile.TemporaryDirectory() as scratch:
        evaluation = evaluator.evaluate_output(output, Path(scratch))
    link_folders([output.folder.path])
    return evaluation
