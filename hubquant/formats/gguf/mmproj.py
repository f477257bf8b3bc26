"""Lays out a vision tower as llama.cpp's projector, the `mmproj` file that all presets of a model share.

The tower is never rounded. So its file is the same whatever the preset is.
"""

import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.gguf_container import GgufFiles, GgufMetadata
from hubquant.errors import CannotRunError, InputError
from hubquant.formats import arranging
from hubquant.formats.format import Companion
from hubquant.formats.gguf.general_keys import identity_keys
from hubquant.formats.gguf.tokenizer_reading import read_vocabulary
from hubquant.json_text import read_object
from hubquant.model.binding import GgufBinding
from hubquant.model.configs import with_config_errors
from hubquant.model.dtypes import FLOATS
from hubquant.model.entries import Part
from hubquant.model.inventory import Inventory
from hubquant.model.projector import Projector, ProjectorTensor
from hubquant.model.weights import Arrangement, Weight
from hubquant.text import matches

_ACTIVATION_KEYS = {
    **dict.fromkeys(("gelu", "gelu_new", "gelu_pytorch_tanh"), "clip.use_gelu"),
    **dict.fromkeys(("silu", "swish"), "clip.use_silu"),
}
_CHANNELS = 3
_LARGEST = 1e6  # A mean or a deviation is at most about 255.


def lay_out_projector(inventory: Inventory, file_types: Mapping[str, int]) -> Companion:
    """Return the tower's file. Raise `CannotRunError` if llama.cpp could not run the tower as the source does."""
    tower = inventory.companions[Part.VISION]
    processor = _image_processor(inventory.side_files("*processor_config.json"))
    projector = with_config_errors(lambda: _projector(inventory, processor))
    dropped = {
        note: ids
        for glob, note in projector.left_out.items()
        if (ids := tuple(weight.id for weight in tower if matches(weight.id, glob)))
    }
    tower = tuple(weight for weight in tower if not matches(weight.id, *projector.left_out))
    dtype = _source_dtype(inventory, tower)
    weights = [_as_stored(weight, _tensor_for(weight.id, projector), dtype) for weight in tower]
    weights += [_token_row(inventory, name, token) for name, token in projector.token_rows.items()]
    vision_keys = {**normalization_keys(processor, projector), **projector.keys}
    keys = {
        **identity_keys("clip", "mmproj"),
        "clip.has_vision_encoder": True,
        projector.type_key: projector.type,
        _ACTIVATION_KEYS[projector.activation]: True,
        "clip.vision.projection_dim": inventory.embedding.columns,
        **{f"clip.vision.{key}": value for key, value in vision_keys.items()},
    }
    container = GgufFiles(f"mmproj-{dtype}", GgufMetadata.of(keys), file_types=dict.fromkeys(FLOATS, file_types[dtype]))
    contents = [PlacedWeight(weight, None, arranging.stored_tensors(weight, weight.dtype)) for weight in weights]
    (shard,) = container.lay_out(contents, sys.maxsize)  # llama.cpp cannot load a projector that is split.
    return Companion(shard, (*dropped, *projector.notes), tuple(name for names in dropped.values() for name in names))


def _projector(inventory: Inventory, processor: Mapping[str, Any]) -> Projector:
    try:
        projector = cast(GgufBinding, inventory.binding).projector(inventory.checkpoint, processor)
    except InputError as error:
        raise CannotRunError(str(error)) from None
    if not projector:
        raise CannotRunError("llama.cpp has no projector for it.")
    if projector.activation not in _ACTIVATION_KEYS:
        raise CannotRunError(f"llama.cpp has no projector with its activation, {projector.activation}.")
    return projector


def _image_processor(files: Mapping[str, bytes]) -> dict[str, Any]:
    """Return the settings of the source's image processor. transformers 5 nests them in the processor's config."""
    nested = read_object(files, "processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else read_object(files, "preprocessor_config.json")


def normalization_keys(processor: Mapping[str, Any], projector: Projector) -> dict[str, Sequence[float]]:
    """Return the keys for the mean and the standard deviation of each colour."""
    if processor.get("do_normalize") is False:
        return {"image_mean": [0.0] * _CHANNELS, "image_std": [1.0] * _CHANNELS}
    keys: dict[str, Sequence[float]] = {}
    for key, default in (("image_mean", projector.image_mean), ("image_std", projector.image_std)):
        stated = list(default) if processor.get(key) is None else processor[key]
        values = stated if isinstance(stated, list) else [stated] * _CHANNELS
        is_valid = all(type(value) in (int, float) and abs(value) < _LARGEST for value in values)
        if len(values) != _CHANNELS or not is_valid or (key == "image_std" and min(values) < 1 / _LARGEST):
            raise InputError(
                f"The image processor's config has {stated!r:.80} for {key}, which must be a number for each colour. "
                "Restore that file from the model's repo, or give --drop vision."
            )
        keys[key] = [float(value) for value in values]
    return keys


def _source_dtype(inventory: Inventory, tower: Sequence[Weight]) -> str:
    """Return the dtype in which the source has most of the tower. A quantized tower is decoded to bfloat16."""
    sizes: Counter[str] = Counter()
    for weight in tower:
        dtype = inventory.tensors[weight.pieces[0].tensor].dtype
        sizes[dtype if dtype in FLOATS else "BF16"] += weight.size
    return max(FLOATS, key=sizes.__getitem__)


def _tensor_for(name: str, projector: Projector) -> ProjectorTensor:
    """Find an entry's tensor by the longest ending of the entry's name. Failing that, leave out the last word."""
    stem, dot, last_word = name.rpartition(".")
    for words, suffix in ((name.split("."), ""), (stem.split("."), dot + last_word)):
        for first in range(len(words)):
            if found := projector.names.get(".".join(words[first:])):
                tensor = ProjectorTensor(found) if isinstance(found, str) else found
                return replace(tensor, name=tensor.name + suffix)
    raise CannotRunError(f"llama.cpp's projector has no place for {name}.")


def _as_stored(weight: Weight, tensor: ProjectorTensor, matrix_dtype: str) -> Weight:
    """Return the weight with the name, shape and dtype that it has in the file."""
    shape = tensor.shape or weight.shape or (1,)  # GGUF has no scalars.
    shape = tuple(shape[axis] for axis in tensor.axes) or shape
    arrangement = Arrangement(rows=tensor.rows)
    if tensor.parts:
        rows = math.prod(shape[1:-1])
        arrangement = replace(arrangement, parts=tuple((part, rows) for part in tensor.parts), shape=shape[1:])
    # llama.cpp adds, interpolates and convolves only float32.
    is_matrix = len(shape) == 2 and not tensor.is_float32 and not tensor.name.startswith("v.position_embd")
    dtype = matrix_dtype if is_matrix else "F32"
    reshaped = replace(weight, shape=shape, shift=tensor.shift, axes=tensor.axes, arrangement=arrangement)
    return replace(reshaped, name=tensor.name, dtype=dtype, module=None)


def _token_row(inventory: Inventory, name: str, token: str) -> Weight:
    """Return the text embedding's row for a token, as a tensor of its own."""
    embedding = inventory.embedding
    ids = read_vocabulary(inventory.side_files(), inventory.checkpoint).ids_below(embedding.shape[0])
    if token not in ids:
        raise CannotRunError(f"llama.cpp's projector needs the token {token}, which the tokenizer lacks.")
    piece = embedding.source_rows(ids[token], ids[token] + 1)
    return Weight(name, name, Part.VISION, (embedding.columns,), "F32", (piece,))
