"""Lookup tables inside a layer, such as one of n-grams. Such a table can be larger than the rest of the model.

The table is never loaded. The tokens alone choose its rows, so the rows that the text needs are read beforehand.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import nn

from hubquant.calibration.experts import StopForward
from hubquant.calibration.layer import Layer, replace_forward
from hubquant.calibration.skeleton import NotRunnable, Place, Skeleton
from hubquant.calibration.tracing import StateLayout
from hubquant.calibration.weight_reader import WeightReader, finite_tensor
from hubquant.calibration.workspace import Activations, Workspace
from hubquant.model.entries import Role
from hubquant.model.weights import Weight


@dataclass(frozen=True)
class LayerTable:
    """An embedding module of a layer. The `shards` hold its rows, one after another."""

    module: nn.Embedding
    shards: Sequence[Weight]

    @contextmanager
    def for_text(self, layer: Layer, layout: StateLayout, work: Workspace, reader: WeightReader) -> Iterator[None]:
        """Copy the rows that the text needs to a file. Within the context, the module looks its rows up there."""
        numbers = self._needed_rows(layer, layout, work)
        rows = self._read(numbers, work, reader)

        def look_up(ids: torch.Tensor) -> torch.Tensor:
            wanted = ids.flatten().cpu()
            positions = torch.searchsorted(numbers, wanted).clamp_(max=len(numbers) - 1)
            if not torch.equal(numbers[positions], wanted):
                raise NotRunnable(f"the rows that it reads of {self.shards[0].id} depend on more than the tokens")
            return rows.tokens(positions).view(*ids.shape, -1)

        with replace_forward(self.module, look_up):
            yield

    @torch.no_grad()
    def _needed_rows(self, layer: Layer, layout: StateLayout, work: Workspace) -> torch.Tensor:
        """Run the layer as far as the table, and return the numbers of the rows that it asks for, in order."""
        asked = []

        def record(ids: torch.Tensor) -> None:
            asked.append(ids.unique().cpu())
            raise StopForward

        with replace_forward(self.module, record):
            for batch in work.batches():
                with suppress(StopForward):
                    layer(layout.blank_states(work.tokens[batch]).to(work.device, work.dtype))
        return torch.cat(asked).unique()  # type: ignore[no-any-return]

    def _read(self, numbers: torch.Tensor, work: Workspace, reader: WeightReader) -> Activations:
        """Copy the rows with these ascending numbers to a temporary file."""
        shape = len(numbers), 1, self.module.embedding_dim
        rows = Activations(work.folder, shape, work.dtype, work.device, on_device=False)
        remaining, done = numbers.numpy(), 0
        for shard in self.shards:
            length = shard.size // shard.columns
            in_shard = remaining.searchsorted(length)
            for block in reader.chosen_rows(shard, remaining[:in_shard]):
                rows[range(done, done + len(block))] = finite_tensor(block, shard)
                done += len(block)
            remaining = remaining[in_shard:] - length
        if len(remaining):
            raise NotRunnable(f"it reads rows beyond the end of {self.shards[-1].id}")
        return rows


def split_off_tables(skeleton: Skeleton, places: Sequence[Place]) -> tuple[list[Place], list[LayerTable]]:
    """Divide a layer's places into those that are loaded, and the layer's tables."""
    loaded, shards = [], defaultdict(list)
    for place in places:
        module = skeleton.owner_of(place.tensors[0])
        if place.weight.role is Role.TABLE and isinstance(module, nn.Embedding):
            shards[module].append(place.weight)
        else:
            loaded.append(place)
    return loaded, [LayerTable(*table) for table in shards.items()]
