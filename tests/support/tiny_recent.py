"""Tiny checkpoints of LFM3, GLM-5.3-Flash and Mistral Large 4, built and saved by transformers as in `tiny_hybrids`."""

import copy
import json
from pathlib import Path

import torch
import transformers

from hubquant.plugin_tools import loading
from support.tiny import _write_tokenizer, rewrite
from support.tiny_configs import IMAGE
from support.tiny_hybrids import _COMMON, _INDEXED, _values

_GLM_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
_PIXTRAL = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
CONFIGS = {
    "lfm3": {
        **{**_COMMON, "num_hidden_layers": 5, "head_dim": 64, "sliding_window": 8, "pad_token_id": 256},
        "model_type": "lfm3",
    },
    "glm5_next": {
        **{"model_type": "glm5_next", "image_token_id": IMAGE, "tie_word_embeddings": False},
        "vision_config": {**_GLM_TOWER, "out_hidden_size": 128, "projection_intermediate_size": 80},
        "text_config": {
            **{**_INDEXED, "qk_rope_head_dim": 0, "index_topk": 8, "index_kpool": 2, "pad_token_id": 256},
            **{"layer_types": ["linear_attention", "deepseek_sparse_attention"], "swiglu_limit": 2.0},
            **{"mlp_layer_types": ["dense", "sparse"], "num_nextn_predict_layers": 1},
            "linear_attn_config": {"num_heads": 4, "head_dim": 64, "gate_lower_bound": -3.0},
        },
    },
    "mistral_large4": {
        **{"model_type": "mistral_large4", "image_token_index": IMAGE},
        "vision_config": {**_PIXTRAL, "model_type": "pixtral", "patch_size": 4, "image_size": 32, "hidden_act": "silu"},
        "text_config": {
            **{key: value for key, value in _INDEXED.items() if key != "q_lora_rank"},
            **{"num_hidden_layers": 4, "kv_source_layers": [0, 0, 0, 3], "index_topk_pattern": "FSFF"},
        },
    },
}


def write_recent(folder, kind, **settings):
    """Write a checkpoint, and return transformers' model. The settings go into `text_config` if there is one."""
    folder, config = Path(folder), copy.deepcopy(CONFIGS[kind])
    config.get("text_config", config).update(settings)
    auto_class = loading.transformers_class(config)
    with loading.quiet_transformers():
        model = auto_class.from_config(transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(config)))
        generator = torch.Generator().manual_seed(0)
        for name, tensor in model.state_dict().items():
            tensor.copy_(_values(name, tensor.shape, generator))
        model.save_pretrained(folder)
    if kind == "glm5_next":
        rewrite(folder, lambda tensors: _add_mtp_layer(tensors, config["text_config"], generator))
    (folder / "config.json").write_text(json.dumps({"architectures": [type(model).__name__]} | config))
    _write_tokenizer(folder, kind)
    return model.eval()


def _add_mtp_layer(tensors, config, generator):
    """The drafter is a layer like the last, without hyper-connections, between a projection and three norms."""
    count, hidden = config["num_hidden_layers"], config["hidden_size"]
    last, drafter = (f"model.language_model.layers.{layer}." for layer in (count - 1, count))
    in_last = {name.removeprefix(last): tensor.shape for name, tensor in tensors.items() if name.startswith(last)}
    shapes = {name: shape for name, shape in in_last.items() if not name.startswith("hc_")}
    shapes |= {f"{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
    shapes["eh_proj.weight"] = (hidden, 2 * hidden)
    tensors |= {drafter + name: _values(name, shape, generator) for name, shape in shapes.items()}
