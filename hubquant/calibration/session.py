"""A source that is ready to be run: checked, with its tokenizer, on a device."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from hubquant.calibration.cache import Table, cached
from hubquant.calibration.checkpoint import Checkpoint
from hubquant.calibration.evaluation import compare
from hubquant.calibration.machine import fastest_dtype, operations_per_second, pick_device
from hubquant.calibration.reading import Reader, Values
from hubquant.calibration.rounding import Calibration
from hubquant.calibration.runner import Runner
from hubquant.calibration.sensitivity import measure_costs
from hubquant.calibration.tokens import load_tokenizer, read_windows, shortest_window, unseen
from hubquant.errors import InputError
from hubquant.planning.allocation import Costs
from hubquant.planning.inventory import Inventory
from hubquant.planning.needs import estimate
from hubquant.progress import Progress
from hubquant.sources.side_files import read_side_files
from hubquant.sources.source import Source
from hubquant.sources.texts import Text
from hubquant.values.method import MEASURED_TOKENS, Method
from hubquant.values.plan import Scheme, Schemes
from hubquant.values.reports import Evaluation
from hubquant.values.text import format_duration, format_size, some
from hubquant.writing.codes import CodeStore
from hubquant.writing.staging import CALIBRATION
from hubquant_kernels import NotFiniteError

_FEWEST_DISTINCT_TOKENS = 10


class Session:
    def __init__(self, source: Source, inventory: Inventory, device: str | None, threads: int, progress: Progress):
        """Reads no weights, so that what cannot be run is refused at once."""
        self.source, self.inventory, self.progress = source, inventory, progress
        self.device = pick_device(device, threads)
        self.runner = Runner(inventory, self.device, fastest_dtype(self.device))
        self.tokenizer = load_tokenizer(read_side_files(source.store, source.store.origin), source.config)

    def calibration_windows(self, text: Text, method: Method) -> tuple[torch.Tensor, list[str]]:
        windows, notes = self._windows(text, method.samples, method.seq_len)
        count, length = windows.shape
        if count < method.samples and not (text.bundled and count):
            raise InputError(
                f"Calibration needs {method.samples * length:,} tokens ({method.samples} samples of {length}), and "
                f"{text.title} has {count} such samples. Give more text, or lower --samples or --seq-len."
            )
        if len(windows.unique()) < min(_FEWEST_DISTINCT_TOKENS, windows.numel() // 8):
            raise InputError(f'{text.title} repeats the same few tokens. If it has fields, call the right one "text".')
        if count < method.samples:
            notes.append(
                f"The bundled text has {count} samples of {length} tokens, so {method.samples} became {count}."
            )
        return windows, notes

    def evaluation_windows(self, text: Text, count: int, length: int, seen: Mapping[str, Any] | None) -> torch.Tensor:
        """The first that are not in the calibration text, of which `seen` is the record."""
        windows, _ = self._windows(text, count + (seen["tokens"] // length + 2 if seen else 0), length)
        if seen and windows.shape[1] < (least := shortest_window(seen["fingerprint"])):
            raise InputError(
                f"Shorter windows cannot be told from the calibration text. Use --seq-len {least} or more."
            )
        fresh = unseen(windows, seen["fingerprint"])[:count] if seen else windows
        if len(fresh) < 2:  # An uncertainty needs two.
            fault = "has calibrated this model" if len(windows) > len(fresh) else "is too short"
            raise InputError(
                f"{text.title} {fault}: evaluation needs at least {2 * windows.shape[1]:,} tokens that calibration "
                "has not seen. Give other text, or none for the bundled one."
            )
        return fresh

    def measure(
        self, windows: torch.Tensor, options: Mapping[str, list[Scheme]], symmetric: bool, folder: Path
    ) -> Costs:
        windows = windows[:: math.ceil(windows.numel() / MEASURED_TOKENS)]

        def run() -> Table:
            with self._stage("measure", "Measuring", self.runner, windows, Method(), passes=2) as advance:
                return measure_costs(self.runner, Reader(self.source), windows, options, symmetric, folder, advance)

        key = (version("hubquant"), self.source.identity, windows.tolist(), options, symmetric, self.runner.dtype)
        table, known = cached(key, run)
        if known:
            self.progress.say("Using the cached measurement of this source and text")
        return {name: dict(zip(options[name], costs, strict=True)) for name, costs in table.items()}

    def calibrate(
        self, windows: torch.Tensor, method: Method, schemes: Schemes, symmetric: bool, folder: Path
    ) -> tuple[CodeStore | None, list[str]]:
        """Goes on from what an earlier run left in the folder. There is no store if nothing could be calibrated."""
        weights = [(weight.id, weight.label, weight.dtype) for weight in self.inventory.weights]
        settings = (weights, sorted(schemes.items()), symmetric, method, windows.tolist())
        key = (version("hubquant"), self.source.identity, settings, self.runner.dtype, self.device)
        checkpoint, layers = Checkpoint(folder / CALIBRATION, key), len(self.runner.layers)
        if (done := checkpoint.done) > layers:
            self.progress.say("Using the finished calibration of an earlier run")
        else:
            if done:
                place = f"layer {done + 1} of {layers}" if done < layers else "the head"
                self.progress.say(f"An earlier calibration was stopped: resuming at {place}")
            calibration = Calibration(self.runner, Reader(self.source), schemes, symmetric, method, windows, checkpoint)
            title = f"Calibrating ({method.name})"
            with self._stage(method.name, title, self.runner, windows, method, done=done) as advance:
                calibration.run(advance)
        notes = [f"{event}: {some(dict.fromkeys(names), 2)}." for event, names in checkpoint.events.items() if names]
        return checkpoint.store if checkpoint.calibrated else None, notes

    def evaluate(self, quantized: Values, windows: torch.Tensor, title: str, folder: Path) -> Evaluation:
        runner = Runner(self.inventory, self.device, torch.float32)
        with self._stage("eval", "Evaluating", runner, windows, Method()) as advance:
            figures = compare(runner, Reader(self.source), Reader(quantized), windows, folder, advance)
        return Evaluation(text=title, windows=len(windows), seq_len=windows.shape[1], **figures)

    def _windows(self, text: Text, count: int, length: int) -> tuple[torch.Tensor, list[str]]:
        longest = self.inventory.checkpoint.text_config.get("max_position_embeddings") or length
        windows = read_windows(text, self.tokenizer, count, min(length, longest))
        if windows.numel() and windows.max() >= (vocabulary := self.runner.embedding.shape[0]):
            raise InputError(
                f"The tokenizer has tokens beyond the model's {vocabulary}. Check that both are of one model."
            )
        return windows, [f"Samples have {longest} tokens, which is the model's limit."] * (longest < length)

    @contextmanager
    def _stage(
        self,
        task: str,
        title: str,
        runner: Runner,
        windows: torch.Tensor,
        method: Method,
        passes: int = 1,
        done: int = 0,
    ) -> Iterator[Callable[[int], None]]:
        method, layers = replace(method, samples=len(windows), seq_len=windows.shape[1]), len(runner.layers)
        files = (self.source.tensors[piece.tensor].file for w in self.inventory.weights for piece in w.pieces)
        needs = estimate(task, self.inventory, method, streamed=not all(map(self.source.store.is_local, files)))
        seconds = needs.operations * (1 - done / layers) / operations_per_second(self.device, runner.dtype)
        self.progress.say(
            f"{title} on {len(windows)} × {windows.shape[1]} tokens should take about {format_duration(seconds)} "
            f"and {format_size(needs.memory)} of memory, on {self.device}"
        )
        with self.progress.stage(title, passes * layers - done, "layers") as advance:
            try:
                yield advance
            except NotFiniteError as error:
                raise InputError("A weight is too large for this format's 16-bit scales. Use --format mlx.") from error
