"""DeepSeek V3's descendants and the hybrid families in MLX, held against their sources in transformers."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx_lm.utils import load_model

import hubquant
from hubquant.plugin_tools import loading
from hubquant.plugin_tools.loading import relative_error
from support.differences import refused_then_accepted
from support.judges import mlx_logits
from support.outputs import read_json
from support.scaled import scale_down
from support.tiny import edit_config, read_tensors, rewrite
from support.tiny_hybrids import ABSENT, CONFIGS, YARN, logits_of, write_hybrid
from support.torch_judges import TOKENS

SOURCE = Path("source")
ALSO_IN_MLX_VLM = ("kimi_k2", "kimi_k25", "glm_moe_dsa")
THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0}}
THREE_LAYERS = {"num_hidden_layers": 3}
TWO_DENSE = {**THREE_LAYERS, "mlp_layer_types": ["dense", "dense", "sparse"], "first_k_dense_replace": ABSENT}
SILENT_ROUTING = {"n_routed_experts": 16, **dict.fromkeys(("num_experts_per_tok", "n_group", "topk_group"), ABSENT)}
LATENT_YARN = {"rope_parameters": {**YARN, "rope_theta": 300.0, "mscale": 0.7}, "max_position_embeddings": 2048}


def assert_computes_as(model, runtime="mlx-lm", **choices):
    result = hubquant.convert(SOURCE, preset="4bit", **choices)
    assert relative_error(mlx_logits(result.output, TOKENS[0], runtime), logits_of(model)) < 1e-4
    return result


@pytest.mark.slow
@pytest.mark.parametrize("saved_config", [False, True], ids=["as released", "as transformers saves it"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_mlx_computes_what_transformers_does(kind, saved_config):
    model = write_hybrid(SOURCE, kind, saved_config=saved_config)
    result = assert_computes_as(model)
    assert result.plan.notes == []
    assert result.plan.artifacts[0].runtimes == (["mlx-lm", "mlx-vlm"] if kind in ALSO_IN_MLX_VLM else ["mlx-lm"])
    if kind in ALSO_IN_MLX_VLM:
        assert relative_error(mlx_logits(result.output, TOKENS[0], "mlx-vlm"), logits_of(model)) < 1e-4


MENDED = {
    "kimi_k2: routing left to defaults": {
        **SILENT_ROUTING,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": ABSENT,
    },
    "glm4_moe_lite: theta": THETA,
    "glm4_moe_lite: YaRN": LATENT_YARN,
    "glm4_moe_lite: dense layers by list": TWO_DENSE,
    "glm4_moe_lite: routing left to defaults": SILENT_ROUTING,
    "glm4_moe_lite: queries without a rank": {"q_lora_rank": None},
    "deepseek_v32: YaRN in rope_parameters": {**LATENT_YARN, "rope_scaling": ABSENT},
    "deepseek_v32: dense layers by list": TWO_DENSE,
    "deepseek_v32: dense layers left to the default": {"num_hidden_layers": 4, "first_k_dense_replace": ABSENT},
    "deepseek_v32: indexer_rope_interleave, which transformers ignores": {"indexer_rope_interleave": True},
    "glm_moe_dsa: indexer_rope_interleave, which transformers ignores": {"indexer_rope_interleave": False},
    "glm_moe_dsa: YaRN": LATENT_YARN,
    "glm_moe_dsa: older RoPE keys": {"rope_parameters": ABSENT, "rope_theta": 30.0, "rope_scaling": YARN},
    "glm_moe_dsa: routing left to defaults": SILENT_ROUTING,
    "minimax_m2: rotated share against rotary_dim": {"partial_rotary_factor": 0.25},
    "minimax_m2: rotated share in rope_parameters": {
        "rotary_dim": ABSENT,
        "rope_parameters": {**THETA["rope_parameters"], "partial_rotary_factor": 0.25},
    },
    "minimax_m2: whole heads rotated": {"rotary_dim": ABSENT},
    "minimax_m2: tied head": {"tie_word_embeddings": True},
    "minimax_m2: use_qk_norm, which transformers ignores": {"use_qk_norm": False},
    "lfm2: theta": THETA,
    "lfm2: biases and a longer kernel": {"conv_bias": True, "conv_L_cache": 5, "norm_eps": 0.01},
    "lfm2: layer_types against full_attn_idxs": {"layer_types": ["full_attention", "conv"]},
    "lfm2: block_ff_dim against intermediate_size": {"intermediate_size": 1000},
    "lfm2: a multiplied width": {"block_ffn_dim_multiplier": 1.5, "block_multiple_of": ABSENT},
    "lfm2: a width that is not adjusted": {"block_ff_dim": 128, "block_auto_adjust_ff_dim": False},
    "lfm2: tie_embedding against tie_word_embeddings": {"tie_embedding": True, "tie_word_embeddings": False},
    "lfm2_moe: routing": {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 2.0},
    "nemotron_h: a list against the pattern": {"layers_block_type": ["attention", "mamba", "mlp"]},
    "nemotron_h: biases": {"use_bias": True, "mamba_proj_bias": False, "mlp_bias": True, "use_conv_bias": False},
    "nemotron_h: older keys": {"mamba_n_groups": 4, "mamba_d_conv": 3, "mamba_dt_limit": [0.1, 0.5]},
    "nemotron_h: attention_bias, which transformers ignores": {"attention_bias": True},
    "nemotron_h-moe: latent experts": {"moe_latent_size": 64, "mlp_bias": True, "norm_topk_prob": False},
    "granitemoehybrid: RoPE": {"position_embedding_type": "rope", **THETA},
    "granitemoehybrid: no word of positions": {"position_embedding_type": ABSENT},
    "granitemoehybrid: limited time steps": {"time_step_limit": [0.1, 0.5], "mamba_d_head": "auto"},
    "granitemoehybrid: biases": {"mamba_proj_bias": True, "mamba_conv_bias": False, "attention_bias": True},
    "granitemoehybrid: untied head": {"tie_word_embeddings": ABSENT},
    "granitemoehybrid-dense: attention alone": {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", MENDED)
def test_settings_that_mlx_reads_differently_are_restated(case):
    assert_computes_as(write_hybrid(SOURCE, case.partition(":")[0], **MENDED[case]))


@pytest.mark.parametrize(
    "sharing",
    [
        {"indexer_types": ["full", "shared", "full"]},
        {"index_topk_pattern": "FFS"},
        {"index_topk_freq": 2, "index_skip_topk_offset": 1},
    ],
    ids=["list", "pattern", "period"],
)
def test_shared_indexers_need_mlx_vlm(sharing):
    result = assert_computes_as(write_hybrid(SOURCE, "glm_moe_dsa", **THREE_LAYERS, **sharing), "mlx-vlm")
    assert result.plan.artifacts[0].runtimes == ["mlx-vlm"]
    with pytest.raises(ValueError, match="indexer"):
        load_model(result.output)


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("glm4_moe_lite", {"rms_norm_eps": 1e-3}, "rms_norm_eps"),
        ("minimax_m2", {"rope_scaling": YARN}, "ignores rope_scaling"),
        ("lfm2", {"rope_scaling": YARN}, "ignores rope_scaling"),
        ("granitemoehybrid", {"rope_scaling": YARN, "position_embedding_type": "rope"}, "ignores rope_scaling"),
        ("nemotron_h-moe", {"num_experts_per_tok": 1}, "norm_topk_prob"),
    ],
)
def test_what_mlx_computes_differently_is_refused(kind, settings, words):
    model = write_hybrid(SOURCE, kind, **settings)
    result = refused_then_accepted(SOURCE, words, preset="4bit")
    assert relative_error(mlx_logits(result.output, TOKENS[0]), logits_of(model)) > 1e-4


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("kimi_k2", {"topk_method": "greedy"}, "topk_method"),
        ("glm4_moe_lite", {"rope_interleave": False}, "rope_interleave"),
        ("glm4_moe_lite", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("deepseek_v32", {"mlp_layer_types": ["sparse", "dense"]}, "dense layers first"),
        ("lfm2", {"tie_embedding": False}, "tie_word_embeddings"),
        ("lfm2", {"full_attn_idxs": ABSENT}, "both attention and convolution"),
        ("nemotron_h", {"hybrid_override_pattern": "M-M-"}, "both Mamba and attention"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("granitemoehybrid", {"mamba_n_groups": 2}, "mamba_n_groups"),
    ],
)
def test_what_mlx_cannot_run_is_refused_for_mlx_alone(cli, kind, settings, words):
    write_hybrid(SOURCE, kind, **settings)
    cli("plan", SOURCE).refused(words)
    assert cli("plan", SOURCE, "--format", "auto-round").status == 0


def test_an_unknown_type_of_layer_is_named(cli):
    write_hybrid(SOURCE, "nemotron_h")
    edit_config(SOURCE, lambda config: config.update(hybrid_override_pattern="M-*X"))
    cli("plan", SOURCE).refused("'X'")


@pytest.mark.parametrize("kind", ["nemotron_h", "granitemoehybrid"])
def test_an_unlimited_time_step_is_written_as_strict_json(kind):
    write_hybrid(SOURCE, kind)
    edit_config(SOURCE, lambda config: config.update(time_step_limit=[0.0, float("inf")]))
    text = (hubquant.convert(SOURCE).output / "config.json").read_text()
    assert json.loads(text, parse_constant=pytest.fail)["time_step_limit"][1] > 1e9


@pytest.mark.parametrize(
    ("kind", "precise"),
    [
        ("glm_moe_dsa", {"e_score_correction_bias"}),
        ("minimax_m2", {"e_score_correction_bias", "gate.weight"}),
        ("lfm2_moe", {"expert_bias"}),
        ("nemotron_h-moe", {"e_score_correction_bias", "gate.weight", "A_log", "D", "dt_bias"}),
        ("granitemoehybrid", {"A_log", "D", "dt_bias"}),
    ],
)
def test_float32_stays_where_it_is_needed_and_does_not_widen_the_activations(kind, precise):
    def as_released(tensors):
        wide = [name for name in tensors if tensors[name].ndim == 1 or name.endswith("gate.weight")]
        tensors.update({name: tensors[name].bfloat16() for name in tensors.keys() - wide})

    write_hybrid(SOURCE, kind)
    rewrite(SOURCE, as_released)
    output = hubquant.convert(SOURCE).output
    wide = {name for name, tensor in read_tensors(output).items() if tensor.dtype == torch.float32}
    assert wide == {name for name in read_tensors(SOURCE) if name.endswith(tuple(precise))}
    assert load_model(output)[0](mx.array(TOKENS)).dtype == mx.bfloat16


@pytest.mark.parametrize("kind", ["kimi_k2", "deepseek_v32", "glm_moe_dsa", "nemotron_h-moe"])
def test_fp8_sources_convert(kind):
    model = write_hybrid(SOURCE, kind)
    scale_down(SOURCE, (128, 128), "F8_E8M0", declared=True)
    assert_computes_as(model)


def add_layers(tensors, numbers, extra=()):
    last = {name: tensor for name, tensor in tensors.items() if name.startswith("model.layers.1.")}
    last |= {f"model.layers.1.{name}": torch.ones(128, 256) for name in extra}
    for number in numbers:
        tensors.update({name.replace(".1.", f".{number}.", 1): tensor.clone() for name, tensor in last.items()})


@pytest.mark.parametrize("kind", ["glm4_moe_lite", "deepseek_v32"])
def test_the_mtp_layer_is_dropped_where_mlx_cannot_run_it(kind):
    model = write_hybrid(SOURCE, kind, num_nextn_predict_layers=1)
    rewrite(SOURCE, lambda tensors: add_layers(tensors, [2], ["eh_proj.weight"]))
    assert read_json(assert_computes_as(model).output / "config.json")["num_nextn_predict_layers"] == 0


def test_minimax_mtp_layers_are_dropped_only_if_the_config_counts_them(cli):
    model = write_hybrid(SOURCE, "minimax_m2", num_mtp_modules=2)
    assert_computes_as(model, output="none-stored")
    rewrite(SOURCE, lambda tensors: add_layers(tensors, [2]))
    cli("plan", SOURCE).refused("model.layers.2")
    rewrite(SOURCE, lambda tensors: add_layers(tensors, [3]))
    assert_computes_as(model)


def test_nemotron_converts_from_the_names_of_the_live_model_and_drops_its_drafter():
    def as_live(tensors):
        tensors.clear()
        tensors.update(model.state_dict() | {"mtp.layers.0.eh_proj.weight": torch.ones(128, 256)})

    model = write_hybrid(SOURCE, "nemotron_h-moe")
    rewrite(SOURCE, as_live)
    assert_computes_as(model)


def test_mlx_vlm_sees_what_transformers_sees_through_kimis_tower():
    model = write_hybrid(SOURCE, "kimi_k25")
    patches = torch.randn(16, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        (expected,) = model.model.get_image_features(patches, torch.tensor([[1, 4, 4]])).pooler_output
    loaded = loading.load_in_mlx(hubquant.convert(SOURCE).output, "mlx-vlm")
    seen = loaded.get_input_embeddings(
        mx.array([[300] * 4]), mx.array(patches.numpy()), image_grid_hws=mx.array([[4, 4]])
    )
    assert relative_error(np.array(seen.inputs_embeds[0]), expected) < 2e-3  # Its GELU is exact, and theirs is not.


def test_kimi_converts_without_its_tower():
    model = write_hybrid(SOURCE, "kimi_k25")
    result = assert_computes_as(model, drop=["vision"])
    assert relative_error(mlx_logits(result.output, TOKENS[0], "mlx-vlm"), logits_of(model)) < 1e-4


@pytest.mark.parametrize("bpw", [2.5, 3, 4])
@pytest.mark.parametrize("kind", ["lfm2_moe", "nemotron_h-moe", "granitemoehybrid"])
def test_what_every_token_meets_stays_about_two_bits_ahead_of_the_experts(kind, bpw):
    counts = dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts"), 64)
    write_hybrid(SOURCE, kind, **counts)
    modules = hubquant.plan(SOURCE, preset=f"{bpw}bpw").modules
    bits = {name: packing["bits"] for name, packing in modules.items() if "embed" not in name}
    routers = {bits.pop(name) for name in list(bits) if name.endswith((".gate", ".router.layer"))}
    routed = {bits.pop(name) for name in list(bits) if ".switch_mlp." in name}
    assert routers <= {8}
    assert min(bits.values()) >= max(routed) + 1
    assert max(bits.values()) <= min(routed) + 3
