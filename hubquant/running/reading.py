"""Weights for the running model. A streamed source is read in few and large requests."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from hubquant.model.weights import Weight
from hubquant.sources.read_ahead import holding, read_ahead
from hubquant.sources.source import Source

Values = Callable[[Weight, int, int], np.ndarray]  # Rows of a weight, as `Source.weight_rows` gives them.


@dataclass(frozen=True)
class Reader:
    """Reads weight rows from the source, or from values that are on this machine."""

    origin: Source | Values

    def holding(self, weights: Iterable[Weight]) -> Values:
        """Values in which these weights can be read at will."""
        if not isinstance(self.origin, Source):
            return self.origin
        return holding(self.origin, (piece for weight in weights for piece in weight.pieces)).weight_rows

    def blocks(self, weight: Weight, size: int = 1 << 20, stop: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
        """A matrix up to row `stop`, in blocks of about `size` weights, each with the number of its first row."""
        step, stop = max(1, size // weight.columns), stop or weight.piece_rows
        spans = [(start, min(start + step, stop)) for start in range(0, stop, step)]
        if not isinstance(origin := self.origin, Source):
            return ((span[0], origin(weight, *span)) for span in spans)
        fetched = read_ahead(origin, spans, lambda span: [weight.source_rows(*span)])
        return ((span[0], held.weight_rows(weight, *span)) for span, held in fetched)


def as_tensor(rows: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(rows.astype(np.float32))
