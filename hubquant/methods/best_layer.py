"""Rounds one layer for `best`. The source's layer is the reference, so that each matrix can correct earlier errors.

`round_beside_source` is the entry point. It runs the source's layer to record each module's `Target`, finds the modules
that write to the residual stream, and then rounds the layer sequentially. `best_solver` defines the symbols.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hubquant.calibration.layer import Layer, Matrices, replace_forward, without_experts
from hubquant.calibration.loop import Calibration
from hubquant.calibration.moments import draw_tokens, observe
from hubquant.calibration.routing import ExpertInputs, layer_outputs, precomputed_experts, round_nothing
from hubquant.calibration.sequential import InputGroups, SequentialRounder, find_sublayers
from hubquant.calibration.workspace import Activations, Workspace
from hubquant.methods.best_solver import CrossCovariance, FitMoments, RowFeedback
from hubquant.model.weights import Weight

_TOLERANCE = 0.02  # The relative error that `residual_gains` allows, which covers bf16's rounding.


@dataclass(frozen=True)
class Target:
    """The source model's activations at a group of modules that share an input.

    They are the outputs if the group is one module that has no more rows than columns, and otherwise the inputs.
    """

    vectors: Activations
    is_output: bool


@dataclass(frozen=True)
class ExpertTarget:
    """The source's inputs and outputs of a layer's experts, and each token's sum of squared router weights."""

    inputs: Activations
    outputs: Activations
    squared_router_weights: torch.Tensor


@dataclass(frozen=True)
class SourceRun:
    """What was recorded of the source's layer.

    `targets` are keyed by the first module of each group. A module that does not get exactly one vector per token has
    no target.
    """

    targets: Mapping[nn.Module, Target]
    experts: ExpertTarget | None


def round_beside_source(
    calibration: Calibration, index: int, states: Activations, source_states: Activations
) -> list[Activations]:
    """Round one layer. Return the rounded layer's outputs and the source's outputs."""
    runner, work, source = calibration.runner, calibration.work, None
    outputs, source_outputs = calibration.next_states("rounded"), calibration.next_states("exact")
    if calibration.has_finished_matrices(index):
        with calibration.source_layer(index, experts_apart=True) as layer:
            groups = calibration.input_groups(layer, states, with_finished=True)
            source = run_source(layer, work, groups, source_states, source_outputs)
    with runner.layer(index, calibration.reader, work, experts_apart=True) as layer:
        groups = calibration.input_groups(layer, states, with_finished=True)
        source = source or run_source(layer, work, groups, source_states, source_outputs)
        gains = residual_gains(layer, states.probe())
        residual_error = work.buffer("residual error", runner.layout.state_size)
        for batch in work.batches():
            residual_error[batch] = source_states[batch] - states[batch]
        feedback = {}
        for weight in filter(calibration.rounder.wants, runner.by_layer[index]):
            if calibration.output_hessians and (moments := calibration.output_hessians.get(weight.id, work.device)):
                feedback[weight.id] = RowFeedback.of(moments)
        fitting = _FittingRounder(layer, work, calibration.rounder, states, source, gains, residual_error, feedback)
        return [fitting.run(groups, outputs), source_outputs]


@dataclass
class _FittingRounder(SequentialRounder):
    """A sequential rounder that also collects each matrix's cross-covariance with the source.

    - `residual_error`: the source's residual stream minus ours, at the point that rounding has reached.
    - `gains`: the modules that add to the residual stream, with their factors. They can correct its error.
    - `feedback`: the row feedback, by weight id.
    """

    source: SourceRun
    gains: Mapping[nn.Module, float]
    residual_error: Activations
    feedback: Mapping[str, RowFeedback | None]
    # For the current batch of experts: the input projections before they were rounded, and their inputs.
    _unrounded: Sequence[Tensor] = field(default=(), init=False)
    _routed: Sequence[ExpertInputs] = field(default=(), init=False)

    def round_group(self, group: Sequence[Weight], is_recorded: bool) -> None:
        module = self.layer.linears[group[0].id]
        if not (target := self.source.targets.get(module)):
            return super().round_group(group, is_recorded)
        target_size = target.vectors.shape[1]
        covariance = CrossCovariance.empty(group[0].columns, target_size, target.is_output, self.work.device)
        seq_len, half = self.work.tokens.shape[1], self.work.tokens.numel() // 2

        def watch(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            batch, inputs = self.work.batch, args[0]
            actual = module.forward(inputs) if target.is_output else inputs
            deviations = target.vectors[batch].flatten(0, 1).sub_(actual.flatten(0, -2))
            if target.is_output and module in self.gains:
                deviations.add_(self.residual_error[batch].flatten(0, 1), alpha=1 / self.gains[module])
            covariance.add(inputs.flatten(0, -2), deviations, half - batch.start * seq_len)

        with module.register_forward_pre_hook(watch):
            ((moments,),) = observe(self.layer, self.work, group[:1], self.states, full=True)
        matrices = [self.layer.matrices[weight.id] for weight in group]
        self._round(matrices, [FitMoments.of(moments, covariance)])

    def round_experts(self, stacks: Sequence[Matrices], inputs: Sequence[ExpertInputs]) -> None:
        assert self.source.experts
        if not (is_down := stacks[0].weight is self.layer.stacks[-1]):
            self._unrounded, self._routed = [stack.live.clone() for stack in stacks], inputs
        if any(map(self.rounder.wanted_pieces, stacks)):
            fit_moments = []
            for number, moments in enumerate(self.moments_of_experts(stacks, inputs)):
                covariance = self._expert_covariance(self.source.experts, stacks[0], number, inputs[number], is_down)
                fit_moments.append(FitMoments.of(moments, covariance))
            self._round(stacks, fit_moments)
        if is_down:
            self._unrounded, self._routed = (), ()

    def after_sublayer(self, module: nn.Module | None, results: Activations) -> None:
        """Add the source sublayer's outputs minus the rounded sublayer's outputs to the residual error."""
        if module is None or not (gain := self.gains.get(module)):
            return
        if self.source.experts and module is self.layer.experts:
            expected = self.source.experts.outputs
        elif (target := self.source.targets.get(module)) and target.is_output:
            expected = target.vectors
        else:
            return
        for batch in self.work.batches():
            deviations = expected[batch].sub_(results[batch])
            self.residual_error[batch] = self.residual_error[batch].add_(deviations, alpha=gain)

    def _round(self, group: Sequence[Matrices], moments: Sequence[FitMoments]) -> None:
        """Round a group. The matrices without row feedback go together, so that they share one factorization."""
        self.rounder.round([matrices for matrices in group if not self.feedback.get(matrices.weight.id)], moments)
        for matrices in group:
            if rows := self.feedback.get(matrices.weight.id):
                self.rounder.round([matrices], [replace(matrix_moments, rows=rows) for matrix_moments in moments])

    def _expert_covariance(
        self, target: ExpertTarget, stack: Matrices, number: int, inputs: ExpertInputs, is_down: bool
    ) -> CrossCovariance:
        """Compute one expert's cross-covariance, on the same tokens and with the same weights as its Hessian."""
        columns, routed = stack.weight.columns, self._routed[number]
        target_size = stack.weight.piece_rows if is_down else columns
        covariance = CrossCovariance.empty(columns, target_size, is_down, self.work.device)
        if not inputs.tokens:
            return covariance
        drawn = draw_tokens(inputs, columns)
        numbers = drawn.numbers if drawn else torch.arange(len(inputs.router_weights), device=self.work.device)
        for start in range(0, len(numbers), inputs.chunk_size):
            chunk = numbers[start : start + inputs.chunk_size]
            actual = inputs.take(inputs.positions[chunk])
            tokens, router_weights = routed.positions[chunk], inputs.router_weights[chunk]
            if is_down:
                deviations = self._down_deviations(target, stack, number, actual, tokens, router_weights)
            else:
                deviations = target.inputs.tokens(tokens) - actual
            token_weights = drawn.weight if drawn else inputs.hessian_factors[chunk].square()
            covariance.add(actual * token_weights, deviations, len(numbers) // 2 - start)
        return covariance

    def _down_deviations(
        self,
        target: ExpertTarget,
        down: Matrices,
        number: int,
        actual_inner: Tensor,
        tokens: Tensor,
        router_weights: Tensor,
    ) -> Tensor:
        """Return ΔY for an expert's down projection: its output error, plus its share of the residual error."""
        experts, inputs, expert = self.layer.experts, target.inputs.tokens(tokens), down.pieces[number]
        assert experts
        pairs = zip(experts.input_projections, self._unrounded, strict=True)
        source_inner = experts.gating(*(stack.run_one(expert, matrices[number], inputs) for stack, matrices in pairs))
        deviations = nn.functional.linear(source_inner - actual_inner, down.live[number])
        if experts in self.gains:
            # A token's experts split its residual error by their squared weights, so together they correct it once.
            totals = target.squared_router_weights[tokens, None].clamp(min=1e-12)
            fractions = router_weights / (self.gains[experts] * totals)
            deviations.addcmul_(self.residual_error.tokens(tokens), fractions.to(deviations.dtype))
        return deviations


def run_source(layer: Layer, work: Workspace, groups: InputGroups, states: Activations, into: Activations) -> SourceRun:
    """Run the source's layer on the source's `states`, store its outputs in `into`, and record the targets."""
    targets, calls = {}, _count_calls(layer, states.probe())
    for number, group in enumerate(groups):
        if group and len(group[0].pieces) == 1 and calls[module := layer.linears[group[0].id]] == 1:
            is_output = len(group) == 1 and group[0].piece_rows <= group[0].columns
            target_size = group[0].piece_rows if is_output else group[0].columns
            targets[module] = Target(work.buffer(("source", number), target_size), is_output)

    def record(module: nn.Module, args: tuple[torch.Tensor, ...], output: Any) -> None:
        if target := targets.get(module):
            vectors = output if target.is_output else args[0]
            if isinstance(vectors, torch.Tensor) and _has_vector_per_token(vectors, target.vectors, len(work.batch)):
                target.vectors[work.batch] = vectors
            else:
                del targets[module]

    with ExitStack() as stack:
        for module in targets:
            stack.enter_context(module.register_forward_hook(record))
        experts = _run_source_experts(layer, work, states, stack) if layer.experts else None
        layer_outputs(layer, work, states, into)
    return SourceRun(targets, experts)


def _run_source_experts(layer: Layer, work: Workspace, states: Activations, stack: ExitStack) -> ExpertTarget:
    """Run the source's experts and record their target. The layer reuses their outputs until `stack` closes."""
    assert layer.experts
    inputs, outputs = (work.buffer(("source", purpose), layer.experts.hidden_size) for purpose in ("inputs", "outputs"))
    squared_router_weights = []

    def record(_: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        hidden, _chosen, router_weights = args
        inputs[work.batch] = hidden
        squared_router_weights.append(router_weights.float().square().sum(-1).flatten())

    with layer.experts.register_forward_pre_hook(record):
        results = stack.enter_context(precomputed_experts(layer, work, states, round_nothing))
    for batch in work.batches():
        outputs[batch] = results[batch]
    return ExpertTarget(inputs, outputs, torch.cat(squared_router_weights))


def _has_vector_per_token(vectors: torch.Tensor, like: Activations, samples: int) -> bool:
    return vectors.shape[-1] == like.shape[1] and vectors.shape[:-1].numel() == samples * like.shape[0]


@torch.no_grad()
def _count_calls(layer: Layer, probe: torch.Tensor) -> Counter[nn.Module]:
    """Count how often the layer calls each linear module in one pass."""
    calls: Counter[nn.Module] = Counter()
    with ExitStack() as hooks, without_experts(layer):
        for linear in layer.linears.values():
            hooks.enter_context(linear.register_forward_pre_hook(lambda module, _: calls.update([module])))
        layer(probe)
    return calls


@torch.no_grad()
def residual_gains(layer: Layer, probe: torch.Tensor) -> dict[nn.Module, float]:
    """Find the modules whose outputs the layer simply adds to the residual stream, and return each one's factor.

    The candidates are the experts and the last module of each sublayer. Each in turn emits a random signal while all
    others emit zeros. A candidate passes if the layer's output changes by a multiple of the signal.
    """
    if probe.shape[-1] != layer.hidden_size:
        return {}
    candidates = [*find_sublayers(layer, probe)]
    if layer.experts and layer.experts.hidden_size == layer.hidden_size:
        candidates.append(layer.experts)
    # Other modules, such as a shared expert, also add to the hidden state, and would drown the signal.
    others = [
        module for id, module in layer.linears.items() if layer.matrices[id].weight.shape[:-1] == (layer.hidden_size,)
    ]
    rng = torch.Generator().manual_seed(0)
    states, signal = torch.randn(2, *probe.shape, generator=rng).to(probe).unbind()
    # Give each token its own magnitude. A norm after the candidate would remove the magnitudes, and so fail the test.
    signal *= torch.linspace(8, 32, probe.shape[1]).to(probe)[:, None]

    def change_by(emitter: nn.Module | None) -> torch.Tensor:
        """Return what the layer adds to its input if only the emitter gives the signal."""

        def output(module: nn.Module, inputs: torch.Tensor, *_: object) -> torch.Tensor:
            return signal.mul(module is emitter).view(*inputs.shape[:-1], -1)

        with ExitStack() as stand_ins:
            if layer.experts and layer.experts not in candidates:
                stand_ins.enter_context(replace_forward(layer.experts, lambda hidden, *_: torch.zeros_like(hidden)))
            for module in set(others) - set(candidates):
                stand_ins.enter_context(module.register_forward_hook(_zero_output))
            for module in candidates:
                stand_ins.enter_context(replace_forward(module, partial(output, module)))
            return torch.sub(layer(states.clone()), states).float()

    gains, expected = {}, signal.float()
    if candidates and not change_by(None).any():
        for module in candidates:
            change = change_by(module)
            gain = float((change * expected).sum() / expected.square().sum())
            if (change - gain * expected).norm() < _TOLERANCE * change.norm():
                gains[module] = gain
    return gains


def _zero_output(_: nn.Module, __: object, output: object) -> object:
    return torch.zeros_like(output) if isinstance(output, torch.Tensor) else output
