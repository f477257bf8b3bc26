"""How much quality a folder has lost, computed from its files as they were written."""

import tempfile
from pathlib import Path

from hubquant.commands.verify import check_outputs, inspect_reference
from hubquant.errors import InputError
from hubquant.execution.preparing import Location
from hubquant.execution.report import download_if_it_fits
from hubquant.execution.running import Evaluator, open_session
from hubquant.progress import Progress
from hubquant.records.reports import Evaluation
from hubquant.running.sizes import EVALUATED_WINDOWS, SEQ_LEN
from hubquant.verification.identity import config_digest
from hubquant.verification.integrity import open_outputs
from hubquant.verification.reference import open_reference
from hubquant.writing.resources import pick_threads


def evaluate(
    folder: Location,
    *,
    source: Location | None = None,
    adapter: Location | None = None,
    text: Location | None = None,
    samples: int = EVALUATED_WINDOWS,
    seq_len: int = SEQ_LEN,
    device: str | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Compare a converted folder with its source, and put the figures in its manifest and card."""
    progress, output = progress or Progress(), open_outputs(Path(folder).expanduser())[0]
    manifest = output.manifest
    if manifest.siblings and Path(folder).expanduser().is_dir():
        progress.say(f"Evaluating {output.shards[0]}, the latest of this folder's files. To choose, give a file.")
    if manifest.is_drafter:
        raise InputError(f"{folder} is a drafter, which cannot predict text alone. Evaluate its main model.")
    if min(samples, seq_len) < 2:
        raise InputError("--samples and --seq-len must each be 2 or more.")
    opened = open_reference(manifest.source, source, adapter, progress, is_needed=True)
    assert opened
    if manifest.source_config not in ("", config_digest(opened.config)):
        raise InputError(
            f"{opened.store.origin.title} has another config.json than the source of {folder} had: RoPE, a norm's "
            "epsilon or the like differ. Give the source as it was, or convert it again."
        )
    opened, inventory = inspect_reference(opened, output, progress)
    threads = pick_threads("cpu", None, None, 0)
    session = open_session(opened, inventory, device, threads, progress)
    evaluator = Evaluator.open(session, text, manifest.measurements, samples, seq_len)

    tensors = {piece.tensor for weight in inventory.weights for piece in weight.pieces}
    download_if_it_fits(opened, tensors, manifest.source, progress)
    for note in check_outputs([output], lambda _: (opened, inventory), threads, progress).notes:
        progress.warn(note)
    with tempfile.TemporaryDirectory() as scratch:
        return evaluator.run(output, Path(scratch))
