"""A decoder layer whose weights are in memory, and the loader that moves the weights to the device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from hubquant.calibration.batching import Batching
from hubquant.calibration.experts import Experts
from hubquant.calibration.skeleton import Place, Skeleton
from hubquant.calibration.weight_reader import Portion, WeightReader, to_device
from hubquant.calibration.workspace import chunk_ranges
from hubquant.model.weights import Weight


@dataclass(frozen=True)
class Matrices:
    """Some pieces of a weight on the device, as (pieces, rows, columns).

    A piece is one matrix, such as one expert's. The model runs on `live`, which rounding overwrites. `exact` has the
    values as they were read. If `live` loses no precision, both are the same tensor. So read `exact` before rounding.
    """

    weight: Weight
    pieces: range
    live: torch.Tensor
    exact: torch.Tensor

    @staticmethod
    def of(weight: Weight, pieces: range, stored: torch.Tensor, dtype: torch.dtype) -> "Matrices":
        """Wrap `stored` values for a model that runs in `dtype`."""
        live = stored.to(dtype)
        return Matrices(weight, pieces, live, live if dtype == torch.float32 else stored)

    def part(self, pieces: range) -> "Matrices":
        """Return a view of some of the pieces."""
        span = slice(pieces.start - self.pieces.start, pieces.stop - self.pieces.start)
        return Matrices(self.weight, pieces, self.live[span], self.exact[span])


@dataclass(frozen=True)
class Layer:
    """A loaded decoder layer. Calling it maps a batch of states to the next states.

    - `linears`, `matrices`: by weight id, each linear module that the layer calls, and its weights.
    - `experts`: the routed experts if they run separately from the layer (see `routing`), and otherwise None.
    - `stacks`: the weights of `experts.projections`. They are not in `linears`.
    - `expert_batches`: loads `experts` one batch at a time, as one `Matrices` for each stack.
    - `hidden_size`: how many values at the start of a token's state are its hidden state.
    """

    index: int
    module: nn.Module
    linears: Mapping[str, nn.Module]
    matrices: Mapping[str, Matrices]
    experts: Experts | None
    stacks: Sequence[Weight]
    expert_batches: Callable[[], Iterator[list[Matrices]]]
    run: Callable[[torch.Tensor], torch.Tensor]
    hidden_size: int

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        return self.run(states)


@contextmanager
def replace_forward(module: nn.Module | None, forward: Callable[..., Any]) -> Iterator[None]:
    """Temporarily replace a module's `forward`. Do nothing if the module is None."""
    if module is None:
        yield
        return
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def without_experts(layer: Layer) -> AbstractContextManager[None]:
    """Return a context in which experts that run separately just copy their inputs, so that a probe can be run."""
    return replace_forward(layer.experts, lambda hidden, *_: hidden.clone())


class LayerLoader:
    """Loads one layer's weights. `Runner.layer` builds a `Layer` from the public attributes."""

    def __init__(
        self,
        skeleton: Skeleton,
        index: int,
        places: Sequence[Place],
        reader: WeightReader,
        batching: Batching,
        device: torch.device,
        experts_apart: bool,
    ) -> None:
        self._places, self._reader, self._batching, self._device = places, reader, batching, device
        self.linears = {
            place.weight.id: skeleton.owner_of(place.tensors[0])
            for place in places
            if place.weight.module and place.is_module_weight
        }
        self.matrices: dict[str, Matrices] = {}
        modules = skeleton.layers[index].modules() if experts_apart else ()
        self.experts = next((module for module in modules if isinstance(module, Experts)), None)
        by_module = {self.linears.get(place.weight.id): place.weight for place in places}
        stacks = self.experts.projections if self.experts else []
        self.stacks, self._dtypes = [by_module[stack] for stack in stacks], [stack.weight.dtype for stack in stacks]
        self._stored_stacks: list[torch.Tensor] = []
        for stack in self.stacks:
            del self.linears[stack.id]

    def load(self, empty: Mapping[str, torch.Tensor], next_layer: Sequence[Place]) -> dict[str, torch.Tensor]:
        """Load the layer, and return its live tensors by name. `empty` gives their shapes and dtypes.

        With `Batching.holds_layers`, also start reading the `next_layer` in the background.
        """
        in_layer = [place for place in self._places if place.weight not in self.stacks]
        wanted = self._places if self._batching.holds_layers else in_layer
        device = self._device if self._batching.uploads_layers else None
        read = self._reader.read([place.portion for place in wanted], device)
        stored = {place.weight.id: tensor for place, tensor in zip(wanted, read, strict=True)}
        del read  # Each tensor must be freed as soon as it is popped from `stored`.
        if self._batching.holds_layers:
            self._reader.prefetch([place.portion for place in next_layer], device)
            self._stored_stacks = [stored.pop(stack.id) for stack in self.stacks]
        elif self.stacks:
            self._reader.prefetch(self._portions(self._batches()[0]))

        others = [place for place in in_layer if place.weight.id not in self.linears]
        tensors = live_tensors(others, [stored.pop(place.weight.id) for place in others], empty, self._device)
        for place in (place for place in in_layer if place.weight.id in self.linears):
            (name,), id = place.tensors, place.weight.id
            self.matrices[id] = Matrices.of(*place.portion, to_device(stored.pop(id), self._device), empty[name].dtype)
            tensors[name] = self.matrices[id].live.view(empty[name].shape)
        return tensors

    def expert_batches(self) -> Iterator[list[Matrices]]:
        """Load the experts one batch at a time, while the next batch is read."""
        batches = self._batches()
        for numbers, following in zip_longest(batches, batches[1:]):
            yield self._load_experts(numbers, following)

    def release(self) -> None:
        """Drop the references to the layer's weights."""
        self.matrices.clear()
        self._stored_stacks.clear()

    def _load_experts(self, numbers: range, following: range | None) -> list[Matrices]:
        if self._stored_stacks:
            stored = [stack[numbers.start : numbers.stop] for stack in self._stored_stacks]
        else:
            stored = self._reader.read(self._portions(numbers))
            if following:
                self._reader.prefetch(self._portions(following))
        parts = zip(self.stacks, stored, self._dtypes, strict=True)
        return [Matrices.of(stack, numbers, to_device(tensor, self._device), dtype) for stack, tensor, dtype in parts]

    def _batches(self) -> list[range]:
        return list(chunk_ranges(self.experts.count if self.experts else 0, self._batching.experts))

    def _portions(self, numbers: range) -> list[Portion]:
        return [Portion(stack, numbers) for stack in self.stacks]


def live_tensors(
    places: Sequence[Place], stored: Sequence[torch.Tensor], empty: Mapping[str, torch.Tensor], device: torch.device
) -> dict[str, torch.Tensor]:
    """Turn the places' `stored` portions into the model's live tensors, by name."""
    pairs = list(zip(places, stored, strict=True))
    to_fill = {name: portion.device for place, portion in pairs if not place.is_whole for name in place.tensors}
    tensors = {name: torch.empty_like(empty[name], device=where) for name, where in to_fill.items()}
    for place, portion in pairs:
        if place.is_whole:
            tensors[place.tensors[0]] = portion.view(empty[place.tensors[0]].shape)
        else:
            place.fill(tensors, portion)
    return {name: to_device(tensor, device).to(empty[name].dtype) for name, tensor in tensors.items()}
