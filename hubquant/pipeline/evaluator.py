"""Evaluates a quantized model against its source, and records the figures.

`calibration/kl_divergence.py` runs the two models and computes the figures.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from hubquant.calibration.batching import EVALUATED_WINDOWS, SEQ_LEN
from hubquant.checkpoints.source import Source
from hubquant.checkpoints.text_datasets import open_text
from hubquant.errors import InputError
from hubquant.model.weights import ValueReader
from hubquant.output.dequantizing import output_inputs, output_reader
from hubquant.output.integrity import StoredArtifact
from hubquant.output.output_folder import amend
from hubquant.pipeline.evaluation_request import EvaluationRequest, exceeded_limit
from hubquant.quants.scheme import INPUT_ROUNDINGS, Scheme
from hubquant.records.manifest import EvaluationRecord, Manifest, Measurements
from hubquant.records.results import Evaluation, Origin
from hubquant.text import abbreviate
from hubquant_cards import ruin_warning

if TYPE_CHECKING:
    import torch

    from hubquant.calibration.input_rounding import InputsReader
    from hubquant.calibration.kl_divergence import Trace, TracePair
    from hubquant.calibration.session import Session

_WITH_ACTIVATIONS = "Activations were rounded too, as the config asks of a runtime."
Traces = dict[str, "Trace"]  # Caches the source's outputs for each set of windows, so that the source runs once.


@dataclass(frozen=True)
class Evaluator:
    """Evaluates copies of one source on fixed windows of text."""

    session: "Session"
    windows: "torch.Tensor"
    kinds: list[str]  # The kind of text in each window. It is empty if the kinds are not known.
    title: str  # Names the text on the card.
    traces: Traces
    is_default: bool

    @staticmethod
    def open(
        session: "Session", request: EvaluationRequest, measurements: Iterable[Measurements], traces: Traces
    ) -> "Evaluator":
        """Read the evaluation text. The models' `measurements` name their calibration text, which is avoided."""
        samples = EVALUATED_WINDOWS if request.samples is None else request.samples
        seq_len = SEQ_LEN if request.seq_len is None else request.seq_len
        if min(samples, seq_len) < 2:
            raise InputError("--samples and --seq-len must each be 2 or more for an evaluation.")
        text = open_text(request.text, "evaluation", session.progress)
        calibrations = [record.calibration.to_dict() for record in measurements if record.calibration]
        windows, kinds = session.evaluation_windows(text, samples, seq_len, calibrations)
        title = f"{text.title}, each kind in turn" if kinds else text.title
        return Evaluator(session, windows, kinds, title, traces, request.is_default)

    def used_same_windows(self, evaluation: Evaluation | None) -> bool:
        """Return whether an earlier evaluation was made on this evaluator's windows."""
        from hubquant.calibration.tokens import windows_hash

        return evaluation is not None and evaluation.windows_hash == windows_hash(self.windows)

    def start(
        self, source: Source, copy: ValueReader, inputs: "InputsReader | None", scratch: Path, is_in_lockstep: bool
    ) -> "TracePair":
        """Prepare to run both models. In lockstep, no layer of the copy may be read before it is written."""
        # A few windows gain little from whole layers in memory, and the default must fit small machines.
        may_hold_layers = not self.is_default or self.session.device.type != "cpu"
        return self.session.start_evaluation(
            source, copy, self.windows, scratch, self.traces, not is_in_lockstep, may_hold_layers, inputs
        )

    def finish(self, traces: "TracePair") -> Evaluation:
        """Run the layers that are left, and compare both models' predictions."""
        from hubquant.calibration.tokens import windows_hash

        if steps := range(max(traces.copy.steps_taken, 1), len(traces.runner.layers) + 1):
            with self.session.stage("Evaluating", len(steps)) as advance:
                for step in steps:
                    traces.advance(step)
                    advance(1)
        count, seq_len = self.windows.shape
        figures = traces.figures(self.kinds)
        if unrounded := sorted(traces.copy.unrounded):
            figures["notes"] = [f"A runtime also rounds the inputs of {abbreviate(unrounded, 2)}, and so loses more."]
        return Evaluation(
            text=self.title, windows=count, seq_len=seq_len, windows_hash=windows_hash(self.windows), **figures
        )

    def evaluate(self, values: ValueReader, scratch: Path, inputs: "InputsReader | None" = None) -> Evaluation:
        """Evaluate the model whose dequantized weights `values` reads, with activations rounded as `inputs` says."""
        return self.finish(self.start(self.session.source, values, inputs, scratch, is_in_lockstep=False))

    def record(
        self, evaluation: Evaluation, schemes: Iterable[Scheme], source: Origin
    ) -> tuple[EvaluationRecord, Evaluation]:
        """Return the figures as a manifest stores them, and with the notes that the user should see."""
        notes = [*evaluation.notes]
        about = [_WITH_ACTIVATIONS] if INPUT_ROUNDINGS.keys() & schemes else []
        if source.is_embedding_model:
            notes.append("An embedding model does not predict text, so these figures serve only to rank its copies.")
        record = EvaluationRecord(
            **vars(replace(evaluation, notes=[])), caveat=" ".join([*about, *notes]), is_default=self.is_default
        )
        return record, with_notes(evaluation, notes)

    def evaluate_output(
        self, output: StoredArtifact, scratch: Path, request: EvaluationRequest | None = None
    ) -> Evaluation:
        """Evaluate a finished output. Record the figures, and whether they hold it back, in its manifest and card."""
        weights = self.session.inventory.weights
        measured = self.evaluate(output_reader(output, weights), scratch, output_inputs(output, weights))
        record, evaluation = self.record(measured, output.manifest.schemes.values(), output.manifest.source)

        def with_figures(manifest: Manifest) -> Manifest:
            limit = exceeded_limit(evaluation, request) if request else manifest.held_back_by
            return structs.replace(manifest.with_evaluation(record), held_back_by=limit)

        return replace(evaluation, notes=evaluation.notes + amend(output, with_figures))


def with_notes(evaluation: Evaluation, notes: Iterable[str]) -> Evaluation:
    """Return the evaluation with these notes, and with a warning if its figures show a ruined copy."""
    return replace(evaluation, notes=[*notes, *filter(None, [ruin_warning(asdict(evaluation))])])
