"""Estimates of what it takes to run the model, from its shapes alone."""

from collections import Counter
from dataclasses import dataclass

from hubquant.planning.inventory import Inventory
from hubquant.sources import read_ahead
from hubquant.values.dtypes import DTYPES
from hubquant.values.entries import Part, Role
from hubquant.values.method import BATCH_TOKENS, HESSIAN_BYTES, LOGIT_TOKENS, MEASURED_TOKENS, Method

_LIBRARIES = 750 * 10**6  # torch and transformers, and the freed memory that is kept for reuse.
_BYTES_PER_WEIGHT = {"imatrix": 6, "gptq": 12, "autoround": 24, "measure": 10, "eval": 4}  # Of the layer in memory.


@dataclass(frozen=True)
class Needs:
    """`operations` counts floating-point operations in matrix products, or work that takes as long."""

    memory: int
    disk: int
    operations: float


def estimate(task: str, inventory: Inventory, method: Method, streamed: bool = False) -> Needs:
    """`task` is a calibrated method, `measure` or `eval`. A `streamed` source's layer is also held as it arrived."""
    modules = [weight for weight in inventory.weights if weight.module and weight.part is Part.TEXT]
    inner = [weight for weight in modules if weight.module and weight.module.layer is not None]
    embedding = next(weight for weight in modules if weight.module and weight.module.role is Role.EMBEDDING)
    layers: Counter[int | None] = Counter()
    for weight in inner:
        layers[weight.module.layer if weight.module else None] += weight.size
    size, widest = layers.total(), max(max(weight.shape[-2:]) for weight in inner)
    active = inventory.checkpoint.text_config.get("num_experts_per_tok") or 1
    per_token = 2 * sum(weight.size * (active / weight.shape[0] if weight.each else 1) for weight in inner)
    tokens = method.samples * method.seq_len
    tokens = min(tokens, MEASURED_TOKENS) if task == "measure" else tokens

    memory = max(layers.values()) * _BYTES_PER_WEIGHT[task] + 40 * widest * max(BATCH_TOKENS, method.seq_len)
    if task == "gptq":
        memory += 3 * max(max(min(4 * len(w.pieces) * w.columns**2, HESSIAN_BYTES), 4 * w.columns**2) for w in inner)
    if task in ("measure", "eval"):
        memory = max(memory, 8 * embedding.size + 32 * LOGIT_TOKENS * embedding.shape[0])
    if streamed:
        held = max(*layers.values(), embedding.size * (task == "measure"))
        memory += max(held * DTYPES[embedding.dtype].itemsize, read_ahead.MEMORY)
    steps = method.iters * min(method.samples, method.batch_size * method.accumulation)
    operations = {
        "imatrix": 2 * tokens * per_token + 1500 * size,
        "gptq": 2 * tokens * per_token + 8000 * size,
        "autoround": (2 * tokens + 3 * steps * method.seq_len) * per_token + 3000 * method.iters * size,
        "measure": tokens * (4 * per_token + 8 * embedding.size) + 4000 * size,
        "eval": 2 * tokens * (per_token + 2 * embedding.size) + 1000 * size,
    }[task]
    # Of the hidden states. A layer's inputs are kept until its outputs are whole, so that a stopped run can go on.
    copies = {"measure": len(layers) + 2, "autoround": 4}.get(task, 2)
    width = copies * embedding.columns
    if task == "gptq":  # It also keeps attention's result, and what enters the last module of each block.
        width += embedding.columns + sum({w.columns for w in inner if not w.each and w.shape[-2] == embedding.columns})
    return Needs(_LIBRARIES + memory, 4 * tokens * width, operations)
