"""Each family's GGUF file in llama.cpp, held against its source in transformers."""

from pathlib import Path

import pytest
import torch

import hubquant
from support import tiny_dense, tiny_hybrids
from support.gguf_judges import distance_from, first_file
from support.judges import load_in_transformers
from support.tiny import KINDS, OTHER_KINDS, edit_config, write_tiny
from support.tiny_deepseek import write_deepseek
from support.tiny_hybrids import YARN

SOURCE = Path("source")
TOLERANCE = 0.005
BF16_TOLERANCE = 0.15  # Rounding can make a random router pick another expert. A missed permutation costs 0.4.
FLOATS = {"format": "gguf", "set": ["*=float"]}
USUAL_YARN = {"rope_scaling": YARN}
SETTINGS = {
    **{kind: {} for kind in (*KINDS, *OTHER_KINDS, *tiny_dense.CONFIGS, *tiny_hybrids.CONFIGS)},
    **{kind: {"linear_key_head_dim": 64} for kind in KINDS if kind.startswith(("qwen3_next", "qwen3_5"))},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "layer_types": ["full_attention"] * 4},
    "kimi_k2": USUAL_YARN,
    "kimi_k25": {"text_config": tiny_hybrids.CONFIGS["kimi_k2"] | USUAL_YARN},
    "glm_moe_dsa": {"index_topk": 64},
}
del SETTINGS["deepseek_v32"]


def write(kind, **settings):
    """Writes a float32 checkpoint, and returns it as a model in transformers."""
    if kind in tiny_hybrids.CONFIGS:
        return tiny_hybrids.write_hybrid(SOURCE, kind, **settings)
    if kind in tiny_dense.CONFIGS:
        return load_in_transformers(tiny_dense.write_dense(SOURCE, kind, **settings))
    return load_in_transformers(write_tiny(SOURCE, kind, dtype="float32", **settings)).float()


def distance(model, **choices):
    return distance_from(model, SOURCE, first_file(hubquant.convert(SOURCE, **choices)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", SETTINGS)
def test_llama_cpp_computes_what_the_source_does(kind):
    """In float32, a small fault cannot hide behind rounding."""
    model = write(kind, **SETTINGS[kind])
    assert distance(model, **FLOATS) < TOLERANCE
    assert distance(model, format="gguf", preset="bf16") < BF16_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        *("ministral3", "smollm3", "granite", "granitemoe", "phi3", "glm4_moe_lite", "glm4_moe", "minimax_m2"),
        *("qwen2_moe", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"),
    ],
)
def test_attention_in_both_directions_is_carried(kind):
    model = write(kind, **SETTINGS[kind])
    edit_config(SOURCE, lambda config: config.get("text_config", config).update(is_causal=False))
    model.config.get_text_config().is_causal = False
    assert distance(model, **FLOATS) < TOLERANCE


def test_deepseek_v3_converts_from_fp8():
    model = load_in_transformers(write_deepseek("decoded", "V3", decoded=torch.float32))
    write_deepseek(SOURCE, "V3")
    assert distance(model, format="gguf", preset="bf16") < BF16_TOLERANCE


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "attention_factor": 1.5},
        {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_a_scaled_rotation_is_carried(scaling):
    assert distance(write("llama", rope_scaling=scaling), **FLOATS) < TOLERANCE


def test_the_flags_that_a_note_names_mend_what_llama_cpp_ignores(monkeypatch):
    model, result = write("kimi_k2"), hubquant.convert(SOURCE, **FLOATS)
    assert any("--yarn-beta-fast" in note for note in result.plan.notes)
    assert distance_from(model, SOURCE, first_file(result)) > TOLERANCE
    monkeypatch.setenv("LLAMA_ARG_YARN_BETA_FAST", "1")
    assert distance_from(model, SOURCE, first_file(result)) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act to gelu"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob to False"),
        ("qwen3", {"attention_bias": True}, "attention_bias to True"),
        ("smollm3", {"no_rope_layers": [0, 1]}, "without RoPE"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 2, "num_hidden_layers": 2}, "without a sliding layer"),
        ("deepseek_v32", {}, "gguf"),
    ],
)
def test_what_llama_cpp_would_compute_wrongly_is_refused(cli, kind, settings, words):
    write(kind, **settings)
    cli("convert", SOURCE, "--format", "gguf").refused(words)
    assert not list(Path().glob("*GGUF*"))
