"""Tiny models that recite the alphabet, with a drafter that does the same only if it is converted rightly."""

import string
from pathlib import Path

import tokenizers
import torch

from support.tiny import edit_config, rewrite, write_tiny
from support.tiny_hybrids import CONFIGS, write_hybrid

QWEN_KINDS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
DEEPSEEK_KINDS = ("deepseek_v3", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa")
_QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "shared_head.norm": "norm",
}


def write_reciter(folder, kind, **settings):
    """Returns the folder. The drafter's layer is a copy of the model's last, which has full attention."""
    if kind in QWEN_KINDS:
        write_tiny(folder, kind, tied=False, linear_key_head_dim=64, **settings)
    elif kind == "glm4_moe":
        write_tiny(folder, kind, **settings)
    else:
        v3 = {"model_type": kind, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
        write_hybrid(folder, kind if kind in CONFIGS else "glm4_moe_lite", num_nextn_predict_layers=1, **v3 | settings)
        edit_config(folder, lambda config: config.update(tie_word_embeddings=False))
    tokenizer = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    letters = [tokenizer.token_to_id(letter) for letter in string.ascii_lowercase]
    rewrite(folder, lambda tensors: _make_reciter(tensors, letters, is_qwen=kind in QWEN_KINDS))
    return Path(folder)


def _make_reciter(tensors, letters, is_qwen):
    body = "model.language_model" if "model.language_model.norm.weight" in tensors else "model"
    count = 1 + max(int(name.split(".")[-3]) for name in tensors if name.startswith(body) and "input_layernorm" in name)
    count -= any(name.endswith("eh_proj.weight") for name in tensors)
    embedding, last = tensors[f"{body}.embed_tokens.weight"], f"{body}.layers.{count - 1}."
    layer = "mtp.layers.0." if is_qwen else f"{body}.layers.{count}."
    for name in [name for name in tensors if name.startswith(layer)]:
        del tensors[name]
    tensors |= {name.replace(last, layer): tensor.clone() for name, tensor in tensors.items() if name.startswith(last)}

    # The layers add little to a token's embedding, and the head maps that to the next letter.
    for name, tensor in tensors.items():
        if ".layers." in name and name.removesuffix(".weight").endswith(("o_proj", "out_proj", "down_proj")):
            tensor /= 128
    tensors["lm_head.weight"] = head = torch.zeros_like(embedding)
    head[letters[1:] + letters[:1]] = embedding[letters]

    # The projection undoes the signs of the embedding's norm. Without Qwen's shift of 1, a norm loses its signs.
    hidden, shift = embedding.shape[1], float(is_qwen)
    signs = torch.randint(2, (2, hidden), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    own = {
        "enorm": signs[0] / 32 - shift,
        "hnorm": signs[1] / 32 - shift,
        "eh_proj": torch.cat([signs[0].diag() * 32, signs[1].diag()], dim=1),
        "shared_head.norm": torch.full((hidden,), 1 / 32 - shift),
    }
    tensors[f"{body}.norm.weight"].fill_(1 - shift)
    for name, tensor in own.items():
        tensors[f"mtp.{_QWEN_NAMES[name]}.weight" if is_qwen else f"{layer}{name}.weight"] = tensor.to(embedding.dtype)
    if not is_qwen:
        tensors |= {f"{layer}embed_tokens.weight": embedding, f"{layer}shared_head.head.weight": head}
