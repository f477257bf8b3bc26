"""Tiny random checkpoints with the tensor names, layout and config style of real releases.

Names and shapes come from transformers' model classes, so the fixtures owe nothing to the plugins that they test.
"""

import copy
import functools
import json
import re
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.tiny_configs import BOS, EOS, MULTIMODAL, PAD, SPECIAL_TOKENS, VISION, tiny_config

KINDS = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "granite",
    "granitemoe",
    "mixtral",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_5_moe-per-expert",
    "qwen3_5_moe_text",
    "qwen3_5_text",
)
# Their modules or loaders differ too much for the tests that run over all of KINDS.
OTHER_KINDS = ("gemma3_text", "gemma3", "phi3", "glm4_moe", "gpt_oss", "gpt_oss-mxfp4")
PER_EXPERT = ("mixtral", "qwen3_moe", "qwen3_next", "qwen3_5_moe-per-expert", "qwen3_5_moe_text", "glm4_moe")
INDEX = "model.safetensors.index.json"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# transformers renames these modules as it loads them; the files keep the older names.
RELEASE_NAMES = {
    "mixtral": {
        ".mlp.": ".block_sparse_moe.",
        ".gate_proj.": ".w1.",
        ".down_proj.": ".w2.",
        ".up_proj.": ".w3.",
    },
    "granitemoe": {
        ".experts.gate_up_proj": ".input_linear.weight",
        ".experts.down_proj": ".output_linear.weight",
        ".router.weight": ".router.layer.weight",
    },
    "gemma3": {
        "model.language_model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
        "model.vision_tower.": "vision_tower.vision_model.",
        "model.multi_modal_projector.": "multi_modal_projector.",
    },
}


def write_tiny(folder, kind, *, dtype="bfloat16", tied=None, shards=1, seed=0, **config_overrides):
    """Write a checkpoint and return its folder. For a multimodal kind, overrides go into `text_config`."""
    assert kind in KINDS + OTHER_KINDS, f"{kind!r} is not one of {KINDS + OTHER_KINDS}"
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = tiny_config(kind.partition("-")[0], dtype, tied, config_overrides)
    storage = {"quantization_config": {"quant_method": "mxfp4"}} if kind.endswith("-mxfp4") else {}
    _write_json(folder / "config.json", config | storage)
    _write_json(folder / "generation_config.json", {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD})
    _write_tokenizer(folder, config["model_type"])
    if config["model_type"] in MULTIMODAL:
        _write_processors(folder)
    _save(folder, _tensors(kind, config, getattr(torch, dtype), seed), shards, config["model_type"] in MULTIMODAL)
    return folder


def read_tensors(folder):
    """Every tensor of the folder's safetensors files, copied so that the files may be replaced."""
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def rewrite(folder, edit):
    """Let `edit` mutate the dict of tensors, and save it back as a single file."""
    tensors = read_tensors(folder)
    edit(tensors)
    # safetensors refuses views and aliases, which edits readily make.
    _save(Path(folder), {name: tensor.contiguous().clone() for name, tensor in tensors.items()})


def edit_config(folder, edit):
    path = Path(folder) / "config.json"
    config = json.loads(path.read_text())
    edit(config)
    _write_json(path, config)


def _tensors(kind, config, dtype, seed):
    tensors = _random_parameters(config, dtype, torch.Generator().manual_seed(seed))
    if kind in PER_EXPERT:
        tensors = _split_experts(tensors)
    if kind == "glm4_moe":
        tensors |= _extra_layer(tensors, config)
    if kind.endswith("-mxfp4"):
        tensors = _in_mxfp4(tensors)
    for old, new in RELEASE_NAMES.get(kind, {}).items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def _random_parameters(config, dtype, generator):
    shapes = _shapes(config)
    model_type = config["model_type"]
    has_mtp = model_type in ("qwen3_next", *MULTIMODAL)
    mtp_shapes = _mtp_shapes(shapes, config.get("text_config", config)["hidden_size"]) if has_mtp else {}
    centred = model_type.startswith(("qwen3_next", "qwen3_5", "gemma3"))

    def draw(name, shape):
        keeps_f32 = model_type in MULTIMODAL and name.endswith(("A_log", "linear_attn.norm.weight"))
        keeps_f32 |= name.endswith("e_score_correction_bias")
        return _random(name, shape, centred, generator).to(torch.float32 if keeps_f32 else dtype)

    main = {name: draw(name, shape) for name, shape in shapes.items()}
    return main | _split_experts({name: draw(name, shape) for name, shape in mtp_shapes.items()})


def _shapes(config):
    model_class = getattr(transformers, config["architectures"][0])
    with torch.device("meta"):
        model = model_class(model_class.config_class.from_dict(copy.deepcopy(config)))
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if config.get("tie_word_embeddings", True):
        del shapes["lm_head.weight"]
    return shapes


def _mtp_shapes(shapes, hidden):
    """transformers has no MTP head. It is one more full-attention layer, behind a projection and three norms."""
    layer = next((name.partition("self_attn.")[0] for name in shapes if ".self_attn." in name), None)
    assert layer, "no full-attention layer: lower full_attention_interval along with num_hidden_layers"
    mtp = {name.replace(layer, "mtp.layers.0."): shape for name, shape in shapes.items() if name.startswith(layer)}
    norms = {f"mtp.{name}.weight": (hidden,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    return mtp | norms | {"mtp.fc.weight": (hidden, 2 * hidden)}


def _extra_layer(tensors, config):
    """GLM's MTP layer, which transformers lacks: one more layer, with a projection and its own embedding and head."""
    count, hidden = config["num_hidden_layers"], config["hidden_size"]
    last, norm = f"model.layers.{count - 1}.", tensors["model.norm.weight"]
    layer = {name.removeprefix(last): tensor for name, tensor in tensors.items() if name.startswith(last)}
    layer |= {f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")}
    layer |= dict.fromkeys(("embed_tokens.weight", "shared_head.head.weight"), tensors["model.embed_tokens.weight"])
    layer["eh_proj.weight"] = norm.new_ones(hidden, 2 * hidden)
    return {f"model.layers.{count}.{name}": tensor.clone() for name, tensor in layer.items()}


def _in_mxfp4(tensors):
    """gpt-oss's experts as released: a row for each output, in blocks of 16 bytes with an exponent each."""
    from support.tiny_deepseek import encode

    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        codes, scales, _ = encode(tensors.pop(name).mT.contiguous().float().numpy(), 4, (1, 32), "F8_E8M0")
        tensors[f"{name}_blocks"] = codes.view(torch.uint8).unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = scales.view(torch.uint8)
    return tensors


def _random(name, shape, centred, generator):
    if len(shape) > 1:
        # Scaled so that every block moves the logits by about as much as the others.
        inputs = shape[-1] if len(shape) <= 3 else torch.Size(shape[1:]).numel()
        return torch.randn(shape, generator=generator) * inputs**-0.5
    # Non-zero multiples of 1/128, to which 1 can be added exactly in bfloat16.
    signs = torch.randint(2, shape, generator=generator) * 2 - 1
    values = torch.randint(1, 49, shape, generator=generator) * signs / 128
    if name.endswith("A_log"):
        return values - 2  # a slow decay, so that the delta net's state matters
    stored_minus_one = centred and not re.search(r"linear_attn\.norm|\.visual\.|\.vision_tower\.", name)
    return values + 1 if name.endswith(".weight") and not stored_minus_one else values


def _split_experts(tensors):
    split = {}
    for name, tensor in tensors.items():
        prefix, _, last = name.rpartition(".")
        if not prefix.endswith(".experts"):
            split[name] = tensor
            continue
        projections = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        for projection, stack in zip(projections, tensor.chunk(len(projections), dim=1), strict=True):
            split |= {f"{prefix}.{number}.{projection}.weight": expert.clone() for number, expert in enumerate(stack)}
    return split


def _save(folder, tensors, shards=1, qwen3_5_names=False):
    for stale in [*folder.glob("*.safetensors"), folder / INDEX]:
        stale.unlink(missing_ok=True)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    stem = "model.safetensors" if qwen3_5_names else "model"
    weight_map = {}
    for shard in range(shards):
        file = f"{stem}-{shard + 1:05d}-of-{shards:05d}.safetensors"
        # Dealt out like cards, because real releases also spread a layer over several shards.
        names = list(tensors)[shard::shards]
        save_file({name: tensors[name] for name in names}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    total_size = sum(tensor.nbytes for tensor in tensors.values())
    _write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})


@functools.cache
def _tokenizer_json():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    return tokenizer.to_str()


def _write_tokenizer(folder, model_type):
    (folder / "tokenizer.json").write_text(_tokenizer_json(), encoding="utf-8")
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "model_max_length": 4096,
        "chat_template": CHAT_TEMPLATE,
    }
    _write_json(folder / "tokenizer_config.json", config)
    if model_type.startswith("qwen3_5"):
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def _write_processors(folder):
    common = {
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128},
        "patch_size": VISION["patch_size"],
        "temporal_patch_size": VISION["temporal_patch_size"],
        "merge_size": VISION["spatial_merge_size"],
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    _write_json(folder / "preprocessor_config.json", common | {"image_processor_type": "Qwen2VLImageProcessorFast"})
    _write_json(folder / "video_preprocessor_config.json", common | {"video_processor_type": "Qwen3VLVideoProcessor"})


def _write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_off_the_grid(write, folder, kind):
    """Some fixtures have weights that rounding keeps exactly, so a comparison of their losses would prove nothing."""
    generator = torch.Generator().manual_seed(0)

    def scatter(tensors):
        for tensor in tensors.values():
            if tensor.ndim > 1 and tensor.is_floating_point():
                tensor *= torch.randn(tensor.shape, generator=generator)

    write(folder, kind)
    rewrite(folder, scatter)
