"""Mends a source before its inventory is taken: the head of an embedding model, and the prefixes of names."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hubquant.checkpoints.source import Source
from hubquant.checkpoints.source_card import read_origin
from hubquant.checkpoints.tensor_names import HEAD_TENSORS, find_prefix_fix, is_wrapped, unwrapped
from hubquant.model.binding import Binding
from hubquant.model.configs import with_config_errors
from hubquant.model.entries import DEFAULT_FORMAT, Linear, Part, Role, is_in_tower
from hubquant.planning.take_inventory import checkpoint_of
from hubquant.text import matches

_TIED = "tie_word_embeddings"
_HEADLESS_NOTE = (
    "This embedding model has no head, so the output's config ties one to the embedding. Its logits mean nothing."
)


def with_tied_head(source: Source) -> Source:
    """Tie a head to the embedding if the source is an embedding model without a head.

    Such models are often saved without the head that every loader of their family builds.
    """
    is_tied = any(section.get(_TIED) for section in (source.config, *_nested_text_config(source.config).values()))
    has_head = any(name.endswith(HEAD_TENSORS) for name in (*source.tensors, *source.unreadable))
    if is_tied or has_head or not read_origin(source.store).is_embedding_model:
        return source
    return replace(source, config=tied_config(source.config), notes=(*source.notes, _HEADLESS_NOTE))


def tied_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with its head tied to its embedding, both at the top and in any `text_config`."""
    nested = {key: {**section, _TIED: True} for key, section in _nested_text_config(config).items()}
    return {**config, _TIED: True, **nested}


def _nested_text_config(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {"text_config": config["text_config"]} if isinstance(config.get("text_config"), dict) else {}


def without_dropped_tower(source: Source, format: str, drop: Sequence[str]) -> Source:
    """Return the source from which to derive a family. In MLX, a dropped tower must not decide the runtime."""
    if format != DEFAULT_FORMAT or Part.VISION not in drop:
        return source
    return replace(source, tensors={name: tensor for name, tensor in source.tensors.items() if not is_in_tower(name)})


def with_expected_names(source: Source, bindings: Mapping[str, Binding], format: str, drop: Sequence[str]) -> Source:
    """Rename the source's tensors if a training wrapper or a save function has added or removed a prefix.

    `bindings` are the bindings of the source's architecture, by format.
    """

    def renamed(rename: Callable[[str], str]) -> Source:
        """Rename the tensors, except those that a --drop glob would then no longer match."""
        return source.renamed(
            lambda name: name if _is_dropped_only_as_stored(name, rename(name), drop) else rename(name)
        )

    if is_wrapped(source.tensors):
        source = renamed(unwrapped)
    checkpoint = checkpoint_of(source, format)
    first_entry = with_config_errors(lambda: next(iter(bindings[format].architecture.text(checkpoint)), None))
    if not isinstance(first_entry, Linear) or first_entry.role is not Role.EMBEDDING or first_entry.stored:
        return source
    is_tied = any(config.get(_TIED) for config in (checkpoint.config, checkpoint.text_config))
    layouts = [binding for binding in bindings.values() if binding.source_layout]
    is_converted = with_config_errors(
        lambda: any(f"{layout.name(checkpoint, first_entry.name)}.weight" in checkpoint.tensors for layout in layouts)
    )
    rename = None if is_converted else find_prefix_fix(checkpoint.tensors, f"{first_entry.name}.weight", is_tied)
    if not rename:
        return source
    # Servers choose the model's class by this key, and a base model's class has no head.
    if isinstance(classes := source.config.get("architectures"), list):
        classes = [re.sub("Model$", "ForCausalLM", str(name)) for name in classes]
        source = replace(source, config={**source.config, "architectures": classes})
    return renamed(rename)


def _is_dropped_only_as_stored(name: str, new_name: str, globs: Sequence[str]) -> bool:
    return any(matches(name, glob) and not matches(new_name, glob) for glob in globs)
