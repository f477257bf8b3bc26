"""Tiny checkpoints of Idefics3 and SmolVLM2, whose matrices lie on the 4-bit grid as those of `tiny_dense` do."""

import json
from pathlib import Path

from safetensors.torch import save_file

from support.tiny import _write_tokenizer
from support.tiny_dense import _TEXT, _TOWER, IMAGE, _random_tensors

CLASSES = {"idefics3": "Idefics3ForConditionalGeneration", "smolvlm": "SmolVLMForConditionalGeneration"}


def write_idefics(folder, kind="idefics3", outer=None, **settings):
    """Write a checkpoint and return its folder. `settings` change the text model's config, and `outer` the top."""
    config = {
        "architectures": [CLASSES[kind]],
        "model_type": kind,
        "dtype": "float32",
        "image_token_id": IMAGE,
        "text_config": _TEXT | {"model_type": "llama", "rope_theta": 1e5} | settings,
        "vision_config": _TOWER | {"image_size": 16},
    } | (outer or {})
    folder = Path(folder)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_tokenizer(folder, kind)
    save_file(_random_tensors(kind, config), folder / "model.safetensors", {"format": "pt"})
    return folder
