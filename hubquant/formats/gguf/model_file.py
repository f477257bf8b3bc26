"""Assembles the header of a model's own GGUF file. `drafter_file.py` and `mmproj.py` lay out its companions."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from hubquant.checkpoints.gguf_container import GgufFiles, GgufMetadata
from hubquant.errors import CannotRunError, InputError
from hubquant.formats.format import OutputNaming
from hubquant.formats.gguf.chat_record import chat_recorder, pre_tokenizer_of
from hubquant.formats.gguf.general_keys import general_keys, identity_keys, sampling_settings
from hubquant.formats.gguf.mixes import MIXES
from hubquant.formats.gguf.pooling import pooling_keys, pooling_notes
from hubquant.formats.gguf.reranking import ranking_keys
from hubquant.formats.gguf.tokenizer_keys import template_tokens, tokenizer_keys
from hubquant.model.binding import GgufBinding
from hubquant.model.entries import Part
from hubquant.model.inventory import Inventory


def model_container(inventory: Inventory, naming: OutputNaming, file_types: Mapping[str, int]) -> GgufFiles:
    """Return the container with the header's keys. Raise `CannotRunError` if llama.cpp could not run the model."""
    binding, checkpoint = cast(GgufBinding, inventory.binding), inventory.checkpoint
    try:
        family, family_keys = binding.family(checkpoint), binding.config(checkpoint, Part.TEXT)
        constants = binding.constants(checkpoint)
    except InputError as error:
        raise CannotRunError(str(error)) from None
    for id, values in inventory.in_header.items():
        family_keys[cast(str, binding.header_key(id))] = list(np.array(values).astype(np.ulonglong))

    files = inventory.side_files()
    tokenizer, notes = tokenizer_keys(files, checkpoint, inventory.embedding.shape[0], naming.model, binding)
    ranking, ranking_prompt = ranking_keys(inventory, files, tokenizer)
    family_keys, tokenizer = family_keys | pooling_keys(files) | ranking, tokenizer | ranking_prompt
    notes = (*notes, *pooling_notes(family_keys))

    sampling, ollama = sampling_settings(files), binding.in_ollama(checkpoint, pre_tokenizer_of(tokenizer))
    task = naming.source and naming.source.metadata.get("pipeline_tag")  # Only embedders and rerankers have one.
    generates_text = "pooling_type" not in family_keys and not task
    record_chat = chat_recorder(tokenizer, template_tokens(files), sampling, ollama) if generates_text else None

    parameters = sum(weight.size for weight in inventory.weights if weight.part is Part.TEXT)
    keys = {
        **identity_keys(family),
        **general_keys(naming.source, naming.card, parameters, sampling),
        **{f"{family}.{key}": value for key, value in {**family_keys, **ollama.keys}.items()},
        **tokenizer,
    }
    file_type = MIXES[naming.preset].file_type if naming.preset in MIXES else None
    stem = f"{naming.model}-{naming.label}"
    return GgufFiles(stem, GgufMetadata.of(keys), constants, file_type, file_types, notes, record_chat)
