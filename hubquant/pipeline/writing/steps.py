"""When each weight is written, in a conversion that runs the model while it writes.

Such a conversion goes in steps. Step 0 is the embedding, step n is the n-th layer, and the last step is the head.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hubquant.checkpoints.container import Shard
from hubquant.model.entries import Part, Role
from hubquant.model.weights import Piece, Weight


@dataclass(frozen=True)
class Steps:
    """The steps of one plan's main model.

    `of_weight` has the step in which each weight is written, by id. `read_again` has the ids of the weights outside
    the layers, which the model reads in both the first and the last step.
    """

    of_weight: Mapping[str, int]
    head: int
    tied_embedding: str | None
    read_again: frozenset[str]

    @staticmethod
    def of(weights: Sequence[Weight], is_calibrated: bool, by_layer: Sequence[Sequence[Weight]] = ()) -> "Steps":
        """Assign the weights to steps. `by_layer` has the weights of the running model's layers, norms included.

        A calibrated tied embedding waits for the last step, because the inputs of the head decide how it is rounded.
        """
        text = [weight for weight in weights if weight.part is Part.TEXT]
        steps = {weight.id: weight.layer + 1 for weight in text if weight.layer is not None}
        steps |= {weight.id: index + 1 for index, layer in enumerate(by_layer) for weight in layer}
        head = max([len(by_layer), *steps.values()]) + 1
        steps |= {weight.id: head for weight in text if weight.role is Role.HEAD}
        embeddings = (weight.id for weight in text if weight.role is Role.EMBEDDING)
        tied = None if head in steps.values() else next(embeddings, None)

        outside = [weight for weight in text if weight.id not in steps and (by_layer or weight.module)]
        steps |= {weight.id: head if weight.id == tied and is_calibrated else 0 for weight in outside}
        previous = 0
        for weight in weights:  # What is never run, such as a vision tower, goes with its neighbour in the shard.
            previous = steps.setdefault(weight.id, previous)
        again = (
            weight.id for weight in outside if weight.id == tied or weight.role not in (Role.EMBEDDING, Role.TABLE)
        )
        return Steps(steps, head, tied, frozenset(again))

    def source_rows(self, weights: Sequence[Weight]) -> Iterator[tuple[Piece, int, int]]:
        """Yield the source's rows of these weights, each with the first and the last step that read them."""
        for weight in weights:
            step = self.of_weight[weight.id]
            first, last = (0, self.head) if weight.id in self.read_again else (step, step)
            yield from ((piece, first, last) for piece in weight.pieces)

    def last_for(self, shard: Shard, is_evaluated: bool) -> int:
        """Return the last step that needs the shard on this disk. An evaluation reads a tied embedding as the head."""
        ids = {placed.weight.id for placed in shard.contents}
        return self.head if is_evaluated and self.tied_embedding in ids else max(self.of_weight[id] for id in ids)

    def most_open_bytes(self, shards: Sequence[Shard], is_evaluated: bool) -> int:
        """Return the most bytes that the shards hold at once, if each is deleted after its last step."""
        change = Counter[int]()
        for shard in shards:
            steps = [self.of_weight[placed.weight.id] for placed in shard.contents]
            change[min(steps)] += shard.nbytes - sum(placed.nbytes for placed in shard.contents)
            for step, placed in zip(steps, shard.contents, strict=True):
                change[step] += placed.nbytes
            change[self.last_for(shard, is_evaluated) + 1] -= shard.nbytes
        return max(sum(size for step, size in change.items() if step <= now) for now in change)
