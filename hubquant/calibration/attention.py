"""An attention function for transformers whose gradient is fast on a CPU and reproducible on a GPU.

On a CPU, causal attention is written as plain matrix products. Their backward pass takes half as long as the backward
pass of torch's fused kernel.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "hubquant"  # The name under which transformers knows `attend`.
_BLOCK = 64  # Queries go in blocks of this many tokens, and each block skips the keys that come after it.
_LONGEST = 1024  # The gradient needs all scores, which would take too much memory for longer windows.
_SDPA = AttentionInterface()["sdpa"]
_EXTRAS = ("softcap", "position_bias", "s_aux")  # Options that change the scores, and that `attend` leaves to sdpa.


def attend(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Compute attention from (samples, heads, tokens, head_dim) tensors, as (samples, tokens, heads, head_dim)."""
    samples, _, tokens, head_dim = query.shape
    is_causal = attention_mask is None and getattr(module, "is_causal", False)
    has_extras = any(options.get(name) is not None for name in _EXTRAS)
    if not is_causal or has_extras or query.device.type != "cpu" or tokens > _LONGEST:
        sdpa = partial(_SDPA, module, attention_mask=attention_mask, **options)
        needs_gradient = any(tensor.requires_grad for tensor in (query, key, value))
        # _RepeatableAttention would give no gradient to a mask or a bias that the layer has computed.
        has_other_gradients = has_extras or getattr(attention_mask, "requires_grad", False)
        if query.device.type != "cpu" and needs_gradient and not has_other_gradients:
            return _RepeatableAttention.apply(sdpa, query, key, value), None  # type: ignore[no-untyped-call]
        return sdpa(query, key, value)  # type: ignore[no-any-return]

    # Heads that share their keys become rows of one matrix. Scores need more precision than bf16 has.
    heads_per_key = query.shape[1] // key.shape[1]
    queries = (
        query.unflatten(1, (-1, heads_per_key)).transpose(2, 3).reshape(-1, tokens * heads_per_key, head_dim).float()
    )
    keys, values = key.flatten(0, 1).float(), value.flatten(0, 1).float()
    causal_mask = torch.full((_BLOCK, _BLOCK), -torch.inf).triu(1).repeat_interleave(heads_per_key, 0)
    blocks = (queries * (options.get("scaling") or head_dim**-0.5)).split(_BLOCK * heads_per_key, 1)
    outputs = []
    for start, block in zip(range(0, tokens, _BLOCK), blocks, strict=True):
        scores = block @ keys[:, : start + _BLOCK].mT
        # The mask is hidden from autograd. Softmax gives masked scores no weight, and so no gradient.
        scores.data[..., start:] += causal_mask[: block.shape[1], : tokens - start]
        outputs.append(scores.softmax(-1) @ values[:, : start + _BLOCK])
    output = torch.cat(outputs, 1).to(query.dtype).view(samples, -1, tokens, heads_per_key, value.shape[-1])
    return output.transpose(1, 2).flatten(2, 3).contiguous(), None


class _RepeatableAttention(torch.autograd.Function):
    """Runs attention in torch's deterministic mode, without which CUDA sums its gradient in a varying order.

    Only attention runs in that mode, because the mode refuses some operations that other parts of a layer use.
    """

    @staticmethod
    def forward(context: Any, attention: Callable[..., tuple[torch.Tensor, None]], *inputs: torch.Tensor) -> Any:
        leaves = [tensor.detach().requires_grad_(True) for tensor in inputs]
        with torch.enable_grad(), _deterministic_mode():  # The forward pass also chooses the backward kernel.
            output, _ = attention(*leaves)
        context.save_for_backward(output, *leaves)
        return output.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        output, *leaves = context.saved_tensors
        with _deterministic_mode():
            return None, *torch.autograd.grad(output, leaves, gradient)


@contextmanager
def _deterministic_mode() -> Iterator[None]:
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")  # Under "warn", attention keeps its varying order.
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
