"""`--measure`: estimates the loss that each module adds in each scheme, from one forward and one backward pass.

For small errors, the KL divergence is half the sum of each weight's squared error times its diagonal Fisher
information, which is its squared gradient. The Fisher information is approximated by a factor for each row times a
factor for each column.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from hubquant.calibration.gradients import Backpropagation
from hubquant.calibration.grids import Grid
from hubquant.calibration.method import CostTable
from hubquant.calibration.runner import Runner
from hubquant.calibration.weight_reader import WeightReader
from hubquant.calibration.workspace import Activations, Workspace
from hubquant.model.weights import ValueReader, Weight
from hubquant.quants.codec import GridCodec
from hubquant_kernels.torch_backend import as_tensor

Candidates = Mapping[str, Sequence[GridCodec]]  # The codecs to measure, by weight id.
_SAMPLED_ROWS = 128  # For each weight. A stack of experts divides them among its matrices.


@dataclass(frozen=True)
class _Fisher:
    """The Fisher information of a weight's matrices, summed to (matrices, rows) and to (matrices, columns)."""

    rows: torch.Tensor
    columns: torch.Tensor

    @staticmethod
    def empty(weight: Weight, device: torch.device) -> "_Fisher":
        sizes = weight.piece_rows, weight.columns
        return _Fisher(*(torch.zeros(len(weight.pieces), size, device=device) for size in sizes))

    @staticmethod
    def of(weight: Weight, gradient: torch.Tensor) -> "_Fisher":
        """Square the gradient of the whole text, so that the result does not depend on the batch size."""
        squares = gradient.float().square_().view(len(weight.pieces), weight.piece_rows, -1)
        return _Fisher(squares.sum(2), squares.sum(1))


@dataclass(frozen=True)
class _RowSample:
    """Some rows of each matrix of a weight, drawn in proportion to their Fisher information.

    The matrices lie side by side in `rows`. A squared error there costs its column's `importance`.
    """

    weight: Weight
    rows: torch.Tensor
    importance: torch.Tensor

    @staticmethod
    def draw(
        weight: Weight, fisher: _Fisher, read: Callable[[torch.Tensor], torch.Tensor], rng: torch.Generator
    ) -> "_RowSample":
        """Draw the rows. `read` returns the weight's rows by number, counting through all of its matrices."""
        rows, columns = fisher.rows.cpu(), fisher.columns.cpu()
        totals = rows.sum(1, keepdim=True)
        is_usable = (totals > 0) & totals.isfinite()
        count = max(8, _SAMPLED_ROWS // len(rows))
        drawn = torch.multinomial(torch.where(is_usable, rows, 1.0), count, replacement=True, generator=rng)
        numbers = drawn + weight.piece_rows * torch.arange(len(rows))[:, None]
        importance = torch.where(is_usable, totals * (columns / columns.sum(1, keepdim=True)), 0.0)
        return _RowSample(weight, read(numbers.T.flatten()).cpu().float().view(count, -1), importance.flatten())

    def cost(self, codec: GridCodec) -> float:
        """Quantize the rows with the codec, and return the weighted squared error."""
        errors = Grid(codec, self.rows.device).search(self.rows, self.importance).values().sub_(self.rows)
        return float((errors.square_() @ self.importance).mean())


def measure_costs(
    runner: Runner,
    work: Workspace,
    reader: WeightReader,
    by_format: Sequence[Candidates],
    report: Callable[[int], None],
) -> list[CostTable]:
    """Estimate the KL divergence per token that each candidate codec adds. Return one table for each format."""
    tables: list[CostTable] = [{} for _ in by_format]
    for sample in _Measurement(runner, work, reader, torch.Generator().manual_seed(0)).samples(report):
        for candidates, costs in zip(by_format, tables, strict=True):
            if (id := sample.weight.id) in candidates:
                kl = np.array([sample.cost(codec) for codec in candidates[id]]) / (2 * work.tokens.numel())
                # A tied embedding is sampled twice, as the head and as the embedding, so add the two costs.
                costs[id] = (np.asarray(costs.get(id, 0.0)) + kl).tolist()
    return tables


class _Measurement(Backpropagation):
    """The pass that samples every weight's rows."""

    def samples(self, report: Callable[[int], None]) -> Iterator[_RowSample]:
        """Yield a sample of each weight, from the head back to the embedding."""
        runner, work = self.runner, self.work
        embedded = self.look_up()
        inputs = self.forward(embedded, report)
        gradients, sample = work.retry_on_oom(partial(self._sample_head, inputs.pop()))
        yield sample
        for index in reversed(range(len(runner.layers))):
            gradients, samples = work.retry_on_oom(partial(self._sample_layer, index, inputs.pop(), gradients))
            yield from samples
            report(1)
        yield from work.retry_on_oom(partial(self._sample_tables, embedded, gradients))

    def _sample_head(self, states: Activations) -> tuple[Activations, _RowSample]:
        head, values = self.runner.head, self.head_values()
        fisher = _Fisher.empty(head, self.runner.device)

        def add(inputs: torch.Tensor, output_gradients: torch.Tensor) -> None:
            inputs, output_gradients = inputs.float().square(), output_gradients.float().square()
            fisher.rows.add_(inputs.sum(1) @ output_gradients)
            fisher.columns.add_(output_gradients.sum(1) @ inputs)

        gradients = self.through_head(states, values, add)
        return gradients, _RowSample.draw(head, fisher, partial(_read_rows, values, head), self.rng)

    def _sample_layer(
        self, index: int, states: Activations, output_gradients: Activations
    ) -> tuple[Activations, list[_RowSample]]:
        with self.runner.layer(index, self.reader, self.work, prefetch_step=-1) as layer:
            parameters = {
                id: linear.get_parameter("weight").requires_grad_(True) for id, linear in layer.linears.items()
            }
            gradients, samples = self.backward(layer, states, output_gradients), []
            for id, parameter in parameters.items():
                # A module that only selects, such as an indexer, gets no gradient. A cost of 0 would be wrong for it.
                if parameter.grad is not None:
                    weight, rows = layer.matrices[id].weight, layer.matrices[id].exact.flatten(0, 1)
                    fisher = _Fisher.of(weight, parameter.grad)
                    samples.append(_RowSample.draw(weight, fisher, rows.__getitem__, self.rng))
        return gradients, samples

    def _sample_tables(self, embedded: Sequence[Activations], gradients: Activations) -> list[_RowSample]:
        runner, tokens = self.runner, self.work.tokens
        enter = runner.load_entry(self.reader)
        fishers = [_Fisher.empty(table, tokens.device) for table in runner.tables]
        for batch in self.work.batches():
            rows = [table_rows[batch].requires_grad_(True) for table_rows in embedded]
            row_gradients = torch.autograd.grad(enter(rows, tokens[batch]), rows, gradients[batch])
            for fisher, gradient in zip(fishers, row_gradients, strict=True):
                squares = gradient.float().square().cpu()
                np.add.at(fisher.rows[0].numpy(), tokens[batch].numpy(), squares.sum(-1).numpy())
                fisher.columns.add_(squares.sum((0, 1)))
        return [
            _RowSample.draw(table, fisher, partial(_read_rows, self.reader.fetch_whole([table]), table), self.rng)
            for table, fisher in zip(runner.tables, fishers, strict=True)
        ]


def _read_rows(values: ValueReader, weight: Weight, numbers: torch.Tensor) -> torch.Tensor:
    return as_tensor(np.concatenate([values(weight, row, row + 1) for row in numbers.tolist()]))
