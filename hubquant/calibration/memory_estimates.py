"""Estimates of the memory and disk that running a model takes, from its shapes alone."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

from hubquant.calibration.batching import (
    LOGIT_TOKENS,
    MEASURED_SAMPLES,
    MEASURED_SEQ_LEN,
    SAMPLES,
    SEQ_LEN,
    Batching,
    gradient_tokens,
)
from hubquant.checkpoints import read_ahead
from hubquant.model.dtypes import DTYPES
from hubquant.model.entries import Part, Role
from hubquant.model.inventory import Inventory
from hubquant.model.weights import Weight, is_expert_stack

_LIBRARIES = 750 * 10**6  # torch and transformers, and the freed memory that is kept for reuse.
_SOLVER_BYTES = 18  # Per weight being rounded: its float32 copies, its code and its value.
_HESSIAN_COPIES = 5  # How many copies of a Hessian exist while it is factored.
_OUTPUT_HESSIANS = 4  # About how many Hessians of the hidden size a layer has.
_LIVE_VECTORS = 8  # About how many of its longest vectors a layer keeps per token. Gradients triple that.
_EXPERTS_PER_TOKEN_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_SMALL_HEAD = 1 << 26  # In weights. Two such heads take half a gigabyte.
DRIFT_WINDOWS = 4  # The windows on which an evaluation compares the hidden states after each layer.


@dataclass(frozen=True)
class Estimate:
    """Bytes needed on the `device` that runs the model, on the `host` in addition, and on `disk`."""

    device: int
    host: int
    disk: int

    @property
    def memory(self) -> int:
        """The total for a run on the CPU, where device and host are one."""
        return self.device + self.host


def free_host_memory() -> int:
    """Return the bytes of memory that this process may still take. It needs the `calibrate` extra."""
    import psutil

    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # Respect a container's limit, if there is one.
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def has_text_model(inventory: Inventory) -> bool:
    """Whether there is an embedding and a layer, which a `Workload` needs. A drafter alone has neither."""
    text = [weight for weight in inventory.weights if weight.part is Part.TEXT]
    return any(weight.role is Role.EMBEDDING for weight in text) and any(weight.layer is not None for weight in text)


def holds_heads(head_size: int, batching: Batching) -> bool:
    """Whether an evaluation keeps both models' heads in memory. Small heads are always kept."""
    return batching.holds_heads or head_size <= _SMALL_HEAD


def _largest_layer(weights: Iterable[Weight]) -> int:
    """Return the greatest total size of the weights that belong to one layer."""
    sizes: Counter[int | None] = Counter()
    for weight in weights:
        sizes[weight.layer] += weight.size
    return max(sizes.values(), default=0)


class Workload:
    """A model and the size of the text that it is run on. It estimates the needs of each kind of pass.

    Activations have `itemsize` bytes each. `state_size` counts the values in a token's state, and other sizes count
    weights. If `experts_run_apart`, a layer's experts are loaded in batches. Otherwise a whole layer is loaded at once.
    """

    def __init__(
        self,
        inventory: Inventory,
        samples: int = SAMPLES,
        seq_len: int = SEQ_LEN,
        streamed: bool = False,
        experts_run_apart: bool = True,
    ) -> None:
        modules = [weight for weight in inventory.weights if weight.module and weight.part is Part.TEXT]
        self.samples, self.seq_len, self.tokens, self.streamed = samples, seq_len, samples * seq_len, streamed
        self.itemsize, self.batching = 4, Batching()
        self.embedding = next(weight for weight in modules if weight.role is Role.EMBEDDING)
        # A token's state may have several streams, and carries the token's rows of per-layer embedding tables.
        config, hidden = inventory.checkpoint.text_config, self.embedding.columns
        tables = [weight for weight in modules if weight.role is Role.TABLE and weight.layer is None]
        self.state_size = hidden * (config.get("hc_mult") or config.get("hc_count") or 1)
        self.state_size += sum(table.columns for table in tables if table.shape[0] == self.embedding.shape[0])

        # `modules` has only the modules inside layers. A layer's table is left out, because it is never loaded.
        in_layers = [weight for weight in modules if weight.layer is not None]
        self.modules = [weight for weight in in_layers if weight.role is not Role.TABLE]
        self._table_values = hidden if len(self.modules) < len(in_layers) else 0  # Per token, on the disk.
        stacks, dense = list(filter(is_expert_stack, self.modules)), list(filterfalse(is_expert_stack, self.modules))
        self.layers = len({weight.layer for weight in self.modules})
        self.experts = max((len(stack.pieces) for stack in stacks), default=0)
        chosen = next((config[key] for key in _EXPERTS_PER_TOKEN_KEYS if config.get(key)), 1)
        self.experts_per_token = (max(chosen) if isinstance(chosen, list) else chosen) if stacks else 0
        self.layer_size = _largest_layer(self.modules)
        self.dense_size = _largest_layer(dense if experts_run_apart else self.modules)
        self.expert_size = _largest_layer(stacks) // max(self.experts, 1)
        self.longest_side = max(max(weight.shape[-2:]) for weight in self.modules)
        self.longest_side_in_experts = max((max(stack.shape[-2:]) for stack in stacks), default=1)
        self.stored_itemsize = max(
            4 if weight.source_quantization else DTYPES[weight.dtype].itemsize for weight in self.modules
        )
        self._shapes = {
            (is_expert_stack(weight), len(weight.pieces), weight.piece_rows, weight.columns) for weight in self.modules
        }
        # The columns of the matrices that write to the hidden state, such as o_proj. Their inputs are recorded.
        self._projection_inputs = sum({weight.columns for weight in dense if weight.piece_rows == hidden})

    def run_with(self, batching: Batching, itemsize: int) -> "Workload":
        """Return a copy that runs with this batching and this size of float."""
        changed = copy(self)
        changed.batching, changed.itemsize = batching, itemsize
        return changed

    def reading_codes(self) -> "Workload":
        """Return a copy for a resumed run that reads finished shards, whose weights arrive decoded to float32."""
        changed = copy(self)
        changed.stored_itemsize = 4
        return changed

    def collecting_importances(self) -> Estimate:
        """Estimate the pass that collects importances. They stay in memory, and go into the cache."""
        batch_weights = self.batching.experts * self.expert_size
        memory = (self.dense_size + batch_weights) * self._weight_bytes + self._pass_memory()
        values_per_token = 2 * self.state_size + (2 * self.embedding.columns if self.experts else 0)
        estimate = self._estimate(memory, self.dense_size + 2 * batch_weights, values_per_token)
        importances = 4 * sum(len(weight.pieces) * weight.columns for weight in self.modules)
        return Estimate(estimate.device, estimate.host + importances, estimate.disk + importances)

    def rounding(self, with_hessians: bool) -> Estimate:
        """Estimate a method that rounds one matrix after another, such as GPTQ."""
        hidden, is_sequential = self.embedding.columns, with_hessians or self.experts
        values_per_token = 2 * self.state_size  # A layer's inputs are kept until its outputs are complete.
        # The recorded inputs and results of sublayers.
        values_per_token += hidden + self._projection_inputs if is_sequential else 0
        values_per_token += 2 * hidden if self.experts else 0
        batch_weights = self.batching.experts * self.expert_size
        # The batch's experts keep an inner vector per token. Allow for four times an expert's average load.
        tokens = min(self.tokens, 4 * self.tokens * self.experts_per_token // max(self.experts, 1))
        inner_bytes = tokens * (batch_weights // 3 // hidden) * self.itemsize
        working = max(self._pass_memory(), self._solver_memory(with_hessians) + inner_bytes)
        memory = (self.dense_size + batch_weights) * self._weight_bytes + working
        return self._estimate(memory, self.dense_size + 2 * batch_weights, values_per_token)

    def tuning(self, samples_per_step: int) -> Estimate:
        """Estimate AutoRound, which keeps a float32 copy, an offset and a gradient for each weight of a layer."""
        forward = self._pass_memory(together=True)
        backward = 3 * forward * min(samples_per_step, self.batching.samples) // self.batching.samples
        working = max(forward, backward, self._solver_memory(with_hessians=False))
        memory = self.layer_size * (8 + self.itemsize + self._weight_bytes) + working
        return self._estimate(memory, self.layer_size, 4 * self.state_size)

    def fitting(self) -> Estimate:
        """Estimate `best`, which is GPTQ plus the source's inputs or outputs at each module of a layer."""
        gptq, hidden = self.rounding(with_hessians=True), self.embedding.columns
        states = self.tokens * (2 * self.state_size + 6 * hidden) * self.itemsize
        source = self.batching.experts * self.expert_size * self.itemsize
        device = gptq.device + source + self._solver_memory(True) + (states if self.batching.holds_states else 0)
        disk = gptq.disk + states + _OUTPUT_HESSIANS * self.layers * 4 * hidden**2
        return Estimate(device, gptq.host, disk)

    def measuring(self) -> Estimate:
        """Estimate `--measure`."""
        return self._backpropagating(MEASURED_SAMPLES * MEASURED_SEQ_LEN, MEASURED_SEQ_LEN, weight_gradients=True)

    def taking_gradients(self) -> Estimate:
        """Estimate the pass that computes output Hessians."""
        return self._backpropagating(gradient_tokens(self.embedding.columns), SEQ_LEN, weight_gradients=False)

    def _backpropagating(self, tokens: int, seq_len: int, weight_gradients: bool) -> Estimate:
        """Estimate a forward and backward pass that collects `weight_gradients`, or else output Hessians."""
        tokens, head = min(self.tokens, tokens), self.embedding.size
        shortened = copy(self)
        shortened.seq_len, shortened.tokens = min(self.seq_len, seq_len), tokens
        collected = self.layer_size if weight_gradients else _OUTPUT_HESSIANS * self.embedding.columns**2
        in_layer = self.layer_size * self._weight_bytes + 4 * collected + 3 * shortened._pass_memory(together=True)
        memory, values_per_token = max(in_layer, self._head_memory(1)), (self.layers + 3) * self.state_size
        return shortened._estimate(memory, max(self.layer_size, head), values_per_token)

    def evaluating(self) -> Estimate:
        """Estimate an evaluation, which runs in float32. Without `holds_layers`, experts are loaded in batches."""
        together = self.batching.holds_layers
        weights = self.layer_size if together else self.dense_size + self.batching.experts * self.expert_size
        heads = self._head_memory(2 if holds_heads(self.embedding.size, self.batching) else 0)
        estimate = self._estimate(max(4 * weights + self._pass_memory(together), heads), weights, 5 * self.state_size)
        decoded_weights = 4 * weights * (1 + together)
        kept_for_drift = 4 * self.layers * min(self.samples, DRIFT_WINDOWS) * self.seq_len * self.state_size
        return Estimate(estimate.device, estimate.host + decoded_weights, estimate.disk + kept_for_drift)

    def _estimate(self, device: int, weights_read: int, values_per_token: int) -> Estimate:
        """Add the stored activations and the read buffers to the `device` bytes that a pass works in.

        `weights_read` is the least number of weights that is read at once.
        """
        states = self.tokens * values_per_token * self.itemsize
        stored = (2 * self.layer_size if self.batching.holds_layers else weights_read) * self.stored_itemsize
        host = _LIBRARIES + stored + (max(stored // 2, read_ahead.MEMORY) if self.streamed else 0)
        device += states if self.batching.holds_states else 0
        return Estimate(device, host, states + self.tokens * self._table_values * self.itemsize)

    @property
    def _weight_bytes(self) -> int:
        """The bytes per loaded weight. If the running dtype would lose precision, the stored weight is kept too."""
        return self.itemsize + (0 if self.itemsize in (4, self.stored_itemsize) else self.stored_itemsize)

    def _pass_memory(self, together: bool = False) -> int:
        """Return the bytes for one batch's activations. Experts that run `together` need a row per routed token."""
        longest_side = max(
            self.longest_side, self.state_size, self.experts_per_token * self.embedding.columns // 2 if together else 0
        )
        return 4 * _LIVE_VECTORS * longest_side * self.batching.samples * self.seq_len

    def _solver_memory(self, with_hessians: bool) -> int:
        """Return the bytes for rounding the largest matrix, or the largest batch of experts."""
        needs = []
        for is_experts, count, rows, columns in self._shapes:
            per_matrix = _SOLVER_BYTES * rows * columns + (4 * _HESSIAN_COPIES * columns**2 if with_hessians else 0)
            needs.append(per_matrix * (self.batching.experts if is_experts else count))
        return max(needs)

    def _head_memory(self, heads: int) -> int:
        """Return the bytes for this many heads, and for the logits of one chunk of tokens."""
        return heads * self.itemsize * self.embedding.size + 32 * LOGIT_TOKENS * self.embedding.shape[0]
