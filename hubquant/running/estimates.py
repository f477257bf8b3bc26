"""Estimates of what it takes to run the model, from its shapes alone."""

from collections import Counter
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, replace

from hubquant.model.dtypes import DTYPES
from hubquant.model.entries import Part, Role
from hubquant.model.inventory import Inventory
from hubquant.model.weights import Weight
from hubquant.running.sizes import LOGIT_TOKENS, MEASURED_SAMPLES, MEASURED_SEQ_LEN, SAMPLES, SEQ_LEN, Batching
from hubquant.sources import read_ahead

_LIBRARIES = 750 * 10**6  # torch and transformers, and the freed memory that is kept for reuse.
_SOLVER_BYTES = 18  # For each weight of the matrices in hand: float32 copies, codes and values.
_HESSIAN_COPIES = 5  # While it is factored.
_LIVE_VECTORS = 8  # A layer holds about so many of its widest vector for each token, and thrice that for gradients.
_STEPS_PER_OUTPUT = 12  # Simple steps over a module's outputs until the next module: norms, gates, RoPE and copies.


@dataclass(frozen=True)
class Estimate:
    """Bytes on the `device` that runs the model, and on the `host` besides.

    `operations` counts the floating-point operations of matrix products, and `steps` the elements that other work
    passes over, or what takes as long. `weights` go through the host, at a speed that no device changes.
    """

    device: int
    host: int
    disk: int
    operations: float
    steps: float
    weights: int

    @property
    def memory(self) -> int:
        """What a run on the CPU takes."""
        return self.device + self.host


def _is_experts(weight: Weight) -> bool:
    return weight.role is Role.ROUTED_EXPERT and len(weight.shape) == 3


def _largest_layer(weights: Iterable[Weight]) -> int:
    sizes: Counter[int | None] = Counter()
    for weight in weights:
        sizes[weight.layer] += weight.size
    return max(sizes.values(), default=0)


class Workload:
    """A model and the text that it is run on, in floats of `itemsize` bytes and in batches of `batching`."""

    def __init__(
        self, inventory: Inventory, samples: int = SAMPLES, seq_len: int = SEQ_LEN, streamed: bool = False
    ) -> None:
        modules = [weight for weight in inventory.weights if weight.module and weight.part is Part.TEXT]
        self.samples, self.seq_len, self.tokens, self.streamed = samples, seq_len, samples * seq_len, streamed
        self.itemsize, self.batching = 4, Batching()
        self.embedding = next(weight for weight in modules if weight.role is Role.EMBEDDING)
        # A token's state may have several streams. It also holds its rows of further tables, for single layers.
        config, hidden = inventory.checkpoint.text_config, self.embedding.columns
        tables = [w for w in modules if w.role is Role.TABLE and w.layer is None]
        self.width = hidden * config.get("hc_mult", 1)
        self.width += sum(table.columns for table in tables if table.shape[0] == self.embedding.shape[0])
        self.modules = [weight for weight in modules if weight.layer is not None]  # Those of the layers.
        self.layers, self.size = len({w.layer for w in self.modules}), sum(w.size for w in self.modules)
        self.experts = max((len(w.pieces) for w in self.modules if _is_experts(w)), default=0)
        self.active = (config.get("num_experts_per_tok") or config.get("top_k_experts") or 1) if self.experts else 0
        self.layer_size, self.dense_size = map(_largest_layer, (self.modules, self._dense()))
        self.expert_size = _largest_layer(filter(_is_experts, self.modules)) // max(self.experts, 1)
        self.widest = max(max(weight.shape[-2:]) for weight in self.modules)
        # Codes come decoded, in float32.
        self.stored_itemsize = max(4 if w.storage else DTYPES[w.dtype].itemsize for w in self.modules)
        self._shapes = {(_is_experts(w), len(w.pieces), w.piece_rows, w.columns) for w in self.modules}
        # For each token. Attention is left out, since its kind is not known here.
        self._operations = 2 * sum(self._uses(w) * w.piece_rows * w.columns for w in self.modules)
        self._steps = _STEPS_PER_OUTPUT * sum(self._uses(w) * w.piece_rows for w in self.modules)
        # The modules of one role and one number of columns mostly have the same inputs.
        inputs = {(w.layer, w.role, w.columns, w.piece_rows == hidden): w for w in self.modules}.values()
        self._hessian_operations = sum(self._uses(w) * w.columns**2 for w in inputs)
        self._solver_operations = sum(len(w.pieces) * w.columns**3 for w in inputs)
        self._solver_operations += sum(2 * w.size * w.columns for w in (*self.modules, self.embedding))
        self._hessian_size = sum(len(w.pieces) * w.columns**2 for w in inputs)
        self._last_inputs = sum({w.columns for w in self._dense() if w.piece_rows == hidden})

    def run_with(self, batching: Batching, itemsize: int) -> "Workload":
        changed = copy(self)
        changed.batching, changed.itemsize = batching, itemsize
        return changed

    def rounding(self, with_hessians: bool) -> Estimate:
        """A method that takes the matrices in turn."""
        hidden, in_sequence = self.embedding.columns, with_hessians or self.experts
        # A layer's inputs stay until its outputs are whole. A sequence also keeps what it need not run again.
        widths = 2 * self.width + (hidden + self._last_inputs if in_sequence else 0) + (2 * hidden * bool(self.experts))
        experts = self.batching.experts * bool(self.experts)
        # The busiest experts get several times their share of the tokens.
        inner = (
            min(self.tokens, 4 * self.tokens * self.active // max(self.experts, 1)) * self.expert_size // 3 // hidden
        )
        held = self.dense_size * self._weight_bytes + experts * (self.expert_size * self._weight_bytes)
        working = max(self._pass_memory(), self._solver_memory(with_hessians) + experts * inner * self.itemsize)
        passes, size = 1 if in_sequence else 2, self.size + self.embedding.size
        operations, steps = (
            passes * self.tokens * self._operations,
            (passes + 1) * self.tokens * self._steps + 15 * size,
        )
        if with_hessians:
            operations += self.tokens * self._hessian_operations + self._solver_operations
            steps += 15 * size + 15 * self._hessian_size
        return self._estimate(
            held + working, self.dense_size + 2 * experts * self.expert_size, widths, operations, steps
        )

    def tuning(self, iters: int, samples_per_step: int) -> Estimate:
        """AutoRound, which has a float32 copy, an offset and a gradient for each weight of a layer."""
        tokens = 2 * self.tokens + 3 * iters * min(self.samples, samples_per_step) * self.seq_len
        working = max(3 * self._pass_memory(together=True, most_samples=samples_per_step), self._solver_memory(False))
        memory = self.layer_size * (8 + self.itemsize + self._weight_bytes) + working
        operations, steps = tokens * self._operations, tokens * self._steps + 30 * iters * self.size
        return self._estimate(memory, self.layer_size, 4 * self.width, operations, steps)

    def measuring(self) -> Estimate:
        tokens, head = min(self.tokens, MEASURED_SAMPLES * MEASURED_SEQ_LEN), self.embedding.size
        in_layer = self.layer_size * (self._weight_bytes + 4) + 3 * self._pass_memory(together=True)
        widths = (self.layers + 3) * self.width * tokens // self.tokens
        operations, steps = tokens * (4 * self._operations + 4 * head), 4 * tokens * self._steps + 20 * self.size
        return self._estimate(
            max(in_layer, self._head_memory(1)), max(self.layer_size, head), widths, operations, steps
        )

    def evaluating(self) -> Estimate:
        """It runs in float32, and the experts run apart unless whole layers are held."""
        together = self.batching.holds_layers
        weights = self.layer_size if together else self.dense_size + self.batching.experts * self.expert_size
        memory = max(4 * weights + self._pass_memory(together), self._head_memory(2))
        operations = 2 * self.tokens * (self._operations + 2 * self.embedding.size)
        steps = 2 * self.tokens * (self._steps + 8 * self.embedding.shape[0]) + 20 * self.size
        estimate = self._estimate(memory, weights, 5 * self.width, operations, steps)
        return replace(estimate, host=estimate.host + 4 * weights * (1 + together))  # The quantized model's.

    def _estimate(self, device: int, read: int, widths: int, operations: float, steps: float) -> Estimate:
        """At least so many weights are `read` at once, and each token has vectors of so many `widths` together."""
        states = self.tokens * widths * self.itemsize
        stored = (2 * self.layer_size if self.batching.holds_layers else read) * self.stored_itemsize
        host = _LIBRARIES + stored + (max(stored // 2, read_ahead.MEMORY) if self.streamed else 0)
        device += states if self.batching.holds_states else 0
        return Estimate(device, host, states, operations, steps, self.size + self.embedding.size)

    @property
    def _weight_bytes(self) -> int:
        """Weights that the running type cannot hold are kept as they are stored, too."""
        return self.itemsize + (0 if self.itemsize in (4, self.stored_itemsize) else self.stored_itemsize)

    def _dense(self) -> list[Weight]:
        return [weight for weight in self.modules if not _is_experts(weight)]

    def _uses(self, weight: Weight) -> int:
        """How many of the weight's matrices a token goes through."""
        return self.active if _is_experts(weight) else len(weight.pieces)

    def _pass_memory(self, together: bool = False, most_samples: int | None = None) -> int:
        """Experts that run `together` have a row for each of their tokens."""
        widest = max(self.widest, self.width, self.active * self.embedding.columns // 2 if together else 0)
        return 4 * _LIVE_VECTORS * widest * min(self.batching.samples, most_samples or self.samples) * self.seq_len

    def _solver_memory(self, with_hessians: bool) -> int:
        hessian_bytes = 4 * _HESSIAN_COPIES * with_hessians
        return max(
            (self.batching.experts if is_experts else count)
            * columns
            * (_SOLVER_BYTES * rows + hessian_bytes * columns)
            for is_experts, count, rows, columns in self._shapes
        )

    def _head_memory(self, heads: int) -> int:
        return heads * self.itemsize * self.embedding.size + 32 * LOGIT_TOKENS * self.embedding.shape[0]
