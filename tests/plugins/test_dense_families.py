"""Qwen2 MoE, Olmo 3, SmolLM3, Gemma 2 and 4, Qwen3-VL and Mistral 3 in MLX, held against their source."""

import json

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers

import hubquant
from hubquant.plugin_tools import loading
from support.differences import refused_then_accepted
from support.judges import load_in_transformers, mlx_logits, relative_error
from support.outputs import read_json
from support.real_headers import write_sparse
from support.tiny import edit_config, rewrite
from support.tiny_dense import (
    ABSENT,
    AUDIO,
    CONFIGS,
    FULL,
    GEMMA4_ROPE,
    IMAGE,
    IMAGE_END,
    IMAGE_START,
    MINISTRAL_ROPE,
    MROPE,
    SLIDING,
    YARN,
    write_dense,
)

TOKENS = np.random.default_rng(0).integers(3, 250, 20)  # Longer than the windows, and than YaRN's original context.
TOLERANCE = 1e-4
PLAIN = {"rope_type": "default", "rope_theta": 300.0}
LINEAR = {"rope_type": "linear", "factor": 4.0}
UNTIED = {"tie_word_embeddings": False}
TIED = {"tie_word_embeddings": True}
WITH_TOWERS = [kind for kind, config in CONFIGS.items() if "vision_config" in config]


def in_transformers(source):
    model = load_in_transformers(source)
    model.set_attn_implementation("eager")  # The default kernel leaves out Gemma 2's cap on attention scores.
    return model


def logits_in(runtime, folder):
    if runtime == "mlx-lm":
        return mlx_logits(folder, TOKENS)
    return loading.load_in_mlx(folder, runtime)(mx.array(TOKENS[None]), pixel_values=None, mask=None).logits[0]


def assert_matches(source, result):
    expected = loading.run_in_torch(in_transformers(source), TOKENS)
    assert "mlx-lm" in result.plan.artifacts[0].runtimes
    for runtime in result.plan.artifacts[0].runtimes:
        assert relative_error(logits_in(runtime, result.output), expected) < TOLERANCE, runtime


def mlx_notes(plan):
    return [note for note in plan.notes if "mlx-" in note or "transformers" in note]


@pytest.mark.slow
@pytest.mark.parametrize("kind", CONFIGS)
def test_each_release_loads_strictly_and_matches_transformers(kind):
    source = write_dense("source", kind)
    result = hubquant.convert(source)
    assert result.plan.artifacts[0].runtimes == (["mlx-lm", "mlx-vlm"] if kind in WITH_TOWERS else ["mlx-lm"])
    assert mlx_notes(result.plan) == []
    assert_matches(source, result)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in CONFIGS if kind not in ("mistral3", "gemma4-large")])
def test_a_checkpoint_saved_again_by_transformers_matches(tmp_path, kind):
    """transformers 5 moves the rotations' settings and Gemma 4's head sizes, and can write the live model's names."""
    source = write_dense("source", kind)
    load_in_transformers(source).save_pretrained(tmp_path / "again", save_original_format=False)
    result = hubquant.convert(tmp_path / "again")
    assert mlx_notes(result.plan) == []
    assert_matches(source, result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2_moe", {"rope_theta": ABSENT, "num_experts_per_tok": ABSENT}),
        ("olmo3", {"layer_types": ABSENT, "num_hidden_layers": 4, "rope_theta": ABSENT, "attention_bias": True}),
        ("olmo3", {"rope_scaling": YARN | {"attention_factor": 1.5, "truncate": False}, **TIED}),
        ("olmo3", {"rope_scaling": None, "rope_parameters": {FULL: PLAIN | LINEAR, SLIDING: PLAIN}}),
        ("smollm3", {"no_rope_layers": ABSENT, "no_rope_layer_interval": 1, "mlp_bias": True, **UNTIED}),
        ("smollm3", {"rope_theta": ABSENT, "rope_scaling": YARN, "sliding_window": 4}),
        ("smollm3", {"layer_types": ABSENT, "use_sliding_window": True, "sliding_window": 4}),
        ("smollm3", {"layer_types": [SLIDING, FULL], "sliding_window": 4}),
        ("gemma2", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "rope_parameters": PLAIN}),
        ("gemma2", {"query_pre_attn_scalar": ABSENT, "layer_types": [FULL, FULL], "sliding_window": 4}),
        ("qwen3_vl", {"rope_theta": ABSENT, "rope_scaling": None, "head_dim": ABSENT, "outer": UNTIED}),
        ("qwen3_vl_moe", {"norm_topk_prob": False, "mlp_only_layers": [0], **TIED}),
        ("ministral3", {"rope_parameters": ABSENT, **TIED}),
        ("ministral3", {"rope_parameters": MINISTRAL_ROPE | {"mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.7}}),
        ("ministral3", {"rope_parameters": ABSENT, "rope_scaling": MINISTRAL_ROPE, "layer_types": [SLIDING] * 2}),
        ("mistral3", {"rope_scaling": LINEAR, "outer": {"multimodal_projector_bias": True}}),
        ("mistral3-ministral", {"outer": UNTIED}),
        ("gemma4_text", {"layer_types": ABSENT, "num_kv_shared_layers": ABSENT, "final_logit_softcapping": ABSENT}),
        ("gemma4_text", {"use_double_wide_mlp": ABSENT, "num_global_key_value_heads": 2, **UNTIED}),
        ("gemma4_text", {"rope_parameters": {FULL: PLAIN | YARN | {"attention_factor": 1.1}, SLIDING: PLAIN | LINEAR}}),
        ("gemma4-large", {"rope_parameters": ABSENT, "layer_types": [SLIDING] * 2, "outer": {"audio_config": ABSENT}}),
        ("gemma4-large", {"rope_parameters": GEMMA4_ROPE | {FULL: GEMMA4_ROPE[FULL] | {"factor": 2.0}}}),
    ],
)
def test_settings_that_mlx_reads_differently_are_mended(kind, settings):
    source = write_dense("source", kind, **settings)
    result = hubquant.convert(source)
    assert mlx_notes(result.plan) == []
    assert_matches(source, result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("qwen2_moe", {"rope_scaling": YARN}, "ignores rope_scaling"),
        ("qwen2_moe", {"use_sliding_window": True}, "ignores sliding_window"),
        ("olmo3", {"rope_theta": 300.0}, "rope_theta to all layers"),
        ("olmo3", {"rope_parameters": {FULL: PLAIN, SLIDING: PLAIN | LINEAR}}, "of the sliding_attention layers"),
        ("smollm3", {"layer_types": [SLIDING] * 2, "sliding_window": 4}, "ignores sliding_window"),
        ("gemma2", {"sliding_window": 4}, "ignores sliding_window"),
        ("gemma2", {"rope_scaling": LINEAR}, "ignores rope_scaling"),
        ("qwen3_vl_moe", {"rope_scaling": MROPE | YARN}, "ignores rope_scaling"),
        ("ministral3", {"sliding_window": 4, "layer_types": [SLIDING, FULL]}, "ignores sliding_window"),
        ("mistral3", {"sliding_window": 4, "layer_types": [FULL, FULL]}, "ignores sliding_window"),
    ],
)
def test_what_mlx_lm_cannot_follow_is_refused_unless_the_release_has_it(kind, settings, words):
    source = write_dense("source", kind, **settings)
    is_as_released = kind == "gemma2" and "sliding_window" in settings
    result = hubquant.convert(source) if is_as_released else refused_then_accepted(source, words)
    assert words in mlx_notes(result.plan)[0]
    logits, expected = mlx_logits(result.output, TOKENS), loading.run_in_torch(in_transformers(source), TOKENS)
    assert relative_error(logits[0], expected[0]) < TOLERANCE
    assert relative_error(logits, expected) > TOLERANCE, "the note is no longer true"


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("qwen3_vl", {"rope_scaling": MROPE | YARN}, "no yarn"),
        ("mistral3", {"rope_scaling": YARN}, "ignores yarn"),
        ("gemma4-large", {"outer": UNTIED}, "ties the head"),
        ("gemma4-large", {"outer": {"vision_config": None}}, "null vision_config"),
    ],
)
def test_what_only_mlx_vlm_cannot_follow_is_for_mlx_lm_alone(kind, settings, words):
    source = write_dense("source", kind, **settings)
    result = hubquant.convert(source)
    assert words in result.plan.artifacts[0].unfit_runtimes["mlx-vlm"]
    assert_matches(source, result)


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen2_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen2_moe", {"qkv_bias": False}, "qkv_bias"),
        ("qwen2_moe", TIED, "tie_word_embeddings"),
        ("olmo3", {"layer_types": [FULL, FULL]}, "only one type"),
        ("olmo3", {"rope_parameters": {FULL: PLAIN, SLIDING: PLAIN | {"rope_theta": 9.0}}}, "its own rope_theta"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", UNTIED, "tie_word_embeddings"),
        ("qwen3_vl", {"attention_bias": True}, "attention_bias"),
        ("qwen3_vl_moe", {"outer": TIED}, "tie_word_embeddings"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma4_text", {"per_layer_config": {n: {"num_key_value_heads": 2} for n in "13"}}, "attention_k_eq_v"),
    ],
)
def test_what_mlx_cannot_run_is_refused_for_mlx_alone(cli, kind, settings, words):
    source = write_dense("source", kind, **settings)
    cli("plan", source).refused(words)
    assert hubquant.plan(source, format="auto-round").modules


def test_configs_that_no_format_can_follow_are_refused(cli):
    source = write_dense("gemma", "gemma4_text")
    edit_config(source, lambda config: config.update(per_layer_config={"1": {"head_dim": 64}}))
    cli("plan", source).refused("per_layer_config", "layer_types")
    source = write_dense("mistral", "mistral3")
    edit_config(source, lambda config: config["text_config"].update(model_type="mistral4"))
    cli("plan", source).refused("mistral4", "ministral3")


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_vl_moe", "mistral3-ministral", "gemma4-small"])
def test_without_its_towers_a_model_still_matches(kind):
    source = write_dense("source", kind)
    result = hubquant.convert(source, drop=["vision"])
    names = read_json(result.output / "model.safetensors.index.json")["weight_map"]
    assert {name.partition(".")[0] for name in names} == {"language_model"}
    assert_matches(source, result)


@pytest.mark.parametrize(
    ("model_class", "settings"),
    [
        ("Qwen2MoeForCausalLM", {"num_hidden_layers": 2}),
        ("Olmo3ForCausalLM", {"num_hidden_layers": 4, "num_key_value_heads": 8}),
        ("SmolLM3ForCausalLM", {"num_hidden_layers": 4}),
        ("Gemma2ForCausalLM", {"num_hidden_layers": 2}),
        ("Ministral3ForCausalLM", {"hidden_size": 3072}),
        ("Mistral3ForConditionalGeneration", {"vision_feature_layer": [-1, -2]}),
        ("Qwen3VLForConditionalGeneration", {}),
        ("Qwen3VLMoeForConditionalGeneration", {}),
        ("Gemma4ForConditionalGeneration", {"vision_config": {}, "audio_config": {}}),
    ],
)
def test_a_model_of_real_size_plans(tmp_path, model_class, settings):
    """In a tiny model some sizes are equal, and a shape could name the wrong one."""
    model_class = getattr(transformers, model_class)
    with torch.device("meta"):
        model = model_class(model_class.config_class(**settings))
    table = {name: ("BF16", tuple(tensor.shape)) for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del table["lm_head.weight"]
    source = write_sparse(tmp_path / "source", json.loads(model.config.to_json_string()), table)
    assert hubquant.plan(source, preset="3.5bpw").bpw == pytest.approx(3.5, abs=0.3)


def test_ministrals_fp8_release_is_decoded(tmp_path):
    """It has one scale for each matrix of the text layers, and another for that matrix's inputs."""

    def to_fp8(tensors):
        for name in [name for name in tensors if name.startswith("language_model") and name.endswith("_proj.weight")]:
            scale = tensors[name].abs().max() / 256
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scale
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5, dtype=torch.bfloat16)

    storage = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    release = write_dense("release", "mistral3-ministral")
    rewrite(release, to_fp8)
    edit_config(release, lambda config: config.update(quantization_config=storage))
    assert_matches(write_dense("source", "mistral3-ministral"), hubquant.convert(release))


def _qwen_image(random):
    tokens = [5, IMAGE_START, *[IMAGE] * 6, IMAGE_END, 7, 8]
    inputs = {"pixel_values": random.normal(size=(24, 3 * 2 * 4 * 4)), "image_grid_thw": np.array([[1, 4, 6]])}
    return tokens, inputs, {"mm_token_type_ids": (np.array([tokens]) == IMAGE).astype(int)}


def _pixtral_image(random):
    inputs = {"pixel_values": random.normal(size=(1, 3, 16, 24)), "image_sizes": np.array([[16, 24]])}
    return [5, *[IMAGE] * 6, 7, 8], inputs, {}


def _gemma_image(random):
    positions = np.array([[(x, y) for y in range(3) for x in range(6)]])
    inputs = {"pixel_values": random.random((1, 18, 3 * 4 * 4)), "image_position_ids": positions}
    tokens = [5, IMAGE, IMAGE, 7, 8]
    return tokens, inputs | {"mm_token_type_ids": (np.array([tokens]) == IMAGE).astype(int)}, {}


def _gemma_sound(random):
    inputs = {"input_features": random.normal(size=(1, 16, 128)), "input_features_mask": np.ones((1, 16), bool)}
    return [5, *[AUDIO] * 4, 7, 8], inputs, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "prompt"),
    [
        ("qwen3_vl", _qwen_image),
        ("qwen3_vl_moe", _qwen_image),
        ("mistral3-ministral", _pixtral_image),
        ("gemma4-small", _gemma_image),
        ("gemma4-small", _gemma_sound),
        ("gemma4-moe", _gemma_image),
    ],
)
def test_mlx_vlm_sees_and_hears_what_transformers_does(kind, prompt):
    # mlx-vlm lets an image's tokens see each other in all layers, and transformers only in those that slide.
    source = write_dense("source", kind, use_bidirectional_attention=ABSENT)
    tokens, inputs, torch_only = prompt(np.random.default_rng(0))
    inputs = {name: array.astype(np.float32) if array.dtype == float else array for name, array in inputs.items()}
    with torch.no_grad():
        tensors = {name: torch.from_numpy(array) for name, array in (inputs | torch_only).items()}
        expected = in_transformers(source)(input_ids=torch.tensor([tokens]), **tensors).logits[0]
    model = loading.load_in_mlx(hubquant.convert(source).output, "mlx-vlm")
    arrays = {name: mx.array(array) for name, array in inputs.items()}
    logits = model(mx.array([tokens]), mask=None, **arrays).logits[0]
    assert relative_error(logits, expected) < 1e-3  # The towers approximate GELU in different ways.
