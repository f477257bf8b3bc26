"""Lays out a drafter (multi-token prediction) as the `mtp-` file that all presets of a model share.

llama.cpp can also read a drafter from the model's own file. But then Ollama 0.24 cannot load that file, and for most
families neither can a llama.cpp that lacks the drafter. The drafter is rounded plainly, and never to a codebook.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.gguf_container import GgufFiles, GgufMetadata
from hubquant.errors import CannotRunError
from hubquant.formats.format import Companion, Format
from hubquant.formats.gguf.general_keys import identity_keys
from hubquant.model.binding import GgufBinding
from hubquant.model.entries import Part
from hubquant.model.inventory import Inventory
from hubquant.model.weights import DRAFTER, Weight
from hubquant.quants.scheme import Scheme

# llama.cpp finds the file by `mtp-`. The name holds no type, by which the Hub and Ollama would take it for a preset.
_STEM = f"{DRAFTER}-drafter"
# llama.cpp loads the file as a model of its own, so the file repeats these tensors of the main model.
_COPIED_FROM_MODEL = ("token_embd", "output_norm.weight", "output")
_MODEL_BITS = 4  # The drafter's bits are those that its family's rule chooses beside a model of this many bits.


def lay_out_drafter(inventory: Inventory, format: Format, file_types: Mapping[str, int]) -> Companion:
    """Return the drafter's file. Raise `CannotRunError` if llama.cpp could not run the drafter."""
    binding, checkpoint = cast(GgufBinding, inventory.binding), inventory.checkpoint
    own = binding.named(inventory.companions[Part.MTP], checkpoint, checkpoint)
    if len({weight.name for weight in own}) < len(own):
        raise CannotRunError("The drafter is left out, because llama.cpp runs only drafters of one layer.")
    copied = [_copy_for_drafter(weight) for weight in inventory.weights if weight.name in _COPIED_FROM_MODEL]
    family, family_keys = binding.family(checkpoint), binding.config(checkpoint, Part.MTP)
    layers = binding.config(checkpoint, Part.TEXT)["block_count"]
    family_keys |= {"vocab_size": copied[0].shape[0], "block_count": layers + 1, "nextn_predict_layers": 1}
    keys = {
        **identity_keys(family),
        **{f"{family}.{key}": value for key, value in family_keys.items()},
        "tokenizer.ggml.model": "none",  # A drafter sees only token ids, so a mended tokenizer never changes this file.
    }
    container = GgufFiles(_STEM, GgufMetadata.of(keys), binding.constants(checkpoint), file_types=file_types)
    (shard,) = container.lay_out(_place_weights(inventory, format, [*copied, *own]), sys.maxsize)
    return Companion(shard)


def _copy_for_drafter(weight: Weight) -> Weight:
    """Return a copy of one of the model's weights. Its id differs, because its bytes do."""
    id = f"{DRAFTER}.{weight.id}"
    return replace(
        weight, id=id, part=Part.MTP, module=weight.module and replace(weight.module, name=id, part=Part.MTP)
    )


def _place_weights(inventory: Inventory, format: Format, weights: Sequence[Weight]) -> list[PlacedWeight]:
    """Give each weight its type. What stays float is float32, so that no preset's dtype changes the file."""
    bits = inventory.architecture.own_bits([weight.module for weight in weights if weight.module], _MODEL_BITS)

    def scheme(weight: Weight) -> Scheme | None:
        if not weight.module or format.must_stay_float(inventory.binding, weight):
            return None
        wanted = bits[weight.module.name]
        if wanted > max(format.supported_bits):
            return None
        return format.nearest(weight, Scheme(wanted, format.group_size))[0]

    return [format.place(replace(weight, dtype="F32"), scheme(weight)) for weight in weights]
