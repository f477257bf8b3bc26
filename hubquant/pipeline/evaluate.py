"""How much quality a folder has lost, computed from its files as they were written."""

import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hubquant.errors import InputError
from hubquant.pipeline.plan import Location, inspect_source
from hubquant.pipeline.report import download_if_it_fits
from hubquant.pipeline.running import open_session
from hubquant.pipeline.verify import check_outputs, open_reference
from hubquant.progress import Progress
from hubquant.sources.texts import open_text
from hubquant.values.method import EVALUATED_WINDOWS, Method
from hubquant.values.reports import Evaluation
from hubquant.verification.identity import config_digest
from hubquant.verification.integrity import Output, open_outputs
from hubquant.verification.reading import output_values
from hubquant.writing.artifact import record_measurements
from hubquant.writing.resources import pick_threads

if TYPE_CHECKING:
    import torch

    from hubquant.calibration.session import Session


def evaluate(
    folder: Location,
    *,
    source: Location | None = None,
    text: Location | None = None,
    samples: int = EVALUATED_WINDOWS,
    seq_len: int = Method.seq_len,
    device: str | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Compare a converted folder with its source, and put the figures in its manifest and card."""
    progress, output = progress or Progress(), open_outputs(Path(folder).expanduser())[0]
    manifest = output.manifest
    if manifest.is_drafter:
        raise InputError(f"{folder} is a drafter, which cannot predict text alone. Evaluate its main model.")
    if min(samples, seq_len) < 2:
        raise InputError("--samples and --seq-len must each be 2 or more.")
    opened = open_reference(manifest.source.repo if source is None else source, manifest.source)
    if not opened:
        raise InputError(f"{folder} was made from a folder called {manifest.source.name}. Give its path with --source.")
    if manifest.source_config not in ("", config_digest(opened.config)):
        raise InputError(
            f"{opened.store.origin.title} has another config.json than the source of {folder} had: RoPE, a norm's "
            "epsilon or the like differ. Give the source as it was, or convert it again."
        )
    opened, _, inventory = inspect_source(opened, output.format, tuple(manifest.settings.get("drop", ())), progress)
    threads = pick_threads("cpu", None, None, 0)
    session = open_session(opened, inventory, device, threads, progress)
    evaluator = Evaluator.open(session, text, manifest.measurements, samples, seq_len)

    tensors = {piece.tensor for weight in inventory.weights for piece in weight.pieces}
    download_if_it_fits(opened, tensors, manifest.source, progress)
    for note in check_outputs([output], lambda _: (opened, inventory), threads, progress).notes:
        progress.warn(note)
    with tempfile.TemporaryDirectory() as scratch:
        return evaluator.run(output, Path(scratch))


@dataclass(frozen=True)
class Evaluator:
    """A session and its evaluation windows."""

    session: "Session"
    windows: "torch.Tensor"
    title: str

    @staticmethod
    def open(
        session: "Session",
        location: Location | None,
        measurements: Mapping[str, Any],
        samples: int = EVALUATED_WINDOWS,
        seq_len: int = Method.seq_len,
    ) -> "Evaluator":
        text = open_text(location, "evaluation", session.progress)
        return Evaluator(
            session, session.evaluation_windows(text, samples, seq_len, measurements.get("calibration")), text.title
        )

    def run(self, output: Output, scratch: Path) -> Evaluation:
        values = output_values(output, self.session.inventory.weights)
        evaluation = self.session.evaluate(values, self.windows, self.title, scratch)
        figures = {key: value for key, value in asdict(evaluation).items() if key != "notes"}
        return replace(evaluation, notes=record_measurements(output.folder.path, output.manifest, evaluation=figures))
