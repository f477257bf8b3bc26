"""Translates between the entries of llama.cpp's importance matrix and the importances of a model's weights.

`weights` are always those of the model's GGUF inventory, which have llama.cpp's names and its order of columns.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from hubquant.errors import InputError
from hubquant.formats import arranging
from hubquant.formats.gguf.imatrix_file import Entry, ImatrixFile
from hubquant.model.entries import Part, Role
from hubquant.model.importances import Importance, Importances, usable_rows
from hubquant.model.weights import Piece, Weight
from hubquant.text import abbreviate, printable

_BLOCK = re.compile(r"blk\.(\d{1,9})\.")
_LOOKUP_ROLES = (Role.EMBEDDING, Role.TABLE)
# llama.cpp either does not quantize or does not run modules of these roles, so they need no entry.
_OPTIONAL_ROLES = (*_LOOKUP_ROLES, Role.ROUTER, Role.GATE, Role.INDEXER)
# llama.cpp's converter can join tensors that have the same input.
_JOINED = ((r"\.ffn_(gate|up)_exps\.", ".ffn_gate_up_exps."), (r"\.attn_[qkv]\.", ".attn_qkv."))
_MOST_TOKENS = 2.0**53
_REMEDY = "Give this model's own matrix, or leave --imatrix out."


def to_entries(weights: Sequence[Weight], importances: Importances) -> dict[str, Entry]:
    """Return an entry for each matrix that has inputs.

    llama-quantize stops at a missing entry or a NaN. So a matrix without usable sums gets a count of 0, which is
    llama.cpp's mark for an expert that no token reached, and makes it weight all columns equally.
    """
    entries: dict[str, Entry] = {}
    for weight in weights:
        if importance := importances.get(weight.id):
            sums, tokens = arranging.in_file_order(weight, importance.sums), importance.tokens
        elif weight.module and weight.role not in (*_LOOKUP_ROLES, Role.HEAD):
            sums, tokens = np.zeros((len(weight.pieces), weight.columns), np.float32), np.zeros(len(weight.pieces))
        else:
            continue
        is_usable = usable_rows(sums)
        entry = Entry(sums if is_usable.all() else np.where(is_usable[:, None], sums, 0), tokens * is_usable)
        entries |= dict.fromkeys(_tensor_names(weight), entry)
    return entries


def to_importances(weights: Sequence[Weight], matrix: ImatrixFile, file: str) -> dict[str, Importance]:
    """Return the importances by weight id, or refuse a matrix that was made for another model."""
    importances, missing = {}, []
    for weight in (weight for weight in weights if weight.module and weight.role is not Role.TABLE):
        names = _tensor_names(weight)
        names += [re.sub(parts, joined, names[0]) for parts, joined in _JOINED]
        if name := next((name for name in names if name in matrix.entries), None):
            entry = matrix.entries[name]
            if mismatch := _size_mismatch(weight, entry):
                raise InputError(f"{file} is the importance matrix of another model: {name} has {mismatch}. {_REMEDY}")
            importance = _as_importance(weight, entry, matrix.is_dat)
            if importance.tokens.any():
                importances[weight.id] = importance
        elif weight.layer is not None and weight.role not in _OPTIONAL_ROLES and not _is_per_head(weight):
            missing.append(names[0])
    if missing:
        raise InputError(
            f"{file} has no entry for {abbreviate(missing)}, so it is of another model or incomplete. {_REMEDY}"
        )
    if extra := list(_names_beyond_last_layer(weights, matrix.entries)):
        raise InputError(
            f"{file} is the importance matrix of a model with more layers: it has {printable(extra[0])}. {_REMEDY}"
        )
    return importances


def for_other_format(
    wanted: Sequence[Weight], weights: Sequence[Weight], importances: Importances
) -> dict[str, Importance]:
    """Return the importances of the `wanted` weights, which another format may fuse or split where GGUF does not.

    Matrices that read the same rows of the source have the same input.
    """
    by_id, by_tensor = {weight.id: weight for weight in weights}, defaultdict(list)
    for weight in weights:
        if weight.id in importances and not _is_per_head(weight):
            for number, piece in enumerate(weight.pieces):
                by_tensor[piece.tensor, weight.columns].append((piece, importances[weight.id], number))

    def overlapping(weight: Weight, wanted_piece: Piece) -> tuple[Importance, int] | None:
        for piece, importance, number in by_tensor.get((wanted_piece.tensor, weight.columns), ()):
            if piece.start < wanted_piece.stop and wanted_piece.start < piece.stop:
                return importance, number
        return None

    found = {}
    for weight in (weight for weight in wanted if weight.module and weight.part is Part.TEXT):
        if (same := by_id.get(weight.id)) and (len(same.pieces), same.columns) == (len(weight.pieces), weight.columns):
            if importance := importances.get(weight.id):
                found[weight.id] = Importance(weight.pieces, importance.sums, importance.tokens)
            continue
        rows = [row for piece in weight.pieces if (row := overlapping(weight, piece))]
        if len(rows) == len(weight.pieces):
            sums, tokens = zip(*((each.sums[number], each.tokens[number]) for each, number in rows), strict=True)
            found[weight.id] = Importance(weight.pieces, np.stack(sums), np.array(tokens))
    return found


def _tensor_names(weight: Weight) -> list[str]:
    return [tensor.name for tensor in arranging.stored_tensors(weight, "F32")]


def _is_per_head(weight: Weight) -> bool:
    """Whether the weight has a matrix for each attention head, like `attn_k_b`. Older files have no such entry."""
    return len(weight.pieces) > 1 and weight.role is not Role.ROUTED_EXPERT


def _size_mismatch(weight: Weight, entry: Entry) -> str | None:
    """Describe how the entry's size differs from what the weight needs, or return None if it fits."""
    matrices, counts, values = len(weight.pieces), entry.counts.size, entry.sums.size
    if values == matrices * weight.columns and counts in (1, matrices):
        return None
    if counts > 1 and counts != matrices:
        return f"{counts:,} experts, and this model has {matrices:,}"
    expected = f"{matrices:,} × {weight.columns:,}" if matrices > 1 else f"{weight.columns:,}"
    return f"{values:,} values, and this model needs {expected}"


def _as_importance(weight: Weight, entry: Entry, is_dat: bool) -> Importance:
    sums: np.ndarray = entry.sums.reshape(len(weight.pieces), weight.columns)
    counts = np.clip(np.nan_to_num(entry.counts), 0, _MOST_TOKENS).round().astype(np.int64)
    tokens = np.broadcast_to(counts, len(sums))
    if is_dat:  # That layout has means of 1 for an expert that no token reached.
        tokens = np.where((sums == np.float32(tokens[0])).all(axis=1), 0, tokens)
    if not tokens.all():
        sums = np.where(tokens[:, None] > 0, sums, np.float32(0))
    return Importance(weight.pieces, arranging.in_source_order(weight, sums), np.array(tokens))


def _names_beyond_last_layer(weights: Sequence[Weight], names: Collection[str]) -> Iterator[str]:
    """Yield the names in blocks that the model lacks. A drafter's block, which follows the last layer, is left out."""

    def block(name: str) -> int:
        return int(match[1]) if (match := _BLOCK.match(name)) else 0

    last, drafters = max(block(weight.name) for weight in weights), {block(n) for n in names if ".nextn." in n}
    return (name for name in names if block(name) > last and block(name) not in drafters)
