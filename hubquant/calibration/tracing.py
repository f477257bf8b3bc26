"""Finds out how a model calls its layers, so that each layer can then be run alone.

- `LayerCallRecorder` runs the model's own forward pass around the layers, and records each layer's arguments.
- `StateLayout` packs whatever goes from layer to layer into one vector per token.
- `trace_layers` builds both, and checks that running layer by layer gives the logits of the whole model.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hubquant.calibration.experts import Experts, StopForward
from hubquant.calibration.skeleton import NotRunnable, Skeleton

Arguments = dict[int | str, Any]  # A layer's arguments after the hidden states, by position or keyword.
Tensors = Mapping[str, torch.Tensor]

_ID_BYTE_VALUES = (1, 1 << 8, 1 << 16)  # A token's id is cut into bytes, which bf16 holds exactly.

_PROBE_IDS = ((5, 17, 11, 29, 8), (23, 7, 13, 19, 31))
_TOLERANCE = 1e-4  # Both runs do the same arithmetic.
_SHARED_STATE = "its layers depend on more than each other's outputs"  # A reason for `NotRunnable`.


@dataclass(frozen=True)
class LayerCall:
    """The arguments of one call of a decoder layer."""

    hidden: torch.Tensor
    arguments: Arguments

    @staticmethod
    def of(hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> "LayerCall":
        return LayerCall(hidden_states, dict([*enumerate(args), *kwargs.items()]))


class LayerCallRecorder:
    """Runs the model's forward pass with each layer replaced by a stub that records its arguments.

    `tables` are the embedding modules, which are never loaded. Each pass is given the rows of its own tokens. The other
    tensors outside the layers are passed by name, as `weights`.

    `extra_outputs` says for each layer how many values follow the hidden states in its output tuple. It has None for a
    layer that returns a plain tensor.
    """

    def __init__(self, skeleton: Skeleton, tables: Sequence[str], extra_outputs: Sequence[int | None]) -> None:
        self.model, self.head, self.extra_outputs = skeleton.model, skeleton.head, extra_outputs
        self.tables = {name: self.model.get_submodule(name) for name in tables}
        self._forwards = [layer.forward for layer in skeleton.layers]
        self._calls: list[LayerCall] = []
        self._last_output: torch.Tensor | None = None
        for index, layer in enumerate(skeleton.layers):
            layer.forward = partial(self._record_call, index)
        for table in self.tables.values():
            table.padding_idx = None
            table.register_forward_pre_hook(_ids_to_positions)

    def run_layer(self, index: int, call: LayerCall) -> torch.Tensor:
        """Run the real layer, and return its hidden states."""
        args = [value for key, value in call.arguments.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in call.arguments.items() if isinstance(key, str)}
        output = self._forwards[index](call.hidden, *args, **kwargs)
        return output if self.extra_outputs[index] is None else output[0]  # type: ignore[no-any-return]

    def calls(self, rows: Sequence[torch.Tensor], weights: Tensors) -> list[LayerCall]:
        """Return how the model calls each layer, for tokens that have these `rows` in the tables."""
        calls = self._calls = []
        with suppress(StopForward):
            self._run(rows, weights)
        return calls

    def blank_calls(self, like: torch.Tensor) -> list[LayerCall]:
        """Return the calls for all-zero embeddings of this shape. Their masks and positions suit any text."""
        return self.calls(self._blank_rows(like), {})

    def logits(self, hidden: torch.Tensor, weights: Tensors) -> torch.Tensor:
        """Compute the logits from the last layer's output, through whatever norm and scaling the model has."""
        return self._run(self._blank_rows(hidden), weights, hidden).logits.float()  # type: ignore[no-any-return]

    def head_inputs(self, hidden: torch.Tensor, weights: Tensors) -> torch.Tensor:
        """Compute the head's inputs from the last layer's output."""
        captured = []

        def stop(_: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
            captured.append(args[0])
            raise StopForward

        with suppress(StopForward), self.head.register_forward_pre_hook(stop):
            self.logits(hidden, weights)
        return captured[0]

    def _run(self, rows: Sequence[torch.Tensor], weights: Tensors, last_output: torch.Tensor | None = None) -> Any:
        """Run the model. It stops at the last layer, unless that layer's output is given."""
        looked_up = {
            f"{name}.weight": table_rows.flatten(0, 1) for name, table_rows in zip(self.tables, rows, strict=True)
        }
        inputs = {"input_ids": rows[0].new_zeros(rows[0].shape[:2], dtype=torch.long), "use_cache": False}
        self._last_output = last_output
        try:
            return torch.func.functional_call(self.model, {**weights, **looked_up}, (), inputs, tie_weights=False)
        finally:
            self._calls, self._last_output = [], None

    def _blank_rows(self, like: torch.Tensor) -> list[torch.Tensor]:
        return [table.weight.new_zeros(*like.shape[:2], table.weight.shape[1]) for table in self.tables.values()]

    def _record_call(self, index: int, *args: Any, **kwargs: Any) -> Any:
        self._calls.append(LayerCall.of(*args, **kwargs))
        result = self._calls[-1].hidden
        if index == len(self._forwards) - 1:
            if self._last_output is None:
                raise StopForward
            result = self._last_output
        extra_outputs = self.extra_outputs[index]
        return result if extra_outputs is None else (result, *[None] * extra_outputs)


def _ids_to_positions(_: nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Replace token ids by positions, because a table holds exactly one row for each token of the pass."""
    return torch.arange(args[0].numel(), device=args[0].device).view(args[0].shape)


@dataclass(frozen=True)
class StateLayout:
    """The parts of a token's state, which is the one vector that goes from layer to layer.

    In most models the state is just the hidden state. Some models pass more between layers. With everything in one
    vector, storing, resuming and gradients treat every model alike.

    - `streams`: the shape of a token's hidden state, which may be several streams.
    - `inputs`: the size of each argument that depends on the tokens, by layer and argument. Gemma 4 has these.
    - `shared`: the (heads, head_dim) of the keys and values that layers leave in a dict for later layers, by argument
      and key. Gemma 4 has these too.
    - `ids`: the arguments that are the token ids, from which some families choose experts.
    """

    streams: tuple[int, ...]
    inputs: Mapping[tuple[int, int | str], int] = field(default_factory=dict)
    shared: Mapping[tuple[int | str, str], Sequence[tuple[int, int]]] = field(default_factory=dict)
    ids: Sequence[int | str] = ()

    @property
    def hidden_size(self) -> int:
        """How many values at the start of a state are the hidden state."""
        return prod(self.streams)

    @property
    def state_size(self) -> int:
        """How many values a state has."""
        return sum(self._part_sizes)

    @property
    def _part_sizes(self) -> list[int]:
        return [self.hidden_size, len(_ID_BYTE_VALUES) if self.ids else 0, *self.inputs.values(), *self._shared_sizes]

    @property
    def _shared_sizes(self) -> list[int]:
        return [heads * head_dim for shapes in self.shared.values() for heads, head_dim in shapes]

    def hidden_states(self, states: torch.Tensor) -> torch.Tensor:
        """Extract the hidden states, in the shape that the model uses."""
        return states[..., : self.hidden_size].contiguous().view(*states.shape[:-1], *self.streams)

    def initial_states(self, calls: Sequence[LayerCall], tokens: torch.Tensor) -> torch.Tensor:
        """Pack the states that enter the first layer."""
        hidden = calls[0].hidden.flatten(2)
        id_bytes = [_id_bytes(tokens).to(hidden)] if self.ids else []
        inputs = [calls[layer].arguments[key] for layer, key in self.inputs]
        shared = hidden.new_zeros(*hidden.shape[:2], sum(self._shared_sizes))
        return torch.cat([hidden, *id_bytes, *inputs, shared], -1)

    def blank_states(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return states that hold the ids of these tokens, and zeros otherwise. The layout must have `ids`."""
        return nn.functional.pad(
            _id_bytes(tokens), (self.hidden_size, self.state_size - self.hidden_size - len(_ID_BYTE_VALUES))
        )

    def run_layer(
        self, index: int, states: torch.Tensor, blank: LayerCall, run: Callable[[LayerCall], torch.Tensor]
    ) -> torch.Tensor:
        """Unpack the states into the `blank` call of a layer, `run` that call, and pack the results."""
        if self.state_size == self.hidden_size:
            return run(LayerCall(self.hidden_states(states), blank.arguments)).flatten(2)
        parts = iter(states.split(self._part_sizes, -1)[1:])
        id_bytes, inputs = next(parts), {slot: next(parts) for slot in self.inputs}
        arguments = blank.arguments | {key: part for (layer, key), part in inputs.items() if layer == index}
        for key in self.ids:
            arguments[key] = _ids_from_bytes(id_bytes)
        arguments |= {name: copy(arguments[name]) for name, _ in self.shared}
        for (name, key), shapes in self.shared.items():
            arguments[name][key] = tuple(next(parts).unflatten(-1, shape).transpose(1, 2) for shape in shapes)
        output = run(LayerCall(self.hidden_states(states), arguments)).flatten(2)
        shared = (tensor.transpose(1, 2).flatten(2) for name, key in self.shared for tensor in arguments[name][key])
        return torch.cat([output, id_bytes, *inputs.values(), *shared], -1)


def _id_bytes(tokens: torch.Tensor) -> torch.Tensor:
    return tokens[..., None] // tokens.new_tensor(_ID_BYTE_VALUES) % _ID_BYTE_VALUES[1]


def _ids_from_bytes(id_bytes: torch.Tensor) -> torch.Tensor:
    low, middle, high = id_bytes.long().unbind(-1)
    return low + middle * _ID_BYTE_VALUES[1] + high * _ID_BYTE_VALUES[2]


@dataclass
class _WholeRun:
    """What hooks saw while the whole model ran."""

    tables: list[str] = field(default_factory=list)
    calls: list[LayerCall] = field(default_factory=list)
    extra_outputs: list[int | None] = field(default_factory=list)


def trace_layers(skeleton: Skeleton, tensors: Tensors, device: torch.device) -> tuple[LayerCallRecorder, StateLayout]:
    """Run a few tokens through the model with dummy weights, first whole and then layer by layer.

    The first run shows how the layers are called. The second must give the same logits. Otherwise the layers share
    state that `StateLayout` does not carry. Neither run reads a weight or multiplies by a matrix, so both are fast at
    any size.

    `tensors` are all of the text model's tensors, on the meta device. Tensors outside the layers are left as zeros.
    """
    dummies = {name: _dummy_like(tensor, device) for name, tensor in tensors.items()}
    outside = {name: tensor for name, tensor in dummies.items() if skeleton.layer_of(name) is None}
    tokens = torch.tensor(_PROBE_IDS, device=device)
    skeleton.assign(dummies)
    with torch.no_grad(), _WithoutMatmuls(), _with_one_expert(skeleton):
        whole, expected = _run_whole(skeleton, tokens)
        if len(whole.calls) != len(skeleton.layers) or whole.calls[0].hidden.shape[:2] != tokens.shape:
            raise NotRunnable("its layers are not one chain with one hidden state for each token")
        skeleton.assign({name: tensor.new_zeros(()).expand(tensor.shape) for name, tensor in outside.items()})
        recorder = LayerCallRecorder(skeleton, whole.tables, whole.extra_outputs)
        blanks = recorder.blank_calls(tokens)
        first, inputs = whole.calls[0], dict(_per_token_arguments(whole.calls, blanks))
        ids = [key for key, value in first.arguments.items() if value is tokens]
        layout = StateLayout(first.hidden.shape[2:], inputs, dict(_shared_keys_and_values(whole.calls[-1])), ids)
        try:
            logits = _run_by_layer(recorder, layout, tokens, outside, blanks)
        except Exception as error:  # A layer that lacks an input can raise any exception.
            raise NotRunnable(_SHARED_STATE) from error
    if not (logits - expected).norm() <= _TOLERANCE * expected.norm():
        raise NotRunnable(_SHARED_STATE)
    skeleton.assign({name: tensor for name, tensor in tensors.items() if name not in outside})
    return recorder, layout


def _with_one_expert(skeleton: Skeleton) -> ExitStack:
    """Send every token to the first expert. All experts have the same dummy weights, and each one takes time."""
    hooks = ExitStack()
    for module in skeleton.model.modules():
        if isinstance(module, Experts):
            hooks.enter_context(module.register_forward_pre_hook(lambda _, args: (args[0], 0 * args[1], *args[2:])))
    return hooks


def _run_whole(skeleton: Skeleton, tokens: torch.Tensor) -> tuple[_WholeRun, torch.Tensor]:
    """Run the unmodified model, and return what the hooks saw and the logits."""
    seen = _WholeRun()

    def record_table(name: str, _: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        if torch.equal(args[0], tokens) and skeleton.layer_of(name) is None:
            seen.tables.append(name)

    def record_layer(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        seen.calls.append(LayerCall.of(*args, **kwargs))
        seen.extra_outputs.append(None if isinstance(output, torch.Tensor) else len(output) - 1)

    with ExitStack() as hooks:
        for name, module in skeleton.model.named_modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_pre_hook(partial(record_table, name)))
        for layer in skeleton.layers:
            hooks.enter_context(layer.register_forward_hook(record_layer, with_kwargs=True))
        return seen, skeleton.model(input_ids=tokens, use_cache=False).logits.float()


def _run_by_layer(
    recorder: LayerCallRecorder,
    layout: StateLayout,
    tokens: torch.Tensor,
    outside: Tensors,
    blanks: Sequence[LayerCall],
) -> torch.Tensor:
    """Run the layers one at a time, as a calibration does, and return the logits."""
    rows = [nn.functional.embedding(tokens, outside[f"{name}.weight"]) for name in recorder.tables]
    states = layout.initial_states(recorder.calls(rows, outside), tokens)
    for index, blank in enumerate(blanks):
        run, other = partial(recorder.run_layer, index), states.flip(0)
        states = layout.run_layer(index, states, blank, run)
        layout.run_layer(index, other, blank, run)  # Overwrite any state that the layer keeps, as the next batch would.
    return recorder.logits(layout.hidden_states(states), outside)


def _per_token_arguments(
    calls: Sequence[LayerCall], blanks: Sequence[LayerCall]
) -> Iterator[tuple[tuple[int, int | str], int]]:
    """Yield the (layer, argument) and size of each argument that holds a different vector for each token."""
    for index, (call, blank) in enumerate(zip(calls, blanks, strict=True)):
        for key, value in call.arguments.items():
            if not _is_float(value) or value.shape[:-1] != call.hidden.shape[:2]:
                continue
            if _is_float(blank.arguments[key]) and not torch.equal(value, blank.arguments[key]):
                yield (index, key), value.shape[-1]


def _shared_keys_and_values(last: LayerCall) -> Iterator[tuple[tuple[int | str, str], list[tuple[int, int]]]]:
    """Yield the (argument, key) and the (heads, head_dim) of the keys and values that the layers left in a dict."""
    for name, argument in last.arguments.items():
        for key, value in argument.items() if isinstance(argument, MutableMapping) else ():
            if isinstance(value, tuple) and all(_is_float(tensor) and tensor.ndim == 4 for tensor in value):
                yield (name, key), [(tensor.shape[1], tensor.shape[3]) for tensor in value]


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _dummy_like(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a nonzero tensor of this shape that takes the memory of one row."""
    row = torch.linspace(0.5, 1, like.shape[-1]) if like.ndim else torch.tensor(0.75)
    return (row if like.is_floating_point() else row.ceil()).to(device, like.dtype).expand(like.shape)


class _WithoutMatmuls(TorchFunctionMode):
    """Replaces linear modules and embeddings by cheap functions of their inputs that have the right shape."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is nn.functional.linear:
            inputs, outputs = args[0], len(args[1])
            return inputs[..., torch.arange(1, outputs + 1, device=inputs.device) % inputs.shape[-1]]
        if func is nn.functional.embedding and args[1].stride(0) == 0:
            ids, row = args[0], args[1][0]
            return ((ids[..., None] + 1) * row * 9).sin()
        return func(*args, **(kwargs or {}))
