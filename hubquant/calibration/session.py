"""A source that is ready to run on a device. The pipeline uses it to measure, calibrate and evaluate."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
import transformers

from hubquant.cache import load_cached, save_cached
from hubquant.calibration.batching import (
    CPU_TOKENS,
    MEASURED_SAMPLES,
    MEASURED_SEQ_LEN,
    SEQ_LEN,
    Batching,
    gradient_tokens,
)
from hubquant.calibration.devices import Budget, fastest_dtype, has_own_memory, pick_device
from hubquant.calibration.experts import Experts
from hubquant.calibration.gradients import Backpropagation, OutputHessians, find_output_hessians
from hubquant.calibration.importance_pass import collect_importances
from hubquant.calibration.input_rounding import InputsReader
from hubquant.calibration.kl_divergence import Trace, TracePair
from hubquant.calibration.memory_estimates import Estimate, Workload
from hubquant.calibration.method import CostTable
from hubquant.calibration.resume_state import CalibrationState
from hubquant.calibration.runner import Runner
from hubquant.calibration.sensitivity import Candidates, measure_costs
from hubquant.calibration.tokens import load_tokenizer, read_windows, shortest_window, unseen_windows, windows_hash
from hubquant.calibration.torch_threads import using_threads
from hubquant.calibration.weight_reader import WeightReader
from hubquant.calibration.workspace import Workspace
from hubquant.checkpoints.source import Source
from hubquant.checkpoints.text_datasets import Text, bundled_evaluation_by_kind
from hubquant.errors import InputError
from hubquant.model.importances import Importance
from hubquant.model.inventory import Inventory
from hubquant.model.weights import ValueReader
from hubquant.progress import Progress
from hubquant.text import format_size
from hubquant_kernels import NotFiniteError

_FEWEST_DISTINCT_TOKENS = 10
_CONTEXT_LENGTH_KEY = "max_position_embeddings"  # GPT-2 calls it n_positions.


class Session:
    """A source with its `runner`, its tokenizer and its memory budget."""

    def __init__(
        self,
        source: Source,
        inventory: Inventory,
        device: str | None,
        threads: int,
        max_memory: int | None,
        progress: Progress,
    ) -> None:
        """Build the model without reading weights, so that a model that cannot be run is refused at once."""
        self.source, self.inventory, self.progress = source, inventory, progress
        self.device = pick_device(device, threads)
        self.budget = Budget(self.device, max_memory)
        self.runner = Runner(inventory, self.device, fastest_dtype(self.device))
        is_known_type = source.config["model_type"] in transformers.CONFIG_MAPPING
        model_type = source.config["model_type"] if is_known_type else self.runner.config.model_type
        self.tokenizer = load_tokenizer(inventory.side_files(), model_type)
        # A ladder's rungs share a session if they have one format. These attributes keep messages from repeating.
        self._has_measured, self._announced = False, set[str]()
        self._workspaces = WeakSet[Workspace]()
        self._output_hessians: dict[tuple[str, int], OutputHessians] = {}

    def calibration_windows(self, text: Text, samples: int, seq_len: int) -> tuple[torch.Tensor, list[str]]:
        """Tokenize the calibration text. Return the windows, and notes about any size that had to change."""
        windows, notes = self._windows(text, samples, seq_len, spread=text.bundled)
        count, length = windows.shape
        if count < samples and not (text.bundled and count):
            raise InputError(
                f"Calibration needs {samples * length:,} tokens ({samples} samples of {length}), and "
                f"{text.title} has {count} such samples. Give more text, or lower --samples or --seq-len."
            )
        if len(windows.unique()) < min(_FEWEST_DISTINCT_TOKENS, windows.numel() // 8):
            raise InputError(f'{text.title} repeats the same few tokens. If it has fields, call the right one "text".')
        if count < samples:
            notes.append(f"The bundled text has {count} samples of {length} tokens, so {samples} became {count}.")
        return windows, notes

    def evaluation_windows(
        self, text: Text, count: int, length: int, calibrations: Sequence[Mapping[str, Any]]
    ) -> tuple[torch.Tensor, list[str]]:
        """Return the first windows that no calibration has used, and each window's kind of text if that is known.

        `calibrations` has each manifest's record of its calibration text. The bundled text's kinds take turns.
        """
        if text.bundled:
            kinds = bundled_evaluation_by_kind()
            by_kind = {kind: self._unseen_windows(part, count, length, calibrations)[0] for kind, part in kinds.items()}
            in_turn = [
                (kind, windows[number])
                for number in range(count)
                for kind, windows in by_kind.items()
                if number < len(windows)
            ][:count]
            names = [kind for kind, _ in in_turn]
            if all(names.count(kind) >= 2 for kind in kinds):
                return torch.stack([window for _, window in in_turn]), names
        unseen, has_overlap = self._unseen_windows(text, count, length, calibrations)
        if len(unseen) < 2:  # A standard error needs two windows.
            fault = "has calibrated this model" if has_overlap else "is too short"
            raise InputError(
                f"{text.title} {fault}: evaluation needs at least {2 * unseen.shape[1]:,} tokens that calibration "
                "has not seen. Give other text, or none for the bundled one."
            )
        return unseen, []

    def measure(self, windows: torch.Tensor, folder: Path, candidates: Candidates, *others: Candidates) -> CostTable:
        """Estimate the loss that each of the `candidates` would add, by weight id.

        `others` are the candidates of further formats for the same weights. They are measured in the same pass, and
        only cached.
        """
        windows = _subsample(windows, MEASURED_SEQ_LEN, MEASURED_SAMPLES * MEASURED_SEQ_LEN)

        def key(codecs: Candidates) -> object:
            return version("hubquant"), self.source.identity, windows.tolist(), codecs, self.runner.dtype

        is_first, self._has_measured = not self._has_measured, True
        if cached := _cached_costs(key(candidates)):
            if is_first:
                self.progress.say("Using the cached measurement of this source and text")
            return cached
        wanted = [candidates, *(codecs for codecs in others if not _cached_costs(key(codecs)))]
        work = self.workspace("Measuring", Workload.measuring, self.runner, windows, folder)
        with self.stage("Measuring", 2 * len(self.runner.layers)) as advance:
            tables = measure_costs(self.runner, work, WeightReader(self.source), wanted, advance)
        for codecs, table in zip(wanted, tables, strict=True):
            save_cached("costs", key(codecs), table)
        return tables[0]

    def output_hessians(self, windows: torch.Tensor, first_layer: int, folder: Path) -> OutputHessians:
        """Return the output Hessians of the layers from `first_layer` on. The last result is kept for the next rung."""
        title, runner = "Taking gradients", self.runner
        windows = _subsample(windows, SEQ_LEN, gradient_tokens(runner.embedding.columns))
        if (key := (windows_hash(windows), first_layer)) not in self._output_hessians:
            self._output_hessians.clear()  # This frees the disk that earlier Hessians take.
            work = self.workspace(title, Workload.taking_gradients, runner, windows, folder)
            passes = Backpropagation(runner, work, WeightReader(self.source), torch.Generator().manual_seed(0))
            with self.stage(title, 2 * len(runner.layers) - first_layer) as advance:
                self._output_hessians[key] = find_output_hessians(passes, first_layer, advance)
        return self._output_hessians[key]

    def importances(
        self, source: Source, windows: torch.Tensor, state: CalibrationState, smooths: bool
    ) -> Iterator[dict[str, Importance]]:
        """Start the pass that collects importances. `source` is this session's source, or a spool of that source."""
        title, estimate, is_spooled = (
            "Calibrating (imatrix)",
            Workload.collecting_importances,
            source is not self.source,
        )
        may_hold_layers = not is_spooled and self.device.type != "cpu"
        # Without a spool, the shard writer rounds the previous layer meanwhile. On a short text, both are as much work.
        shares_cores = not is_spooled and windows.numel() <= 2 * CPU_TOKENS
        threads = max(1, torch.get_num_threads() // 2) if shares_cores else torch.get_num_threads()
        with using_threads(threads):
            work = self.workspace(title, estimate, self.runner, windows, state.folder, may_hold_layers)
        steps = collect_importances(self.runner, work, WeightReader(source), state, smooths)

        def next_step() -> dict[str, Importance] | None:
            with using_threads(threads):  # The caller's own work between the steps keeps all threads.
                return next(steps, None)

        return iter(next_step, None)

    def start_evaluation(
        self,
        source: Source,
        quantized: ValueReader,
        windows: torch.Tensor,
        folder: Path,
        traces: dict[str, Trace],
        reads_ahead: bool,
        may_hold_layers: bool,
        inputs: InputsReader | None,
    ) -> TracePair:
        """Prepare to compare the `quantized` weights with the source's on these windows.

        `traces` has the source's runs by the hash of their windows, so that several quantized copies share one run.
        """
        decoding_device = self.device if has_own_memory(self.device) else None
        source_reader, copy_reader = WeightReader(source), WeightReader(quantized, decoding_device=decoding_device)
        runner = self._float32_runner
        work = self.workspace("Evaluating", Workload.evaluating, runner, windows, folder, may_hold_layers)
        if (key := windows_hash(windows)) not in traces:
            # In lockstep, a GPU still reads the source ahead, except from a spool, which may lack the next layer.
            source_reads_ahead = reads_ahead or (source is self.source and decoding_device is not None)
            traces[key] = Trace(runner, work, source_reader, source_reads_ahead)
        copy = Trace(runner, work, copy_reader, reads_ahead, traces[key], inputs)
        return TracePair(runner, work, (source_reader, copy_reader), traces[key], copy)

    @cached_property
    def _float32_runner(self) -> Runner:
        """The model in float32. In bf16, the source's own rounding errors would hide those of a good copy."""
        return self.runner if self.runner.dtype == torch.float32 else Runner(self.inventory, self.device, torch.float32)

    def workspace(
        self,
        title: str,
        estimate: Callable[[Workload], Estimate],
        runner: Runner,
        windows: torch.Tensor,
        folder: Path,
        may_hold_layers: bool = True,
    ) -> Workspace:
        """Choose the batch sizes for a pass, say how much memory it needs, and return its workspace."""
        files = (self.source.tensors[piece.tensor].file for weight in self.inventory.weights for piece in weight.pieces)
        is_streamed = not all(map(self.source.store.is_local, files))
        experts_run_apart = any(isinstance(module, Experts) for layer in runner.layers for module in layer.modules())
        workload = Workload(self.inventory, len(windows), windows.shape[1], is_streamed, experts_run_apart)

        def needs(batching: Batching) -> Estimate:
            return estimate(workload.run_with(batching, runner.dtype.itemsize))

        budget = self.budget
        batching = budget.batching(workload, needs)
        if not may_hold_layers:
            batching = replace(batching, holds_layers=False, holds_heads=False)
        memory = format_size(budget.memory(needs(batching)))
        message = (
            f"{title} on {len(windows)} × {windows.shape[1]} tokens needs about {memory} of memory, on {self.device}"
        )
        if message not in self._announced:
            self._announced.add(message)
            self.progress.say(message)
        least_memory = budget.memory(needs(Batching()))
        return Workspace(
            windows, folder, runner.dtype, self.device, batching, least_memory, self.progress, self._workspaces
        )

    @contextmanager
    def stage(self, title: str, layers: int) -> Iterator[Callable[[int], None]]:
        """Show the progress through this many layers, and report an overflowing scale as an `InputError`."""
        with self.progress.stage(title, layers, "layers") as advance:
            try:
                yield advance
            except NotFiniteError as error:
                raise InputError("A weight is too large for this format's 16-bit scales. Use --format mlx.") from error

    def _unseen_windows(
        self, text: Text, count: int, length: int, calibrations: Sequence[Mapping[str, Any]]
    ) -> tuple[torch.Tensor, bool]:
        """Return the windows that are in no calibration text, and whether any were left out."""
        spare = sum(record["tokens"] // length + 2 for record in calibrations)  # So many windows may be left out.
        windows, _ = self._windows(text, count + spare, length)
        unseen = windows
        for fingerprint in (record["fingerprint"] for record in calibrations):
            if windows.shape[1] < (shortest := shortest_window(fingerprint)):
                raise InputError(
                    f"Windows of {windows.shape[1]} tokens are too short to check that calibration has not seen them. "
                    f"Use --seq-len {shortest} or more."
                )
            unseen = unseen_windows(unseen, fingerprint) if len(unseen) else unseen
        return unseen[:count], len(unseen) < len(windows)

    def _windows(self, text: Text, count: int, length: int, spread: bool = False) -> tuple[torch.Tensor, list[str]]:
        """Read windows that fit the model's context length and vocabulary. Add a note if they were shortened."""
        key = self.runner.config.attribute_map.get(_CONTEXT_LENGTH_KEY, _CONTEXT_LENGTH_KEY)
        longest = self.inventory.checkpoint.text_config.get(key) or length
        windows = read_windows(text, self.tokenizer, count, min(length, longest), spread)
        if windows.numel() and windows.max() >= (vocabulary := min(table.shape[0] for table in self.runner.tables)):
            raise InputError(
                f"The tokenizer has tokens beyond the model's {vocabulary}. Check that it belongs to this model."
            )
        return windows, [f"Samples have {longest} tokens, which is the model's limit."] if longest < length else []


def _cached_costs(key: object) -> CostTable | None:
    """Return the costs that were cached under a key, which must cover all that a measurement depends on."""
    table = load_cached("costs", key)
    return table if isinstance(table, dict) else None


def _subsample(windows: torch.Tensor, length: int, tokens: int) -> torch.Tensor:
    """Cut the windows to `length`, and keep evenly spaced ones that have about `tokens` tokens in all."""
    shortened = windows[:, :length]
    return shortened[:: math.ceil(shortened.numel() / tokens)]
