"""Causal attention as plain matrix products. On a CPU, its gradient takes half as long as through torch's own."""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "hubquant"
_BLOCK = 64  # Tokens. A block of queries is spared the keys that come after it.
_LONGEST = 1024  # The gradient needs all scores, which for longer windows would take too much memory.
_USUAL = AttentionInterface()["sdpa"]
_EXTRAS = ("softcap", "position_bias", "s_aux")


def attend(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """The tensors are (samples, heads, tokens, width), and the result is (samples, tokens, heads, width)."""
    samples, _, tokens, width = query.shape
    is_causal = attention_mask is None and getattr(module, "is_causal", False)
    plain = is_causal and all(options.get(name) is None for name in _EXTRAS)
    if not plain or query.device.type != "cpu" or tokens > _LONGEST:
        return _USUAL(module, query, key, value, attention_mask, **options)  # type: ignore[no-any-return]

    # Heads that share their keys become rows of one matrix. Scores need more precision than bf16 has.
    shared = query.shape[1] // key.shape[1]
    queries = query.unflatten(1, (-1, shared)).transpose(2, 3).reshape(-1, tokens * shared, width).float()
    keys, values = key.flatten(0, 1).float(), value.flatten(0, 1).float()
    future = torch.full((_BLOCK, _BLOCK), -torch.inf).triu(1).repeat_interleave(shared, 0)
    blocks = (queries * (options.get("scaling") or width**-0.5)).split(_BLOCK * shared, 1)
    outputs = []
    for start, block in zip(range(0, tokens, _BLOCK), blocks, strict=True):
        scores = block @ keys[:, : start + _BLOCK].mT
        # Unseen by autograd: softmax gives these no weight, and so no gradient.
        scores.data[..., start:] += future[: block.shape[1], : tokens - start]
        outputs.append(scores.softmax(-1) @ values[:, : start + _BLOCK])
    output = torch.cat(outputs, 1).to(query.dtype).view(samples, -1, tokens, shared, value.shape[-1])
    return output.transpose(1, 2).flatten(2, 3).contiguous(), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
