"""Works out over how many GPUs a server can split a model with tensor parallelism.

Each GPU gets an equal share of the attention heads and of each matrix. A packed matrix must be cut between its groups.
"""

import re
from collections.abc import Iterator, Sequence

from hubquant.model.entries import Checkpoint, Part
from hubquant.model.weights import Weight
from hubquant.quants.scheme import FP8_BLOCK, GROUP_SIZES, Scheme, Schemes

_SPLITS = (8, 4, 2, 1)  # The usual machine has eight GPUs.
# These modules are divided by their inputs, and so by their groups. All others are divided by their outputs.
_SPLIT_BY_INPUT = (".o_proj", ".out_proj", ".down_proj", ".w2")
_ROW_MULTIPLE = 16  # 8-bit kernels need this many inputs, although a row has only one scale.
_HEAD_COUNT = re.compile(r"(.*_)?num_(.*_)?heads|n_groups")  # Mamba's groups of heads are divided too.


def largest_split(checkpoint: Checkpoint, weights: Sequence[Weight], schemes: Schemes) -> int:
    """Return the most GPUs, up to eight, that can share these weights. Every smaller power of two works too."""
    splits = (module_split(checkpoint, weight, schemes.get(weight.id)) for weight in _modules(weights))
    return min([_head_split(checkpoint), *splits])


def module_split(checkpoint: Checkpoint, weight: Weight, scheme: Scheme | None) -> int:
    """Return the most GPUs that can share one module."""
    if weight.name.endswith(_SPLIT_BY_INPUT):
        split = _split_in_multiples(weight.columns, max(scheme.group_size, _ROW_MULTIPLE) if scheme else 1)
        # vLLM refuses more GPUs than experts.
        return min(split, 1 << weight.shape[0].bit_length() - 1) if weight.expert_name else split
    # Each GPU gets the whole of latent attention's first projections, and of an indexer.
    if scheme != FP8_BLOCK or "_a_proj" in weight.name or ".indexer." in weight.name:
        return _SPLITS[0]
    split = _split_in_multiples(weight.shape[-2], scheme.group_size)
    is_copied_by_head = weight.name.endswith((".k_proj", ".v_proj")) and not weight.shape[-2] % scheme.group_size
    return _SPLITS[0] if is_copied_by_head and split == checkpoint.text_config.get("num_key_value_heads") else split


def splitting_group(checkpoint: Checkpoint, packable: Sequence[Weight], limit: int) -> int:
    """Return the largest group size, up to `limit`, among those that split the model furthest.

    Smaller groups cost bytes. So a model keeps `limit` if it has too few heads for eight GPUs anyway.
    """
    return _best_group(checkpoint, packable, limit)[1] if _head_split(checkpoint) == _SPLITS[0] else limit


def splitting_notes(runtime: str, checkpoint: Checkpoint, weights: Sequence[Weight], schemes: Schemes) -> Iterator[str]:
    """Yield a note with a remedy if the packed model splits over fewer GPUs than the float model.

    A model with too few heads for eight GPUs is seldom split far, so it gets the note only if it cannot be split.
    """
    split, in_float = largest_split(checkpoint, weights, schemes), largest_split(checkpoint, weights, {})
    if split == in_float or (split > 1 and in_float < _SPLITS[0]):
        return
    packed = [weight for weight in _modules(weights) if weight.id in schemes]
    weight = next(weight for weight in packed if module_split(checkpoint, weight, schemes[weight.id]) == split)
    scheme, remedy = schemes[weight.id], "For more GPUs, serve it with --pipeline-parallel-size"
    size, side = (weight.columns, "inputs") if weight.name.endswith(_SPLIT_BY_INPUT) else (weight.shape[-2], "outputs")
    best_split, best_group = _best_group(checkpoint, packed, GROUP_SIZES[-1])
    if scheme == FP8_BLOCK:
        remedy = "For more GPUs, convert with --preset fp8"
    elif not scheme.mode and best_split > split and not _keeps_source_groups(weight, scheme):
        remedy = f"For {best_split} GPUs, convert with --group-size {best_group}"
    yield (
        f"{runtime} cannot split this model over {2 * split} GPUs with --tensor-parallel-size, because each GPU's "
        f"share of the {size} {side} of {weight.label} is no multiple of {max(scheme.group_size, _ROW_MULTIPLE)}. "
        f"It may misread the scales without an error. {remedy}."
    )


def _keeps_source_groups(weight: Weight, scheme: Scheme) -> bool:
    """Whether the source has integers of these bits. A smaller `--group-size` does not change such a module."""
    source = weight.source_quantization
    return bool(source and source.integer_scales and source.bits == scheme.bits)


def _best_group(checkpoint: Checkpoint, packed: Sequence[Weight], limit: int) -> tuple[int, int]:
    """Return the largest split that integers allow, and the largest group size that allows it."""
    ids = [weight.id for weight in packed]
    sizes = (size for size in GROUP_SIZES if size <= limit)
    splits = ((largest_split(checkpoint, packed, dict.fromkeys(ids, Scheme(4, size))), size) for size in sizes)
    return max(splits, default=(1, limit))


def _modules(weights: Sequence[Weight]) -> Iterator[Weight]:
    return (weight for weight in weights if weight.module and weight.layer is not None and weight.part is Part.TEXT)


def _split_in_multiples(size: int, multiple: int) -> int:
    """Return the most GPUs that can share `size` so that each share is a multiple of `multiple`."""
    return next((split for split in _SPLITS if not size % (split * multiple)), 1)


def _head_split(checkpoint: Checkpoint) -> int:
    """Return the most GPUs that can share the heads. Key-value heads are copied if there are more GPUs than heads."""
    sections = (checkpoint.text_config, checkpoint.config.get("vision_config") or {})
    counts = [(key, count) for each in sections for key, count in each.items() if _HEAD_COUNT.fullmatch(key)]
    splits = (
        _split_in_multiples(count, 1)
        for key, count in counts
        if isinstance(count, int) and not (count in _SPLITS and "key_value" in key)
    )
    return min(splits, default=_SPLITS[0])
