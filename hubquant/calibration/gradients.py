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
from hubquant.calibration.weight_reader import WeightReader
from hubquant.calibration.workspace import Activations, Workspace, open_scratch
from hubquant.checkpoints.folder import write_range
from hubquant.model.entries import Role
from hubquant.model.weights import ValueReader

HeadWatcher = Callable[[torch.Tensor, torch.Tensor], None]  # Gets the head's inputs, and the gradients of its outputs.


@dataclass(frozen=True)
class Backpropagation:
    """The steps of a forward and a backward pass that keep only one layer in memory at a time."""

    runner: Runner
    work: Workspace
    reader: WeightReader
    rng: torch.Generator

    def look_up(self) -> list[Activations]:
        """Return the text's rows of each embedding table."""
        runner, work = self.runner, self.work
        return [work.retry_on_oom(partial(runner.look_up, table, work, self.reader)) for table in runner.tables]

    def forward(self, embedded: Sequence[Activations], report: Callable[[int], None]) -> list[Activations]:
        """Return the inputs of every layer, followed by the last layer's outputs. `embedded` has the tables' rows."""
        inputs = [self.work.retry_on_oom(partial(self._first_inputs, embedded))]
        for index in range(len(self.runner.layers)):
            inputs.append(self.work.retry_on_oom(partial(self._through_layer, index, inputs[-1])))
            report(1)
        return inputs

    def head_values(self) -> ValueReader:
        """Fetch the head and the other weights outside the layers."""
        return self.reader.fetch_whole([*self.runner.outside, self.runner.head])

    def through_head(self, states: Activations, values: ValueReader, watch: HeadWatcher | None = None) -> Activations:
        """Compute the loss from the last layer's outputs, and return its gradients with respect to these outputs."""
        head, gradients = self.runner.load_head(WeightReader(values)), self._new_states()
        head_call: list[torch.Tensor] = []  # The inputs and the outputs of the head's latest call.

        def record(_: nn.Module, arguments: tuple[torch.Tensor, ...], outputs: torch.Tensor) -> None:
            head_call.extend((arguments[0], outputs))

        with self.runner.recorder.head.register_forward_hook(record):
            for sample in range(states.count):
                window = states[[sample]]
                for part in window.split(LOGIT_TOKENS, dim=1):
                    hidden = part.clone().requires_grad_(True)
                    logits = head(hidden)[0]
                    gradient = _loss_gradient(logits.detach(), self.rng)
                    hidden_gradients, output_gradients = torch.autograd.grad(logits, (hidden, head_call[1]), gradient)
                    if watch:
                        watch(head_call[0][0].detach(), output_gradients[0])
                    part.copy_(hidden_gradients)  # The window's states are replaced by their gradients.
                    head_call.clear()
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

    def _first_inputs(self, embedded: Sequence[Activations]) -> Activations:
        return self.runner.inputs_from(embedded, self.work, self.reader, self._new_states())

    def _through_layer(self, index: int, states: Activations) -> Activations:
        with self.runner.layer(index, self.reader, self.work) as layer:
            return run_layer(layer, self.work, states, self._new_states())

    def _new_states(self) -> Activations:
        return self.work.new_activations(self.runner.layout.state_size)


def _loss_gradient(logits: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    """Sample a label for each token, and return the cross-entropy's gradient: the softmax, minus 1 at the label."""
    probabilities = logits.softmax(-1)
    uniform = torch.rand(len(logits), 1, generator=rng).to(logits.device)
    labels = torch.searchsorted(probabilities.cumsum(-1), uniform).clamp_(max=logits.shape[1] - 1)
    return probabilities.scatter_add_(1, labels, torch.full_like(uniform, -1))


class OutputHessians:
    """The Hessians of the loss with respect to matrices' outputs, by weight id, in a temporary file.

    Each Hessian is the sum of g gᵀ over the tokens, where g is the gradient of the outputs. It says how errors in
    different rows of the matrix combine. All experts of a layer share one Hessian.
    """

    def __init__(self, folder: Path) -> None:
        self._file = open_scratch(folder, self)
        self._locations: dict[str, tuple[int, int, int]] = {}  # Each Hessian's offset, rows and tokens.

    def add(self, id: str, moments: Moments) -> None:
        """Append a weight's Hessian to the file."""
        offset = os.fstat(self._file).st_size
        self._locations[id] = offset, len(moments.sums), moments.tokens
        write_range(self._file, offset, moments.sums.flatten().cpu().numpy().view(np.uint8).data)

    def get(self, id: str, device: torch.device) -> Moments | None:
        """Read a weight's Hessian onto the device. Return None if the weight has none."""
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
        backward = partial(_backward_with_hessians, passes, index)
        gradients = work.retry_on_oom(partial(backward, inputs.pop(), gradients, hessians))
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
    with runner.layer(index, passes.reader, passes.work, prefetch_step=-1) as layer, ExitStack() as hooks:
        for id, module in _watched_modules(layer, runner.embedding.columns).items():
            watched[id] = Moments.empty(layer.matrices[id].weight.piece_rows, True, runner.device)
            hooks.enter_context(module.register_forward_hook(partial(watch, watched[id])))
        gradients = passes.backward(layer, states, output_gradients)
    for id, moments in watched.items():
        if moments.tokens:
            hessians.add(id, moments)
    return gradients


def _watched_modules(layer: Layer, hidden_size: int) -> dict[str, nn.Module]:
    """Return the modules that get an output Hessian, by weight id.

    These are the modules that write to the hidden state, and the attention projections with fewer rows than the
    hidden size. Modules that feed an activation function are skipped, because their many rows are nearly independent.
    """
    experts = {module.down_proj: module for module in layer.module.modules() if isinstance(module, Experts)}
    modules: dict[str, nn.Module] = {}
    for id, module in layer.linears.items():
        weight = layer.matrices[id].weight
        is_narrow_attention = weight.role is Role.ATTENTION and weight.piece_rows < hidden_size
        if module in experts:
            modules[id] = experts[module]
        elif len(weight.pieces) == 1 and (weight.piece_rows == hidden_size or is_narrow_attention):
            modules[id] = module
    return modules
