"""A source that is ready to be run: checked, with its tokenizer, on a device."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers

from hubquant.codecs.base import GridCodec
from hubquant.codecs.scheme import Scheme
from hubquant.errors import InputError
from hubquant.model.inventory import Inventory
from hubquant.progress import Progress
from hubquant.records.reports import Evaluation
from hubquant.running.cache import Table, cached
from hubquant.running.estimates import Estimate, Workload
from hubquant.running.evaluation import compare
from hubquant.running.machine import fastest_dtype, operations_per_second, pick_device
from hubquant.running.reading import Reader, Values
from hubquant.running.runner import Runner
from hubquant.running.sensitivity import measure_costs
from hubquant.running.sizes import MEASURED_TOKENS
from hubquant.running.tokens import load_tokenizer, read_windows, shortest_window, unseen
from hubquant.sources.side_files import read_side_files
from hubquant.sources.source import Source
from hubquant.sources.texts import Text
from hubquant.text import format_duration, format_size
from hubquant_kernels import NotFiniteError

_FEWEST_DISTINCT_TOKENS = 10
_LONGEST = "max_position_embeddings"


class Session:
    def __init__(self, source: Source, inventory: Inventory, device: str | None, threads: int, progress: Progress):
        """Reads no weights, so that what cannot be run is refused at once."""
        self.source, self.inventory, self.progress = source, inventory, progress
        self.device = pick_device(device, threads)
        self.runner = Runner(inventory, self.device, fastest_dtype(self.device))
        known = source.config["model_type"] in transformers.CONFIG_MAPPING
        model_type = source.config["model_type"] if known else self.runner.config.model_type
        self.tokenizer = load_tokenizer(read_side_files(source.store, source.store.origin), model_type)

    def calibration_windows(self, text: Text, samples: int, seq_len: int) -> tuple[torch.Tensor, list[str]]:
        windows, notes = self._windows(text, samples, seq_len)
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
        self, windows: torch.Tensor, options: Mapping[str, list[GridCodec]], folder: Path
    ) -> dict[str, dict[Scheme, float]]:
        """Estimates, by weight id, the loss that the scheme of each of its `options` would add."""
        windows = windows[:: math.ceil(windows.numel() / MEASURED_TOKENS)]

        def run() -> Table:
            with self.stage("Measuring", Workload.measuring, self.runner, windows, passes=2) as advance:
                return measure_costs(self.runner, Reader(self.source), windows, options, folder, advance)

        key = (version("hubquant"), self.source.identity, windows.tolist(), options, self.runner.dtype)
        table, known = cached(key, run)
        if known:
            self.progress.say("Using the cached measurement of this source and text")
        return {
            id: {codec.scheme: cost for codec, cost in zip(options[id], costs, strict=True)}
            for id, costs in table.items()
        }

    def evaluate(self, quantized: Values, windows: torch.Tensor, title: str, folder: Path) -> Evaluation:
        runner = Runner(self.inventory, self.device, torch.float32)
        with self.stage("Evaluating", Workload.evaluating, runner, windows) as advance:
            figures = compare(runner, Reader(self.source), Reader(quantized), windows, folder, advance)
        return Evaluation(text=title, windows=len(windows), seq_len=windows.shape[1], **figures)

    def _windows(self, text: Text, count: int, length: int) -> tuple[torch.Tensor, list[str]]:
        key = self.runner.config.attribute_map.get(_LONGEST, _LONGEST)  # GPT-2 calls it n_positions.
        longest = self.inventory.checkpoint.text_config.get(key) or length
        windows = read_windows(text, self.tokenizer, count, min(length, longest))
        if windows.numel() and windows.max() >= (vocabulary := min(table.shape[0] for table in self.runner.tables)):
            raise InputError(
                f"The tokenizer has tokens beyond the model's {vocabulary}. Check that both are of one model."
            )
        return windows, [f"Samples have {longest} tokens, which is the model's limit."] if longest < length else []

    @contextmanager
    def stage(
        self,
        title: str,
        estimate: Callable[[Workload], Estimate],
        runner: Runner,
        windows: torch.Tensor,
        passes: int = 1,
        done: int = 0,
    ) -> Iterator[Callable[[int], None]]:
        """Announces so many passes over the layers, of which some are `done`, and shows their progress."""
        files = (self.source.tensors[piece.tensor].file for w in self.inventory.weights for piece in w.pieces)
        is_streamed, layers = not all(map(self.source.store.is_local, files)), len(runner.layers)
        needs = estimate(Workload(self.inventory, len(windows), windows.shape[1], is_streamed))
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
