"""Rounds a layer in true sequential order: each module's inputs come from the rounded modules before it.

That takes one pass over the text for each group of modules. The results of a rounded sublayer are stored, so later
passes do not run it again.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hubquant.calibration.layer import Layer, Matrices, replace_forward, without_experts
from hubquant.calibration.moments import Moments, SharedMoments, observe
from hubquant.calibration.rounder import Rounder
from hubquant.calibration.routing import ExpertInputs, layer_outputs, precomputed_experts
from hubquant.calibration.torch_threads import one_thread_each
from hubquant.calibration.workspace import Activations, Workspace
from hubquant.model.weights import Weight

_TOKENS_PER_COLUMN = 16  # In a layer with experts, a dense matrix sees at least this many tokens per column.
# With fewer tokens, an expert's own Hessian is hardly better than the layer's, which needs no further factorization.
_OWN_TOKENS_PER_COLUMN = 0.5

InputGroups = Sequence[Sequence[Weight] | None]  # Weights, grouped by their input. None stands for the experts.


@dataclass(frozen=True)
class Sublayer:
    """A part of a layer, such as attention, whose result is the output of its `last` linear module."""

    module: nn.Module
    last: nn.Module
    rest: tuple[None, ...] | None  # What follows the result, if the module returns a tuple.

    @contextmanager
    def recording(self, work: Workspace, inputs: Activations) -> Iterator[None]:
        """Record the last module's inputs during a pass."""

        def record(_: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
            inputs[work.batch] = args[0]

        with self.last.register_forward_pre_hook(record):
            yield

    @contextmanager
    def replaced(self, work: Workspace, inputs: Activations, results: Activations) -> Iterator[None]:
        """Compute the `results` from the recorded inputs. Within the context, the sublayer only replays them."""
        for batch in work.batches():
            results[batch] = self.last(inputs[batch])

        def replay(*_: Any, **__: Any) -> Any:
            return results[work.batch] if self.rest is None else (results[work.batch], *self.rest)

        with replace_forward(self.module, replay):
            yield


def find_sublayers(layer: Layer, probe: torch.Tensor) -> dict[nn.Module, Sublayer]:
    """Find the layer's sublayers by running a few tokens, and return them by their last module."""
    if probe.shape[-1] != layer.hidden_size:  # Skipping attention would leave no keys and values for later layers.
        return {}
    # Each linear module, with its output and a copy of that output.
    calls: list[tuple[nn.Module, torch.Tensor, torch.Tensor]] = []
    sublayers = {}

    def check_child(child: nn.Module, _: object, output: Any) -> None:
        result, rest = (output[0], output[1:]) if isinstance(output, tuple) else (output, None)
        if not calls or any(extra is not None for extra in rest or ()):
            return
        last, last_output, copy = calls[-1]
        is_unchanged = last_output is result and result.shape == probe.shape and torch.equal(result, copy)
        if is_unchanged and last is not child and last in child.modules():
            sublayers[last] = Sublayer(child, last, rest)

    def record_output(linear: nn.Module, _: object, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            calls.append((linear, output, output.clone()))

    with ExitStack() as hooks, torch.no_grad(), without_experts(layer):
        for linear in layer.linears.values():
            hooks.enter_context(linear.register_forward_hook(record_output))
        for child in layer.module.children():
            hooks.enter_context(child.register_forward_hook(check_child))
        layer(probe)
    return sublayers


@dataclass
class SequentialRounder:
    """Rounds one layer, whose inputs are `states`. The `best` method has a subclass."""

    layer: Layer
    work: Workspace
    rounder: Rounder
    states: Activations
    _shared: dict[str, SharedMoments] = field(default_factory=dict, init=False)  # By the id of a stack of experts.
    _experts_per_token: int = field(default=1, init=False)

    def run(self, groups: InputGroups, outputs: Activations) -> Activations:
        """Round the groups in order. Store the rounded layer's outputs in `outputs`, and return `outputs`."""
        layer, work, sublayers = self.layer, self.work, find_sublayers(self.layer, self.states.probe())
        with ExitStack() as replays:
            for group in groups:
                if group is None:
                    assert layer.experts
                    with layer.experts.register_forward_pre_hook(self._record_experts_per_token):
                        experts = precomputed_experts(layer, work, self.states, self.round_experts)
                        results = replays.enter_context(experts)
                    self.after_sublayer(layer.experts, results)
                elif sublayer := sublayers.get(layer.linears[group[0].id]):
                    inputs = work.buffer("inputs", group[0].columns)
                    with sublayer.recording(work, inputs):
                        self.round_group(group, is_recorded=True)
                    number = [*sublayers.values()].index(sublayer)
                    # The last pass reads each batch of results just before it writes that batch's outputs.
                    results = outputs if group is groups[-1] else work.buffer(number, layer.hidden_size)
                    replays.enter_context(sublayer.replaced(work, inputs, results))
                    self.after_sublayer(sublayer.last, results)
                else:
                    self.round_group(group, is_recorded=False)
            return layer_outputs(layer, work, self.states, outputs)

    def round_group(self, group: Sequence[Weight], is_recorded: bool) -> None:
        """Round weights that share their input. If that input `is_recorded`, the pass must cover the whole text."""
        layer, full, max_tokens = self.layer, self.rounder.method.needs_hessian, None
        if layer.experts:  # The experts have nearly all weights, so the other matrices can use less text.
            min_tokens = max(_TOKENS_PER_COLUMN * group[0].columns, self.rounder.fewest_tokens)
            max_tokens = max(self.work.tokens.numel() // 4, min_tokens)
        (moments,) = observe(
            layer, self.work, group[:1], self.states, full, max_tokens=max_tokens, may_stop=not is_recorded
        )
        self.rounder.round([layer.matrices[weight.id] for weight in group], moments)

    def round_experts(self, stacks: Sequence[Matrices], inputs: Sequence[ExpertInputs]) -> None:
        """Round the projections that share their inputs, for one batch of experts."""
        if any(map(self.rounder.wanted_pieces, stacks)):
            weight = stacks[0].weight
            # The last stack is the down projection, whose inputs differ from expert to expert.
            may_share = self.rounder.method.needs_hessian and weight is not self.layer.stacks[-1]
            fewest = math.ceil(_OWN_TOKENS_PER_COLUMN * weight.columns) if may_share else 1
            self.rounder.round(stacks, self.moments_of_experts(stacks, inputs, fewest))

    def after_sublayer(self, module: nn.Module | None, results: Activations) -> None:
        """A hook for subclasses, called with the outputs of the rounded experts or of a sublayer's last module."""

    def moments_of_experts(
        self, stacks: Sequence[Matrices], inputs: Sequence[ExpertInputs], fewest: int = 1
    ) -> list[Moments]:
        """Compute the input moments of each expert in a batch.

        An expert gets the layer's shared moments if it has under `fewest` tokens, or too few for the method's settings.
        """
        weight, full, device = stacks[0].weight, self.rounder.method.needs_hessian, self.work.device
        fewest = max(fewest, self.rounder.fewest_tokens)
        if weight.id not in self._shared and any(routed.tokens < fewest for routed in inputs):
            self._shared[weight.id] = self._shared_moments(weight, inputs[0])

        def moments_of(routed: ExpertInputs) -> Moments:
            is_own = routed.tokens >= fewest
            moments = Moments.of_expert(routed, weight.columns, full, device) if is_own else self._shared[weight.id]
            moments.experts_per_token = self._experts_per_token
            return moments

        return one_thread_each(moments_of, inputs) if device.type == "cpu" else list(map(moments_of, inputs))

    def _record_experts_per_token(self, _: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        _hidden, chosen, _router_weights = arguments
        self._experts_per_token = chosen.shape[-1]

    def _shared_moments(self, stack: Weight, inputs: ExpertInputs) -> SharedMoments:
        """Compute the moments of the experts' inputs over the text, wherever the router sends them."""
        columns, device = stack.columns, self.work.device
        moments = Moments.empty(columns, self.rounder.method.needs_hessian, device)
        if stack is self.layer.stacks[-1]:  # The inner channels of different experts are unrelated, so all count alike.
            moments.tokens = 1
            moments.importance.fill_(1)
        else:
            count = min(self.work.tokens.numel(), _TOKENS_PER_COLUMN * columns)
            for positions in torch.arange(count, device=device).split(inputs.chunk_size):
                moments.add(inputs.take(positions))
        # Shared moments say about as much of one expert as one of its own tokens per column would. Count them as that.
        tokens = max(columns, self.rounder.fewest_tokens)
        return SharedMoments(moments.sums.mul_(tokens / moments.tokens), tokens)
