"""Matches tensor names across the ways in which training wrappers, savers and loaders change them.

A "live" name is the name of a parameter in a loaded transformers model. Adapters use live names, which often differ
from the names in the base model's files.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

HEAD_TENSORS = ("lm_head.weight", "embed_out.weight")  # How the name of a head's tensor may end.
# torch.compile, activation checkpointing, FSDP and PEFT add these parts anywhere in a name.
_INNER_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_(checkpoint|fsdp|offload)_wrapped_module|_forward_module|base_layer)\."
)
# DistributedDataParallel, PEFT and TRL's value head put these parts in front.
_OUTER_WRAPPERS = re.compile(
    r"^((module|base_model\.model|pretrained_model)\.)+(?=(model|language_model|lm_head|mtp|vision_tower|multi_modal_projector)\.)"
)
_NESTED_TWICE = re.compile(r"(language_model\.){2,}")
_HEAD = "lm_head.weight"
# These modules only hold other modules. Which ones appear depends on the model's class and transformers' version.
_CONTAINERS = {"base_model", "model", "language_model", "text_model", "vision_model", "transformer", "backbone"}
_EMBEDDING = re.compile(r"(?:\w+\.)?(?:embed_tokens|wte|embeddings|word_embeddings|embed_in|embed)\.weight")
_SPELLINGS = [
    (re.compile(old), new)
    for old, new in (
        (r"\.(block_sparse_moe|feed_forward)\.", ".mlp."),
        (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
        (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
        (r"\.router\.(layer|linear)\.", ".router."),
        (r"\.switch_mlp\.(\w+)\.weight$", r".experts.\1"),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
        (r"_blocks$", ""),
    )
]


def is_wrapped(names: Collection[str]) -> bool:
    """Return whether `unwrapped` may change any of the names. This is quick even for 100,000 names."""
    text = " ".join(names)
    return any(word in text for word in ("_mod.", "module.", "base_", "pretrained_", "language_model.language_model."))


def unwrapped(name: str) -> str:
    """Remove from a tensor's name the parts that training wrappers added."""
    return _NESTED_TWICE.sub(r"\1", _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", name)))


def find_prefix_fix(names: Collection[str], embedding: str, is_tied: bool) -> Callable[[str], str] | None:
    """Return a function that renames a checkpoint's tensors so that its embedding is called `embedding`.

    Return None if the embedding already has that name, or if no known renaming gives it that name.
    """
    if embedding in names:
        return None
    for stored in names:
        if stored.endswith(f".{embedding}"):  # The model was saved as an attribute of something else.
            extra = stored.removesuffix(embedding)
            return lambda name: name.removeprefix(extra)
        if embedding.endswith(f".{stored}") and "." in stored and (is_tied or _HEAD in names):  # Saved as AutoModel.
            missing = embedding.removesuffix(stored)
            return lambda name: name if name == _HEAD else missing + name
    leaf = ".".join(embedding.split(".")[-2:])
    if is_tied and _HEAD in names and not any(name.endswith(leaf) for name in names):
        # For tied tensors, safetensors' `save_model` keeps only the name that sorts first, which is the head's.
        return lambda name: embedding if name == _HEAD else name
    return None


class TensorNameIndex:
    """Looks up a source's tensors by their live names."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_canonical_name: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_canonical_name[canonical_name(name)].append(name)

    def find(self, live_name: str) -> str | None:
        """Return the name of the source's tensor for a live name, or None unless exactly one tensor fits."""
        candidates = self._by_canonical_name.get(canonical_name(live_name), [])
        if live_name in candidates:
            return live_name
        return candidates[0] if len(candidates) == 1 else None


def canonical_name(name: str) -> str:
    """Return a form of the name that is equal for a stored tensor and its parameter in the live model."""
    name = ".".join(word for word in unwrapped(name).split(".") if word not in _CONTAINERS)
    for spelling, usual in _SPELLINGS:
        name = spelling.sub(usual, name)
    return name


def is_embedding(name: str) -> bool:
    """Return whether the name is that of a token embedding's weight."""
    return bool(_EMBEDDING.fullmatch(canonical_name(name)))


def layer_of(name: str) -> int | None:
    """Return the number of the decoder layer that a tensor belongs to, or None."""
    match = re.match(r"(?:layers|h)\.(\d{1,9})\.", canonical_name(name), re.ASCII)
    return int(match[1]) if match else None
