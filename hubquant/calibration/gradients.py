"""Backpropagation through the model, one layer at a time, and the output Hessians that `best` takes from it.

The labels are sampled from the model's own predictions, so products of gradients estimate the Fisher information.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from hubquant.calibration.batching import LOGIT_TOKENS
from hubquant.calibration.experts import Experts
from hubquant.calibration.layer import Layer
from hubquant.calibration.moments import Moments
from hubquant.calibration.routing import run_layer
from hubquant.calibration.runner import Runner
from hubquant.calibration.weight_reader import Reader, Values
from hubquant.calibration.workspace import Activations, Workspace, open_scratch
from hubquant.checkpoints.folder import write_range
from hubquant.model.entries import Role

HeadWatcher = Callable[[torch.Tensor, torch.Tensor], None]  # Gets the head's inputs, and the gradients of its outputs.


@dataclass(frozen=True)
class Backpropagation:
    """The steps of a forward and a backward pass that keep only one layer in memory at a time."""

    runner: Runner
    work: Workspace
    reader: Reader
    rng: torch.Generator

    def look_up(self) -> list[Activations]:
        """Return the text's rows of each embedding table."""
        runner, work = self.runner, self.work
        return [work.retry_on_oom(partial(runner.look_up, table, work, self.reader)) for table in runner.tables]

    def forward(self, embedded: Sequence[Activations], report: Callable[[int], None]) -> list[Activations]:
        """Return the inputs of every layer, followed by the last layer's outputs. `embedded` has the tables' rows."""
        inputs = [self.work.retry_on_oom(partial(self._enter, embedded))]
        for index in range(len(self.runner.layers)):
            inputs.append(self.work.retry_on_oom(partial(self._through_layer, index, inputs[-1])))
            report(1)
        return inputs

    def head_values(self) -> Values:
        """Fetch the head and the other weights outside the layers."""
        return self.reader.fetch_whole([*self.runner.outside, self.runner.head])

    def through_head(self, states: Activations, values: Values, watch: HeadWatcher | None = None) -> Activations:
        """Compute the loss from the last layer's outputs, and return its gradients with respect to these outputs."""
        head, gradients = self.runner.load_head(Reader(values)), self._new_states()
        head_io: list[torch.Tensor] = []
        with self.runner.recorder.head.register_forward_hook(
            lambda _, inputs, output: head_io.extend((inputs[0], output))
        ):
            for sample in range(states.count):
                window = states[[sample]]
                for part in window.split(LOGIT_TOKENS, dim=1):
                    hidden = part.clone().requires_grad_(True)
                    logits = head(hidden)[0]
                    # The cross-entropy's gradient is the softmax, minus 1 at the label.
                    logit_gradients = logits.detach().softmax(-1)
                    uniform = torch.rand(len(logit_gradients), 1, generator=self.rng).to(logit_gradients.device)
                    labels = torch.searchsorted(logit_gradients.cumsum(-1), uniform).clamp_(
                        max=logit_gradients.shape[1] - 1
                    )
                    logit_gradients.scatter_add_(1, labels, torch.full_like(uniform, -1))
                    hidden_gradients, output_gradients = torch.autograd.grad(
                        logits, (hidden, head_io[1]), logit_gradients
                    )
                    if watch:
                        watch(head_io[0][0].detach(), output_gradients[0])
                    part.copy_(hidden_gradients)
                    head_io.clear()
                gradients[range(sample, sample + 1)] = window
        return gradients

    def backward(self, layer: Layer, states: Activations, output_gradients: Activations) -> Activations:
        """Return the gradients of the layer's inputs, which are `states`."""
        gradients = self._new_states()
        for batch in self.work.batches():
            hidden = states[batch].requires_grad_(True)
            layer(hidden).backward(output_gradients[batch])
            assert hidden.grad is not None
            gradients[batch] = hidden.grad
        return gradients

    def _enter(self, embedded: Sequence[Activations]) -> Activations:
        enter, states = self.runner.load_entry(self.reader), self._new_states()
        for batch in self.work.batches():
            states[batch] = enter([rows[batch] for rows in embedded], self.work.tokens[batch])
        return states

    def _through_layer(self, index: int, states: Activations) -> Activations:
        with self.runner.layer(index, self.reader, self.work) as layer:
            return run_layer(layer, self.work, states, self._new_states())

    def _new_states(self) -> Activations:
        return self.work.new_activations(self.runner.layout.width)


class OutputHessians:
    """The Hessians of the loss with respect to matrices' outputs, by weight id, in a temporary file.

    Each Hessian is the sum of g gᵀ over the tokens, where g is the gradient of the outputs. It says how errors in
    different rows of the matrix combine. All experts of a layer share one Hessian.
    """

    def __init__(self, folder: Path) -> None:
        self._file = open_scratch(folder, self)
        self._locations: dict[str, tuple[int, int, int]] = {}  # Each Hessian's offset, rows and tokens.

    def add(self, id: str, moments: Moments) -> None:
        self._locations[id] = offset, _, _ = os.fstat(self._file).st_size, len(moments.sums), moments.tokens
        write_range(self._file, offset, moments.sums.flatten().cpu().numpy().view(np.uint8).data)

    def get(self, id: str, device: torch.device) -> Moments | None:
        if id not in self._locations:
            return None
        offset, rows, tokens = self._locations[id]
        sums = torch.empty(rows, rows)
        os.preadv(self._file, [sums.numpy().data], offset)
        return Moments(sums.to(device), tokens)


def find_output_hessians(passes: Backpropagation, first_layer: int, report: Callable[[int], None]) -> OutputHessians:
    """Compute the output Hessians of the layers from `first_layer` on."""
    runner, work, hessians = passes.runner, passes.work, OutputHessians(passes.work.folder)
    inputs = passes.forward(passes.look_up(), report)
    gradients = work.retry_on_oom(partial(passes.through_head, inputs.pop(), passes.head_values()))
    for index in reversed(range(first_layer, len(runner.layers))):
        gradients = work.retry_on_oom(
            partial(_backward_with_hessians, passes, index, inputs.pop(), gradients, hessians)
        )
        report(1)
    return hessians


def _backward_with_hessians(
    passes: Backpropagation, index: int, states: Activations, output_gradients: Activations, hessians: OutputHessians
) -> Activations:
    """Add one layer's output Hessians to `hessians`, and return the gradients of the layer's inputs."""

    def watch(moments: Moments, _: nn.Module, __: object, output: object) -> None:
        if isinstance(output, torch.Tensor) and output.requires_grad and output.shape[-1] == len(moments.sums):
            output.register_hook(moments.add)

    runner, watched = passes.runner, {}
    with runner.layer(index, passes.reader, passes.work, step=-1) as layer, ExitStack() as hooks:
        for id, module in _watched_modules(layer, runner.embedding.columns).items():
            watched[id] = Moments.empty(layer.matrices[id].weight.piece_rows, True, runner.device)
            hooks.enter_context(module.register_forward_hook(partial(watch, watched[id])))
        gradients = passes.backward(layer, states, output_gradients)
    for id, moments in watched.items():
        if moments.tokens:
            hessians.add(id, moments)
    return gradients


def _watched_modules(layer: Layer, hidden: int) -> dict[str, nn.Module]:
    """Return the modules that get an output Hessian, by weight id.

    These are the modules that write to the hidden state, and the attention projections that are narrower than the
    hidden state. Modules that feed an activation function are skipped: their rows are many, and nearly independent.
    """
    experts = {module.down_proj: module for module in layer.module.modules() if isinstance(module, Experts)}
    modules: dict[str, nn.Module] = {}
    for id, module in layer.linears.items():
        weight = layer.matrices[id].weight
        is_narrow_attention = weight.role is Role.ATTENTION and weight.piece_rows < hidden
        if module in experts:
            modules[id] = experts[module]
        elif len(weight.pieces) == 1 and (weight.piece_rows == hidden or is_narrow_attention):
            modules[id] = module
    return modules
