"""Writes a shrunken copy of a source: random weights under the source's tensor names, with a tiny tokenizer."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from math import log2, prod
from pathlib import Path
from typing import Any

import numpy as np

from hubquant.checkpoints.safetensors_container import header_for
from hubquant.json_text import dump_object
from hubquant.model.dtypes import DTYPES, MX_GROUP
from hubquant.model.entries import Dropped, Kept, Linear, Stored
from hubquant.model.inventory import Inventory
from hubquant.model.tensors import Tensor
from hubquant.plugin_tools.shrinking import FIRST_SPECIAL_TOKEN, MAX_EXPERTS, MXFP4_SUFFIX
from hubquant.records.files import CONFIG, SINGLE_SHARD

MAX_WEIGHTS = 300_000_000  # A copy with more weights would take too long to run.


def shrunken_tensors(inventory: Inventory, config: Mapping[str, Any]) -> list[Tensor]:
    """List the tensors of the shrunken copy, in the shapes that the plugin's table gives for `config`.

    These are the source's tensors, without the dropped ones and without most experts.
    """
    checkpoint = replace(inventory.checkpoint, config=config)
    parts = dict.fromkeys(weight.part for weight in inventory.weights)
    entries = (entry for part in parts for entry in getattr(inventory.architecture, part)(checkpoint))
    tensors = {}
    for entry in (entry for entry in entries if not isinstance(entry, Dropped)):
        layouts = (layout for layout in stored_layouts(entry) if layout[0].name in inventory.tensors)
        for tensor in next(layouts, ()):
            dtype = inventory.tensors[tensor.name].dtype
            tensors[tensor.name] = replace(tensor, dtype=dtype) if dtype in ("I32", "I64") else tensor
            if tensor.name.endswith(MXFP4_SUFFIX):
                groups = (*tensor.shape[:-1], tensor.columns // MX_GROUP)
                scales = f"{tensor.name.removesuffix(MXFP4_SUFFIX)}_scales"
                tensors[tensor.name] = Tensor(tensor.name, "U8", (*groups, MX_GROUP // 2))
                tensors[scales] = Tensor(scales, "U8", groups)
    return list(tensors.values())


def stored_layouts(entry: Linear | Kept) -> Iterator[list[Tensor]]:
    """Yield a list of tensors for each layout in which a release may store the entry."""
    default = Stored(f"{entry.name}.weight" if isinstance(entry, Linear) else entry.name, entry.shape)
    for layout in entry.stored or (default,):
        count = entry.shape[0] if "{expert}" in layout.name else 1
        yield [Tensor(layout.name.replace("{expert}", str(number)), "F32", layout.shape) for number in range(count)]


def write_random_checkpoint(folder: Path, config: Mapping[str, Any], tensors: Iterable[Tensor]) -> None:
    """Write `config` and one shard of random `tensors` into a new folder."""
    folder.mkdir(parents=True)
    (folder / CONFIG).write_bytes(dump_object(dict(config)))
    header, placed = header_for(SINGLE_SHARD, tensors, {"format": "pt"})
    rng = np.random.default_rng(0)
    with (folder / SINGLE_SHARD).open("wb") as file:
        file.write(header)
        for tensor in placed.values():
            file.write(_random_values(tensor, rng).astype(DTYPES[tensor.dtype]).tobytes())


def _random_values(tensor: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Draw values for a tensor, such that quantizing the tensor loses nothing."""
    if tensor.dtype in ("I32", "I64") and len(tensor.shape) == 1:  # Sizes and multipliers, which must not be 0.
        return 1 + np.arange(tensor.columns) % 4
    if tensor.dtype in ("I32", "I64"):  # A table that routes each token to fixed experts.
        return (rng.integers(MAX_EXPERTS, size=(*tensor.shape[:-1], 1)) + np.arange(tensor.columns)) % MAX_EXPERTS
    if tensor.name.endswith(MXFP4_SUFFIX):  # Two FP4 codes a byte, for -2 and 1 as below.
        return np.asarray(rng.choice([0xC, 0x2, 0x2], (*tensor.shape, 2)) @ np.array([1, 16]))
    if tensor.dtype == "U8":  # MXFP4 scales of 2^-4.
        return np.full(tensor.shape, 127 - 4)
    if len(tensor.shape) < 2 or tensor.name.endswith("bias"):
        values = rng.uniform(0.25, 0.75, tensor.shape)  # Values near 0 or 1 would hide a mistake in a norm.
        return values if tensor.name.endswith("weight") else values - 0.5
    # Groups of -2 and 1 lie exactly on every grid of 4 or 8 bits. So the output must compute the same logits as the
    # source, and the check need not match output tensors to source tensors.
    # A patch convolution is scaled by all its inputs, or its outputs would drown the position embeddings.
    inputs = prod(tensor.shape[1:]) if len(tensor.shape) > 3 else tensor.columns
    step = np.float32(2.0 ** -round(log2(2 * inputs) / 2))
    return np.where(rng.integers(3, size=tensor.shape, dtype=np.uint8), step, -2 * step)


def write_tokenizer(folder: Path) -> None:
    """Write a tokenizer whose tokens are `<0>`, `<1>` and so on. GPTQModel and llama.cpp need a tokenizer."""
    options = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    # Shrinking never enlarges a vocabulary, so the embedding may have no rows beyond these tokens.
    vocabulary = {tokens_as_text([token]): token for token in range(FIRST_SPECIAL_TOKEN)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": text, **options} for text, token in vocabulary.items()],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": tokens_as_text([1]),
        "pad_token": tokens_as_text([2]),
    }
    (folder / "tokenizer.json").write_bytes(dump_object(tokenizer))
    (folder / "tokenizer_config.json").write_bytes(dump_object(settings))


def tokens_as_text(tokens: Iterable[int]) -> str:
    """Return the text that the tokenizer of `write_tokenizer` encodes as these tokens."""
    return "".join(f"<{token}>" for token in tokens)
