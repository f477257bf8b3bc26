"""Qwen4 checkpoints, tiny and at real size. transformers gives the names and shapes, except for the drafter's.

As in `tiny_hybrids`, every matrix of a tiny checkpoint lies exactly on the 4-bit grids.
"""

import copy
import json
import re
from pathlib import Path

import torch
import transformers

from hubquant.plugin_tools import loading
from support.tiny import _write_processors, _write_tokenizer, rewrite
from support.tiny_configs import COMMON, EOS, IMAGE, QWEN3_5, VIDEO, VISION, VISION_END, VISION_START
from support.tiny_hybrids import _values

_TEXT = COMMON | {
    **{"num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"]},
    **{"linear_key_head_dim": 32, "linear_num_key_heads": 2, "linear_value_head_dim": 32, "linear_num_value_heads": 4},
    **{"head_dim": 64, "linear_conv_kernel_dim": 4, "rope_parameters": QWEN3_5["rope_parameters"]},
    **{"hc_count": 2, "hc_lowrank": 64, "output_gate_type": "sigmoid", "mtp_num_hidden_layers": 1},
    # The tests' texts are longer than the budget. With fewer heads, blocks would tie at a score of 0.
    **{"indexer_n_heads": 15, "indexer_kv_heads": 1, "indexer_head_dim": 32},
    **{"indexer_budget": 8, "indexer_compress_ratio": 2},
}
_MOE = {
    **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 192},
    # With over ten shards, the order of their names is not that of their rows.
    **{"ple_layer_ids": [2], "heads_per_ngram": 2, "ngram_vocab_size_base": 200, "split_ngram_parts": 16},
}
# Qwen3.8-Flash-Next, from public copies of its config.json.
FLASH_NEXT = {
    **{"hidden_size": 2560, "num_hidden_layers": 48, "num_attention_heads": 24, "linear_num_value_heads": 48},
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128},
    **{"indexer_budget": 2048, "indexer_compress_ratio": 4, "output_gate_type": "sigmoid"},
    **{"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640, "split_ngram_parts": 128},
    **{"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}},
}


def write_qwen4(folder, kind, **settings):
    """Write a checkpoint with a drafter, and return transformers' model. A kind without `_text` has a tower."""
    folder, family = Path(folder), kind.removesuffix("_text")
    config = _TEXT | ({"intermediate_size": 192} if family == "qwen4" else _MOE) | settings
    config |= {"model_type": f"{family}_text"}
    if kind == family:
        ids = {"image": IMAGE, "video": VIDEO, "vision_start": VISION_START, "vision_end": VISION_END}
        tower = VISION | {"out_hidden_size": config["hidden_size"], "model_type": kind}
        config = {"model_type": kind, "text_config": config, "vision_config": tower, "tie_word_embeddings": False}
        config |= {f"{name}_token_id": id for name, id in ids.items()}
    model, generator = _model(config), torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():
        tensor.data.copy_(_values(name, tensor.shape, generator))
    with loading.quiet_transformers():
        model.save_pretrained(folder)
    drafter = {name: _values(name, shape, generator) for name, shape in _drafter_shapes(model).items()}
    rewrite(folder, lambda tensors: tensors.update(drafter))
    (folder / "config.json").write_text(json.dumps({"architectures": [type(model).__name__]} | config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [VISION_END, EOS]}))
    _write_tokenizer(folder, kind)
    if kind == family:
        _write_processors(folder)
    return model.eval()


def real_size(kind, **settings):
    """The config and the table for `write_sparse`: transformers' default config, with an n-gram table and a drafter."""
    text = {"ple_layer_ids": [2], "eos_token_id": 248044, "mtp_num_hidden_layers": 1} | settings
    with torch.device("meta"):
        tower = {"out_hidden_size": text.get("hidden_size", 2048)}
        model = _model({"model_type": kind, "text_config": text, "vision_config": tower})
    table, parts = {}, model.config.text_config.split_ngram_parts
    for name, tensor in model.state_dict().items():
        if name.endswith("ngram_embedding.weight"):
            shards = enumerate(tensor.chunk(parts))
            table |= {name.replace(".weight", f".shard_{n}.weight"): ("BF16", (*rows.shape,)) for n, rows in shards}
        else:
            table[name] = ("BF16" if tensor.is_floating_point() else "I64", (*tensor.shape,))
    table |= {name: ("BF16", shape) for name, shape in _drafter_shapes(model).items()}
    return json.loads(model.config.to_json_string(use_diff=False)), table


def _model(config):
    with loading.quiet_transformers():
        settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
        sees = "text_config" in config
        auto_class = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        return auto_class.from_config(settings)


def _drafter_shapes(model):
    """The drafter is one more layer like the last, with a mixer of its own, behind two projections and their norms."""
    text = model.config.get_text_config()
    copied = rf".*(?:layers\.{text.num_hidden_layers - 1}\.(.*)|(hyper_connection_mixer.*))"
    shapes = {
        f"mtp.{match[2] or f'layers.0.{match[1]}'}": (*tensor.shape,)
        for name, tensor in model.state_dict().items()
        if (match := re.fullmatch(copied, name))
    }
    for name, width in (("embedding", text.hidden_size), ("hidden", text.hc_count * text.hidden_size)):
        shapes |= {f"mtp.pre_fc_norm_{name}.weight": (width,), f"mtp.fc_{name}.weight": (text.hidden_size,) * 2}
    return shapes
