"""Estimates what each module costs the model's output in each scheme, from one pass forward and one back.

For small changes, the KL divergence is half the sum of each weight's squared error times its Fisher information: its
squared gradient, with labels drawn from the model itself. That is kept as a factor for each row and for each column.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from hubquant.codecs.base import GridCodec
from hubquant.model.weights import Weight
from hubquant.running.activations import Activations
from hubquant.running.grid import Grid
from hubquant.running.reading import Reader, Values, as_tensor
from hubquant.running.runner import Runner
from hubquant.running.sizes import LOGIT_TOKENS

_SAMPLED_ROWS = 128


@dataclass(frozen=True)
class _Fisher:
    rows: torch.Tensor
    columns: torch.Tensor

    @staticmethod
    def empty(weight: Weight) -> "_Fisher":
        return _Fisher(torch.zeros(weight.piece_rows), torch.zeros(weight.columns))


def measure_costs(
    runner: Runner,
    reader: Reader,
    tokens: torch.Tensor,
    options: Mapping[str, Sequence[GridCodec]],
    folder: Path,
    advance: Callable[[int], None],
) -> dict[str, list[float]]:
    """Estimates, by weight id, the KL divergence per token that each of its `options` would add."""
    chance = torch.Generator().manual_seed(0)
    costs: dict[str, list[float]] = {}
    for weight, fishers, values in _fishers(runner, reader, tokens, folder, chance, advance):
        if weight.id in options:
            grids = [Grid(codec) for codec in options[weight.id]]
            found = sum(_costs(weight, piece, fisher, values, grids, chance) for piece, fisher in enumerate(fishers))
            # A tied embedding comes twice: as the head, and as itself.
            costs[weight.id] = (np.asarray(costs.get(weight.id, 0.0)) + found / (2 * tokens.numel())).tolist()
        del values  # It may hold the whole head.
    return costs


def _fishers(
    runner: Runner,
    reader: Reader,
    tokens: torch.Tensor,
    folder: Path,
    chance: torch.Generator,
    advance: Callable[[int], None],
) -> Iterator[tuple[Weight, list[_Fisher], Values]]:
    """Each weight, with values that have it at hand."""
    embedded = [runner.look_up(table, folder, tokens, reader) for table in runner.tables]
    enter, inputs = runner.load_entry(reader), [runner.states(folder, tokens)]
    for batch in inputs[0].batches():
        inputs[0][batch] = enter([rows[batch] for rows in embedded])
    for index in range(len(runner.layers)):
        inputs.append(runner.states(folder, tokens))
        with runner.layer(index, reader) as layer:
            layer.advance(inputs[-2], inputs[-1])
        advance(1)

    gradients = inputs.pop()
    values = reader.holding([*runner.outside, runner.head])
    yield runner.head, [_through_head(runner, Reader(values), gradients, chance)], values
    del values
    for index in reversed(range(len(runner.layers))):
        states = inputs.pop()
        with runner.layer(index, reader) as layer:
            weights = [weight for weight in runner.by_layer[index] if weight.id in layer.linears]
            found = {weight.id: [_Fisher.empty(weight) for _ in weight.pieces] for weight in weights}
            watched = [
                (linear.get_parameter("weight").requires_grad_(True), fisher, name)
                for name, fishers in found.items()
                for linear, fisher in zip(layer.linears[name], fishers, strict=True)
            ]
            reached = set()
            for batch in states.batches():
                hidden = states[batch].requires_grad_(True)
                layer(hidden).backward(gradients[batch])
                assert hidden.grad is not None
                gradients[batch] = hidden.grad
                for parameter, fisher, name in watched:
                    if parameter.grad is not None:
                        reached.add(name)
                        squares, parameter.grad = parameter.grad.float().square_(), None
                        fisher.rows.add_(squares.sum(1).cpu())
                        fisher.columns.add_(squares.sum(0).cpu())
            del watched
            # What only selects, as an indexer does, gets no gradient. That does not make it free to round.
            yield from ((weight, found[weight.id], layer.values) for weight in weights if weight.id in reached)
        advance(1)

    of_tables = [_Fisher.empty(table) for table in runner.tables]
    for batch in gradients.batches():
        rows = [each[batch].requires_grad_(True) for each in embedded]
        for fisher, slope in zip(of_tables, torch.autograd.grad(enter(rows), rows, gradients[batch]), strict=True):
            squares = slope.float().square().cpu()
            fisher.rows.index_add_(0, tokens[list(batch)].flatten(), squares.sum(-1).flatten())
            fisher.columns.add_(squares.sum((0, 1)))
    for table, fisher in zip(runner.tables, of_tables, strict=True):
        yield table, [fisher], reader.holding([table])


def _through_head(runner: Runner, reader: Reader, states: Activations, chance: torch.Generator) -> _Fisher:
    """Replaces the last layer's outputs with their gradients."""
    head, fisher = runner.load_head(reader), _Fisher.empty(runner.head)
    seen: list[torch.Tensor] = []
    with runner.shell.head.register_forward_hook(lambda _, inputs, output: seen.extend((inputs[0], output))):
        for sample in range(states.count):
            window = states[[sample]]
            for part in window.split(LOGIT_TOKENS, dim=1):
                hidden = part.clone().requires_grad_(True)
                logits = head(hidden)[0]
                slope = logits.detach().softmax(-1)
                drawn = torch.rand(len(slope), 1, generator=chance).to(slope.device)
                labels = torch.searchsorted(slope.cumsum(-1), drawn).clamp_(max=slope.shape[1] - 1)
                slope.scatter_add_(1, labels, torch.full_like(drawn, -1))
                by_hidden, by_output = torch.autograd.grad(logits, (hidden, seen[1]), slope)
                inputs, outputs = seen[0][0].detach().float().square(), by_output[0].float().square()
                fisher.rows.add_((inputs.sum(1) @ outputs).cpu())
                fisher.columns.add_((outputs.sum(1) @ inputs).cpu())
                part.copy_(by_hidden)
                seen.clear()
            states[[sample]] = window
    return fisher


def _costs(
    weight: Weight, piece: int, fisher: _Fisher, values: Values, grids: Sequence[Grid], chance: torch.Generator
) -> np.ndarray:
    """Rounds a sample of rows, drawn in proportion to how much each matters, in every scheme."""
    total = float(fisher.rows.sum())
    if not 0 < total < float("inf"):
        return np.zeros(len(grids))
    drawn = torch.multinomial(fisher.rows, max(8, _SAMPLED_ROWS // len(weight.pieces)), True, generator=chance)
    first = piece * weight.piece_rows
    rows = as_tensor(np.concatenate([values(weight, first + row, first + row + 1) for row in drawn.tolist()]))
    share = fisher.columns / fisher.columns.sum()
    return np.array([total * float(((g.search(rows, share).values() - rows).square() @ share).mean()) for g in grids])
