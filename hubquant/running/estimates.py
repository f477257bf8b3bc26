"""Estimates of what it takes to run the model, from its shapes alone."""

from collections import Counter
from dataclasses import dataclass, replace

from hubquant.model.dtypes import DTYPES
from hubquant.model.entries import Part, Role
from hubquant.model.inventory import Inventory
from hubquant.model.weights import Weight
from hubquant.running.sizes import BATCH_TOKENS, HESSIAN_BYTES, LOGIT_TOKENS, MEASURED_TOKENS, SAMPLES, SEQ_LEN
from hubquant.sources import read_ahead

_LIBRARIES = 750 * 10**6  # torch and transformers, and the freed memory that is kept for reuse.


def _is_experts(weight: Weight) -> bool:
    return weight.role is Role.ROUTED_EXPERT and len(weight.shape) == 3


@dataclass(frozen=True)
class Estimate:
    """`operations` counts floating-point operations in matrix products, or work that takes as long."""

    memory: int
    disk: int
    operations: float


class Workload:
    """A model and the text that it is run on. A `streamed` source's layer is also held as it arrived."""

    def __init__(
        self, inventory: Inventory, samples: int = SAMPLES, seq_len: int = SEQ_LEN, streamed: bool = False
    ) -> None:
        modules = [weight for weight in inventory.weights if weight.module and weight.part is Part.TEXT]
        self.samples, self.seq_len, self.tokens, self.streamed = samples, seq_len, samples * seq_len, streamed
        self.embedding = next(weight for weight in modules if weight.role is Role.EMBEDDING)
        # A token's state also holds its rows of further tables, which are its inputs to single layers.
        tables = [weight for weight in modules if weight.role is Role.TABLE and weight.layer is None]
        self.width = sum(w.columns for w in (self.embedding, *tables) if w.shape[0] == self.embedding.shape[0])
        self.modules = [weight for weight in modules if weight.layer is not None]  # Those of the layers.
        self.layer_sizes: Counter[int | None] = Counter()
        for weight in self.modules:
            self.layer_sizes[weight.layer] += weight.size
        self.size = self.layer_sizes.total()
        active = inventory.checkpoint.text_config.get("num_experts_per_tok") or 1
        self.per_token = 2 * sum(
            w.size * (active / w.shape[0] if _is_experts(w) else 1) for w in self.modules
        )  # Operations.

    def estimate(self, bytes_per_weight: int, operations: float, states: int = 2) -> Estimate:
        """Estimates a run from its bytes for each weight of a layer, and its copies of the hidden states.

        Two copies are the least: a layer's inputs stay until its outputs are whole, so that a stopped run can go on.
        """
        memory = self._layer_memory(bytes_per_weight) + self._held(0)
        return Estimate(_LIBRARIES + memory, 4 * self.tokens * states * self.width, operations)

    def with_hessians(self, estimate: Estimate) -> Estimate:
        """Adds the Hessians' memory, and disk for attention's result and each sublayer's last inputs."""
        hidden = self.embedding.columns
        largest = max(max(min(4 * len(w.pieces) * w.columns**2, HESSIAN_BYTES), 4 * w.columns**2) for w in self.modules)
        width = hidden + sum({w.columns for w in self.modules if len(w.shape) == 2 and w.shape[-2] == hidden})
        return replace(estimate, memory=estimate.memory + 3 * largest, disk=estimate.disk + 4 * self.tokens * width)

    def measuring(self) -> Estimate:
        tokens, table = min(self.tokens, MEASURED_TOKENS), self.embedding
        memory = max(self._layer_memory(10), self._head_memory()) + self._held(table.size)
        operations = tokens * (4 * self.per_token + 8 * table.size) + 4000 * self.size
        return Estimate(_LIBRARIES + memory, 4 * tokens * (len(self.layer_sizes) + 2) * self.width, operations)

    def evaluating(self) -> Estimate:
        memory = max(self._layer_memory(4), self._head_memory()) + self._held(0)
        operations = 2 * self.tokens * (self.per_token + 2 * self.embedding.size) + 1000 * self.size
        return Estimate(_LIBRARIES + memory, 4 * self.tokens * 2 * self.width, operations)

    def _layer_memory(self, bytes_per_weight: int) -> int:
        widest = max(max(weight.shape[-2:]) for weight in self.modules)
        return max(self.layer_sizes.values()) * bytes_per_weight + 40 * widest * max(BATCH_TOKENS, self.seq_len)

    def _head_memory(self) -> int:
        return 8 * self.embedding.size + 32 * LOGIT_TOKENS * self.embedding.shape[0]

    def _held(self, least_weights: int) -> int:
        weights = max(*self.layer_sizes.values(), least_weights)
        return max(weights * DTYPES[self.embedding.dtype].itemsize, read_ahead.MEMORY) if self.streamed else 0
