"""Builds the `Source` for a base with an adapter: its tensors, its vocabulary size, and whether its head is tied.

No weights are read here. `lora_merge.py` merges the rows when they are requested.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hubquant.checkpoints.adapters.adapter_config import AdapterConfig
from hubquant.checkpoints.adapters.lora_factors import AdapterMismatch, AdapterTensors, find_updates
from hubquant.checkpoints.config_sections import text_section
from hubquant.checkpoints.source import Source
from hubquant.checkpoints.tensor_names import HEAD_TENSORS, TensorNameIndex, canonical_name, is_embedding, layer_of
from hubquant.model.tensors import Adapted, SourceTensor, Tensor

_TIED = "tie_word_embeddings"
_LAYER_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
# If config.json has one of these keys, mlx-lm changes the weights on loading.
# An adapter that mlx-lm trained then does not fit the stored weights.
_REWRITTEN_BY_MLX = ("mlp_multipliers", "norm_head", "n_embd")
UNTIED_NOTE = "The adapter was trained with the head apart from the embedding, so the output unties them."


@dataclass(frozen=True)
class _Vocabulary:
    """The names of the embedding and the head. A tied head may have no tensor in the base."""

    embedding: str
    head: str
    is_tied: bool


def apply_adapter(base: Source, adapter: AdapterTensors, config: AdapterConfig) -> Source:
    """Return the base with the adapter's changes to its tensors and config. Raises AdapterMismatch."""
    if config.is_mlx and (key := next(filter(text_section(base.config).get, _REWRITTEN_BY_MLX), None)):
        raise AdapterMismatch(f"mlx-lm rescales or transposes the weights of such a model as it loads them (see {key})")
    tensors, vocabulary = dict(base.tensors), _find_vocabulary(base)
    if vocabulary and vocabulary.is_tied:
        tensors.setdefault(vocabulary.head, tensors[vocabulary.embedding])
    token_tables = (vocabulary.embedding, vocabulary.head) if vocabulary else ()
    names = TensorNameIndex([*tensors, *base.unreadable])

    def in_base(by_live_name: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Key the adapter's tensors by the names that they have in the base."""
        placed = {}
        for live_name, tensor in by_live_name.items():
            if not (name := names.find(live_name)):
                raise AdapterMismatch(f"{tensor.name} matches no tensor of the base")
            if name in tensors:
                placed[name] = tensor
        return placed

    trained, saved, token_rows = in_base(adapter.trained), in_base(adapter.saved), in_base(adapter.token_rows)
    if vocabulary and vocabulary.is_tied and (shared := next(filter(None, map(saved.get, token_tables)), None)):
        saved = dict.fromkeys(token_tables, shared) | saved
    changed: dict[str, Adapted] = {}

    def current(name: str) -> Adapted:
        """Return the tensor with the changes that have been recorded so far."""
        original = tensors[name]
        assert not isinstance(original, Adapted)
        return changed.get(name) or Adapted(name, original.dtype, original)

    for name, tensor in (saved | trained).items():
        shape = tensors[name].shape
        first_fixed_axis = int(name in token_tables)  # Training may have added rows for new tokens.
        if len(tensor.shape) != len(shape) or tensor.shape[first_fixed_axis:] != shape[first_fixed_axis:]:
            raise AdapterMismatch(f"{tensor.name} is {list(tensor.shape)}, and {name} is {list(shape)}")
        changed[name] = replace(current(name), stored=tensor)
    for name, rows in token_rows.items():
        changed[name] = _with_tokens(current(name), rows, config.token_ids(name.removesuffix(".weight")))
    shapes = {name: tensor.shape for name, tensor in (tensors | changed).items()}
    places: set[tuple[str, int, int]] = set()
    for name, update in find_updates(adapter.factors, config, names, shapes):
        if (place := (name, update.first_expert, update.first_row)) in places:
            raise AdapterMismatch(f"{update.a.name} is a second update of {name}")
        places.add(place)
        changed[name] = replace(current(name), updates=(*current(name).updates, update))
    if config.covers_all_layers:
        _check_depth(base, [name for name, tensor in changed.items() if tensor.updates])

    if not vocabulary or changed.keys().isdisjoint(token_tables):
        return replace(base, tensors={**base.tensors, **changed})
    trained_tables = {name for name in token_tables if name in trained or current(name).updates}
    return _with_vocabulary(
        base, changed, current(vocabulary.embedding), current(vocabulary.head), vocabulary, trained_tables, config
    )


def _with_vocabulary(
    base: Source,
    changed: Mapping[str, Adapted],
    embedding: Adapted,
    head: Adapted,
    vocabulary: _Vocabulary,
    trained_tables: set[str],
    config: AdapterConfig,
) -> Source:
    """Return the changed source with its vocabulary resized, and with its head untied if training untied it.

    `trained_tables` names the embedding, the head or both, if they have a trained copy or a LoRA update.
    """
    tensors: dict[str, SourceTensor] = {**base.tensors, **changed}
    settings: dict[str, Any] = {}
    notes = base.notes
    if vocabulary.is_tied:
        if head.name not in trained_tables and not head.token_rows:  # peft shares trainable tokens with a tied head.
            head = replace(head, token_ids=embedding.token_ids, token_rows=embedding.token_rows)
        if config.ensure_weight_tying and embedding.name in trained_tables:
            head = replace(embedding, name=head.name)
        elif trained_tables or head.token_ids != embedding.token_ids:
            settings[_TIED] = False
            notes = (*notes, UNTIED_NOTE)
        # Keep a tied head only if its entry differs from the embedding's. Planning then compares their values.
        tensors.pop(head.name, None)
        if _TIED in settings or replace(embedding, name=head.name) != head:
            tensors[head.name] = head
            settings.setdefault(_TIED, True)
    if embedding.rows != head.rows:
        raise AdapterMismatch(f"{embedding.name} would have {embedding.rows:,} rows, and {head.name} {head.rows:,}")
    if embedding.rows != base.tensors[embedding.name].rows:
        settings["vocab_size"] = embedding.rows
    return replace(base, tensors=tensors, config=_with_settings(base.config, settings), notes=notes)


def _find_vocabulary(base: Source) -> _Vocabulary | None:
    """Find the base's embedding and head. Return None if there is no embedding, or if the head is unreadable."""
    text = text_section(base.config)
    # Go by name, because a config may omit `vocab_size`. Other embeddings, such as a drafter's, have longer paths.
    tables = (name for name, tensor in base.tensors.items() if len(tensor.shape) == 2 and name.endswith(".weight"))
    named = filter(is_embedding, tables)
    embedding = min(named, key=lambda name: canonical_name(name).count("."), default=None)
    if not embedding:
        return None
    candidates = (name for name in (*base.tensors, *base.unreadable) if name.endswith(HEAD_TENSORS))
    if head := next((name for name in candidates if canonical_name(name) in HEAD_TENSORS), None):
        is_tied = bool(text.get(_TIED, base.config.get(_TIED)))
        return _Vocabulary(embedding, head, is_tied) if head in base.tensors else None
    outer, nested, _ = embedding.partition(".model.")
    return _Vocabulary(embedding, f"{outer}.{HEAD_TENSORS[0]}" if nested else HEAD_TENSORS[0], is_tied=True)


def _with_tokens(tensor: Adapted, rows: Tensor, ids: tuple[int, ...]) -> Adapted:
    """Return the tensor with the rows of the tokens `ids` replaced by trained rows."""
    if rows.shape != (len(ids), tensor.columns):
        raise AdapterMismatch(f"{rows.name} is {list(rows.shape)}, and its config implies {[len(ids), tensor.columns]}")
    if max(ids) >= tensor.rows:
        raise AdapterMismatch(f"it trains the token {max(ids):,}, and {tensor.name} has {tensor.rows:,} rows")
    return replace(tensor, token_ids=ids, token_rows=rows)


def _check_depth(base: Source, updated: Iterable[str]) -> None:
    """Raise AdapterMismatch if the updates stop before the base's last layer.

    Without this check, an adapter for a shallower model with the same hidden size would seem to fit.
    """

    def kind(name: str) -> str:
        return re.sub(r"\.\d+\.", ".", name)

    layers = {name: layer for name in updated if (layer := layer_of(name)) is not None}
    count = next(filter(None, map(text_section(base.config).get, _LAYER_COUNT_KEYS)), None)
    if not layers or not isinstance(count, int):
        return
    deepest, kinds = max(layers.values()), set(map(kind, layers))
    for name in base.tensors:
        if kind(name) in kinds and deepest < (layer_of(name) or 0) < count:
            raise AdapterMismatch(f"it ends at layer {deepest}, and has nothing for {name}")


def _with_settings(config: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with the settings applied, within `text_config` too if there is one."""
    text = text_section(config)
    if text is config:
        return {**config, **settings}
    outer = {key: value for key, value in settings.items() if key in config or key == _TIED}
    return {**config, **outer, "text_config": {**text, **settings}}
