"""A tiny checkpoint of any model type, as transformers saves it, with the older RoPE keys that releases have."""

import copy
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import msgspec
import torch
import transformers
from transformers.models.auto import modeling_auto as auto

import hubquant
from hubquant.model.entries import is_in_tower
from hubquant.pipeline import preparing
from hubquant.plugin_tools import loading
from hubquant.plugin_tools.comparing import MLX_TOLERANCE, logit_distance
from hubquant.plugin_tools.deriving import lookup, worker
from hubquant.plugin_tools.deriving.from_mlx import is_in_mlx
from hubquant.plugin_tools.deriving.from_mlx_vlm import is_in_mlx_vlm
from hubquant.plugin_tools.deriving.images import ImagePrompt, exact_gelu, image_distance, image_prompt
from hubquant.plugin_tools.loading import run_as_generation, transformers_class
from hubquant.plugin_tools.outcomes import NotChecked, summarize
from hubquant.plugin_tools.random_checkpoint import write_tokenizer
from hubquant.plugin_tools.shrinking import TOKENS, shrink_with_towers
from hubquant.registry import load_plugins
from support.tiny import edit_config

LAYERS = 4
MOST_WEIGHTS = 60_000_000
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
# For the types whose defaults give no model that runs, or one unlike the releases.
_YARN = {"rope_type": "yarn", "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 0.707, "mscale_all_dim": 0.707, "rope_theta": 10000.0}
_ROUTED = {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
_DEEPSEEK = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1, "first_k_dense_replace": 1}
_HEADS = {"head_dim": 32, "rope_scaling": None}
_LFM = {"layer_types": ["conv", "conv", "full_attention", "conv"]}


def _mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": list(sections), **more}}


_GLM4V = _mrope(2, 3, 3, partial_rotary_factor=0.5) | {"eos_token_id": 1}
SETTINGS = {
    "apertus": {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 10000.0}},
    "deepseek_v2": {**_ROUTED, "rope_parameters": _YARN, "topk_method": "greedy", "first_k_dense_replace": 1},
    "dots1": {**_ROUTED, "n_routed_experts": 4, "n_shared_experts": 1},
    "exaone4": {**_HEADS, "sliding_window_pattern": "LLLG"},
    "exaone_moe": {**_HEADS, "is_moe_layer": [False, True, True, True]},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 32, "mamba_d_state": 32, "head_dim": 32},
    "flint": {"no_rope_layer_indices": [0, 1, 2]},
    "glm4": {"partial_rotary_factor": 0.5},
    "glm4_moe_lite": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "glm4v": _GLM4V,
    "glm4v_moe": {**_GLM4V, **_ROUTED, "head_dim": 32, "use_qk_norm": False},
    "glm_moe_dsa": {**_DEEPSEEK, "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "glm_ocr": _mrope(4, 6, 6) | {"head_dim": 32},
    "gpt2": {"n_ctx": 1024},
    "gpt_bigcode": {"n_inner": 256},
    "gpt_neox": {"intermediate_size": 512, "rotary_emb_base": 10000, "rotary_pct": 0.25},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_vl": _mrope(4, 4, 4, 4) | {"head_dim": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {**_LFM, "block_dim": 128},
    "lfm2_moe": _LFM,
    "lfm2_vl": {**_LFM, "full_attn_idxs": [2], "block_dim": 128},
    "llama4": _HEADS,
    "mamba2": {"hidden_size": 128, "head_dim": 64, "intermediate_size": 256},
    "minimax_m2": {"shared_intermediate_size": 0, "rotary_dim": 64},
    "minimax_m3_vl": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
        "layer_types": ["full_attention", *["minimax_m3_sparse"] * 3],
    },
    "mistral_large4": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "nemotron": {"num_key_value_heads": 2, "head_dim": 32},
    "olmo3": {"rope_theta": 500000.0},
    "paddleocr_vl": _mrope(8, 12, 12),
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen2_5_vl": _mrope(4, 6, 6),
    "qwen2_vl": _mrope(4, 6, 6),
    "qwen3_vl": {"tie_word_embeddings": False},
    "qwen3_vl_moe": {"num_experts": 4, "norm_topk_prob": True},
    "qwen4_exp": {
        **_mrope(4, 6, 6, partial_rotary_factor=0.5),
        "head_dim": 64,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 64,
        "output_gate_type": "sigmoid",
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
    "recurrent_gemma": {"lru_width": 128, "num_key_value_heads": 1},
    "solar_open": {"intermediate_size": 64, "first_k_dense_replace": 0, "partial_rotary_factor": 1.0},
    "stablelm": {"partial_rotary_factor": 0.25},
    "step3p7": {"sliding_window": 512, "use_head_wise_attn_gate": True},
}

# The same for what lies outside `text_config`. These are applied before shrinking.
TOWERS = {
    "aya_vision": {
        "alignment_intermediate_size": 8192,
        "vision_config": {"num_attention_heads": 16, "image_size": 364},
    },
    "cohere_compass": {"vision_config": {"deepstack_visual_indexes": [0, 1, 2]}},
    "gemma3": {"mm_tokens_per_image": 16, "vision_config": {"vision_use_head": False}},
    "gemma4": {"vision_config": {"model_type": "gemma4_vision"}},
    "gemma4_unified": {"vision_config": {"model_type": "gemma4_unified_vision"}},
    "granite_docling": {"vision_config": {"deepstack_visual_indexes": [0, 1, 2]}},
    "llama4": {"vision_config": {"hidden_size": 1408, "vision_output_dim": 4096, "vision_feature_layer": -1}},
    "llava_next": {"image_grid_pinpoints": [[336, 672]]},
    "minicpm_ocr": {"image_token_id": 9, "insert_layer_id": 1, "vision_config": {"insert_layer_id": 1}},
    "minicpmv4_6": {"image_token_id": 9, "insert_layer_id": 1, "vision_config": {"insert_layer_id": 1}},
    "minicpmv4_7": {"image_token_id": 9, "insert_layer_id": 1, "vision_config": {"insert_layer_id": 1}},
    "mistral3": {"tie_word_embeddings": False, "vision_config": {"hidden_act": "silu"}},
    "mllama": {
        "vision_config": {"intermediate_layers_indices": [1, 2], "vision_output_dim": 3840, "num_global_layers": 2}
    },
    "molmo2": {"adapter_config": {"vision_feature_layer": [3, 1]}},
    "molmo3": {"adapter_config": {"vision_feature_layer": [3, 1]}},
    "nemotron_h_omni": {"image_token_id": 9},
    "paddleocr_vl": {"tie_word_embeddings": False, "text_config": {"tie_word_embeddings": False}},
    "qwen2_5_vl": {"vision_config": {"fullatt_block_indexes": [3]}},
    "qwen2_vl": {"vision_config": {"hidden_size": 8192}},
    "qwen3_vl": {"vision_config": {"deepstack_visual_indexes": [0, 1, 2]}},
    "qwen3_vl_moe": {"vision_config": {"deepstack_visual_indexes": [0, 1, 2]}},
}


def write_family(folder, model_type, dtype=torch.float32, **settings):
    """Its matrices lie exactly on the 4-bit grid, so a right conversion changes no logit."""
    config = shrink_with_towers(_shallow(_default_config(model_type)))
    settings = SETTINGS.get(model_type, {}) | settings
    (config.get("text_config") or config).update(copy.deepcopy(settings))
    model_class, read = transformers_class(config), transformers.AutoConfig.for_model(**config)
    with torch.device("meta"):
        model = model_class.from_config(read)
    assert (size := model.num_parameters()) < MOST_WEIGHTS, f"it still has {size:,} weights"
    model = model_class.from_config(read)
    rng = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if parameter.ndim < 2:
            values = 0.25 + torch.rand(parameter.shape, generator=rng) / 2
            parameter.data = values if name.endswith("weight") else values - 0.5
        else:
            inputs = parameter[0].numel() if parameter.ndim > 3 else parameter.shape[-1]
            step = 2.0 ** -round(torch.tensor(2.0 * inputs).log2().item() / 2)
            parameter.data = torch.where(torch.rand(parameter.shape, generator=rng) < 2 / 3, step, -2 * step)
    model.generation_config = transformers.GenerationConfig()
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(Path(folder))
    edit_config(folder, lambda saved: _add_older_keys(saved, settings))
    return Path(folder)


@dataclass(frozen=True)
class Outcome:
    stock_runtimes: tuple[str, ...]
    described_by: str
    result: str
    detail: str = ""


def derive_here(request):
    """Stands in for the process that derives, which would import the libraries once more for each family."""
    return msgspec.convert(json.loads(json.dumps(asdict(worker.derive_or_refuse(request)))), lookup.DerivationResult)


def derive_in_this_process(monkeypatch):
    monkeypatch.setattr(lookup, "_derive_in_subprocess", derive_here)


def shared_types():
    """The types that generate text in transformers, and that mlx-lm or mlx-vlm has."""
    generative = {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    generative -= {*auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
    configs = ({"model_type": model_type} for model_type in sorted(generative))
    return [config["model_type"] for config in configs if is_in_mlx(config) or is_in_mlx_vlm(config)]


def try_family(folder, model_type):
    """Converts a tiny checkpoint to MLX, and compares the output with its source in each runtime that it claims."""
    described_by = "plugin" if model_type in load_plugins().providers else "derived"
    with loading.quiet_transformers():
        try:
            source = write_family(folder / "source", model_type)
            model = loading.load_in_transformers(source)[0]
            prompts = {"text": ImagePrompt(TOKENS, {}, loading.run_in_torch(model, TOKENS))}
        except Exception as error:
            return Outcome((), described_by, "not built", summarize(error))
        has_tower = any(map(is_in_tower, model.state_dict()))
        if has_tower:
            with suppress(NotChecked):
                prompts["image"] = image_prompt(model)
        stock = {runtime: _mlx_logits(source, runtime, prompts) for runtime in ("mlx-lm", "mlx-vlm")}
        outcome = partial(Outcome, tuple(runtime for runtime in stock if stock[runtime]), described_by)
        try:
            with (
                mock.patch.object(lookup, "_derive_in_subprocess", derive_here),
                # Wording a refusal's remedy would derive the family for every other format too.
                mock.patch.object(preparing, "_is_faithful"),
                mock.patch.object(worker, "_remedy", return_value=""),
            ):
                result = hubquant.convert(source, output=folder / "output", method="rtn")
        except hubquant.InputError as error:
            return outcome("refused", str(error))
        artifact = result.plan.artifacts[0]
        for runtime in artifact.runtimes:
            logits = _mlx_logits(result.output, runtime, prompts)
            for kind in prompts if runtime == "mlx-vlm" and artifact.vision else ["text"]:
                if kind not in logits:
                    return outcome("wrong", f"{runtime} cannot run the output with {kind}")
                references = [prompts[kind].logits, *([stock[runtime][kind]] if kind in stock[runtime] else [])]
                distance = min(logit_distance(logits[kind], reference) for reference in references)
                if kind == "image" and not distance < MLX_TOLERANCE:
                    with exact_gelu(model, converted := loading.load_in_mlx(result.output, runtime)):
                        distance = image_distance(model, converted)
                if not distance < MLX_TOLERANCE:
                    return outcome("wrong", f"With {kind}, {runtime} differs from the source by {distance:.1%}")
        if not has_tower:
            return outcome("converted")
        is_seen = artifact.vision and "mlx-vlm" in artifact.runtimes and "image" in prompts
        return outcome("converted with its tower" if is_seen else "converted, but no image was run")


def _mlx_logits(folder, runtime, prompts):
    """The logits of each prompt that the runtime can run."""
    logits = {}
    with suppress(Exception, SystemExit):
        model = loading.load_in_mlx(folder, runtime)
        for kind in prompts if runtime == "mlx-vlm" else ["text"]:
            logits[kind] = run_as_generation(model, runtime, prompts[kind].tokens, prompts[kind].inputs)
    return logits


def _default_config(model_type):
    """transformers' defaults, with a tower that fits the text model."""
    family = transformers.CONFIG_MAPPING[model_type]
    config = family().to_diff_dict() | {"model_type": model_type}
    for key, value in TOWERS.get(model_type, {}).items():
        config[key] = (
            (config.get(key) or family.sub_configs[key]().to_diff_dict()) | value if key.endswith("_config") else value
        )
    for section in (config.get("vision_config") or {}, config.get("adapter_config") or {}):
        for key in section.keys() & {"out_hidden_size", "text_hidden_size"}:
            section[key] = config["text_config"]["hidden_size"]
    return config


def _shallow(config):
    """Fewer layers. transformers makes the lists of their types anew."""
    depth = next((config[key] for key in _DEPTHS if isinstance(config.get(key), int)), None)
    small = {
        key: _shallow(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
    }
    if depth and depth > LAYERS:
        for key, value in config.items():
            if isinstance(value, list) and len(value) == depth:
                kinds = [json.loads(each) for each in dict.fromkeys(map(json.dumps, value))]
                small[key] = (kinds * LAYERS)[:LAYERS] if len(kinds) != 2 else [kinds[0]] * (LAYERS - 1) + kinds[1:]
        small.pop("per_layer_config", None)
        small |= {key: LAYERS for key in _DEPTHS if config.get(key) == depth}
    return small


def _add_older_keys(config, settings):
    text = config.get("text_config") or config
    text |= settings
    if "rope_theta" in (rope := text.get("rope_parameters") or {}):
        text["rope_theta"] = rope["rope_theta"]
        if rope.get("rope_type", "default") != "default":
            text["rope_scaling"] = rope
