"""vLLM's own loader reads the outputs that name vLLM, on each split that they state.

`make test` runs a sample. `make test-vllm` runs every family with every choice.
"""

import os
import shutil
from fnmatch import fnmatch
from itertools import product

import pytest
import torch

import hubquant
from hubquant.formats.compressed_tensors import CompressedTensors
from hubquant.progress import Progress
from hubquant.registry import load_plugins
from support.outputs import read_json
from support.tiny import rewrite
from support.vllm_sources import SOURCES, WITH_DRAFTERS, write_for_vllm

pytestmark = pytest.mark.slow

_FORMATS = {"gptq": "gptq", "auto-round": "auto-round", "compressed": "compressed-tensors"}
_CHOICES = [
    *(f"gptq {preset}" for preset in ("4bit", "8bit", "6bpw", "4bit head")),
    *(f"auto-round {preset}" for preset in ("2bit", "3bit", "4bit", "8bit", "3.5bpw", "4bit head", "4bit text")),
    *(f"compressed {preset}" for preset in ("3bit", "4bit", "8bit", "4.5bpw", "4bit head", "4bit text")),
    *(f"compressed {preset}" for preset in (*CompressedTensors.presets, "4bit small-head")),
]
_EXTRAS = {"head": {"set": ["*lm_head=8"]}, "small-head": {"set": ["*lm_head=3"]}, "text": {"drop": ["vision"]}}
_SAMPLE = [
    *(("llama", f"compressed {preset}") for preset in CompressedTensors.presets),
    *(("qwen3_moe", choice) for choice in ("gptq 4bit", "auto-round 3bit", "compressed 4bit", "compressed nvfp4")),
    *(("qwen3_moe", choice) for choice in ("compressed nvfp4-w4a4", "compressed int8")),
    ("llama", "gptq 4bit head"),
    ("qwen3_5_moe", "auto-round 3.5bpw"),
    ("qwen3_5", "compressed 4bit text"),
    ("deepseek_v3", "compressed mxfp4"),
    ("glm4_moe", "auto-round 4bit"),
    ("gemma4-small", "compressed fp8"),
    ("gemma4-moe", "auto-round 4bit"),
    ("nemotron_h-moe", "compressed 4.5bpw"),
]
_IS_SWEEP = os.environ.get("HUBQUANT_TEST_VLLM") == "all"
# The choices that hubquant refuses, or writes without naming vLLM, as a glob and the kinds of source that it holds for.
# The sweep checks this table both ways, so a new refusal cannot pass for a success.
_NOT_CLAIMED = [
    # The head is tied to the embedding.
    ("*head", "granite granitemoe smollm3 mistral3-ministral qwen3_5 qwen3_5_text qwen3_vl lfm2 lfm2_moe"),
    ("*head", "gemma2 gemma3_text gemma4_text gemma4-small gemma4-large gemma4-moe"),
    # vLLM cannot load the packed head.
    ("*head", "qwen3_next"),
    ("gptq 4bit head", "olmo3 ministral3 mistral3 qwen3_vl_moe"),
    ("auto-round 4bit head", "olmo3 ministral3 mistral3 qwen3_vl_moe"),
    # vLLM misreads experts of several bit widths.
    ("gptq 6bpw", "qwen3_moe qwen3_next qwen3_5_moe qwen3_5_moe_text qwen3_vl_moe"),
    # The family does not have this format, or not for vLLM.
    ("gptq *", "mixtral deepseek_v3 deepseek_v32 kimi_k2 kimi_k25 glm_moe_dsa glm4_moe_lite minimax_m2 lfm2_moe"),
    ("gptq *", "glm4_moe gemma4-moe nemotron_h nemotron_h-moe"),
    ("auto-round *", "mixtral deepseek_v3 deepseek_v32 kimi_k2 kimi_k25 glm_moe_dsa glm4_moe_lite minimax_m2 lfm2_moe"),
    ("compressed *", "granitemoe qwen3_vl_moe gemma4-moe"),
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    return lambda kind: root / kind if (root / kind).exists() else write_for_vllm(root / kind, kind)


def convert(source, choice, **more):
    format, preset, *extra = choice.split()
    more |= _EXTRAS[extra[0]] if extra else {}
    if preset == "nvfp4-w4a4":  # Its activation scales come from running the model.
        more |= {"method": "imatrix", "samples": 2, "seq_len": 16}
    return hubquant.convert(source, output="output", format=_FORMATS[format], preset=preset, **more)


def names_vllm(source, choice):
    try:
        return "vLLM" in convert(source, choice).plan.artifacts[0].runtimes
    except hubquant.InputError:
        return False


def stated_split(result):
    return result.plan.artifacts[0].largest_splits["vLLM"]


@pytest.mark.parametrize(("kind", "choice"), list(product(SOURCES, _CHOICES)) if _IS_SWEEP else _SAMPLE)
def test_an_output_that_names_vllm_is_right_on_every_split_that_it_states(vllm, source, kind, choice):
    if _IS_SWEEP and choice.endswith("text") and "vision_config" not in read_json(source(kind) / "config.json"):
        pytest.skip("The model has no tower to drop.")
    if _IS_SWEEP and any(fnmatch(choice, glob) and kind in kinds.split() for glob, kinds in _NOT_CLAIMED):
        assert not names_vllm(source(kind), choice)
        return
    result = convert(source(kind), choice)
    assert "vLLM" in result.plan.artifacts[0].runtimes
    for ranks in (ranks for ranks in (1, 2, 4, 8) if ranks <= stated_split(result)):
        assert vllm.faults(result.output, source(kind), ranks) == [], ranks
        if kind in WITH_DRAFTERS and ranks in (1, stated_split(result)):
            assert vllm.faults(result.output, source(kind), ranks, drafter=True) == [], ranks
    shutil.rmtree(result.output)


def test_every_family_that_claims_vllm_has_a_source():
    registry = load_plugins()
    built_in = (plugin for plugin in registry.plugins if plugin.package == "hubquant")
    architectures = {name: each for plugin in built_in for name, each in plugin.architectures.items()}
    claiming = {
        type(architecture)
        for architecture in architectures.values()
        if any("vLLM" in binding.runtimes for binding in registry.bindings(architecture, Progress()).values())
    }
    kinds = (kind.partition("-")[0] for kind in SOURCES)
    assert claiming - {type(architectures[kind]) for kind in kinds} == set()


@pytest.mark.parametrize(
    ("kind", "choice", "settings", "fault"),
    [
        ("qwen3_moe", "compressed 4bit", {"group_size": 128}, "refused"),
        ("qwen3_moe", "auto-round 3bit", {"group_size": 128}, "w2_weight is off"),
        ("llama", "compressed fp8-block", {}, "refused"),
    ],
)
def test_vllm_fails_beyond_the_stated_split(vllm, source, kind, choice, settings, fault):
    result = convert(source(kind), choice, **settings)
    assert vllm.faults(result.output, source(kind), stated_split(result)) == []
    assert fault in vllm.faults(result.output, source(kind), 2 * stated_split(result))[0]


@pytest.mark.parametrize(
    ("kind", "format", "bits", "reason"),
    [
        ("ministral3", "gptq", 8, "multiple of 64"),
        ("ministral3", "auto-round", 8, "multiple of 64"),
        ("llama", "auto-round", 2, "4 or 8 bits"),
        ("llama", "auto-round", 3, "4 or 8 bits"),
    ],
)
def test_a_packed_head_that_vllm_refuses_is_not_claimed(vllm, source, kind, format, bits, reason):
    result = convert(source(kind), f"{format} 4bit", set=[f"lm_head={bits}"])
    assert reason in result.plan.artifacts[0].unfit_runtimes["vLLM"]
    assert "refused" in vllm.faults(result.output, source(kind))[0]


def _swap_two_groups(tensors):
    scales = tensors["model.layers.1.mlp.down_proj.weight_scale"]
    scales.copy_(scales.roll(scales.shape[1] // 2, 1))


def _lose_a_scale(tensors):
    del tensors["model.layers.0.self_attn.k_proj.weight_scale"]


def _split_a_global_scale(tensors):
    name = "model.layers.0.mlp.up_proj.weight_global_scale"
    tensors[name] = torch.nextafter(tensors[name], 2 * tensors[name])


@pytest.mark.parametrize(
    ("preset", "damage", "fault"),
    [
        ("4bit", _swap_two_groups, "layers.1.mlp.down_proj.weight is off"),
        ("fp8", _lose_a_scale, "layers.0.self_attn.qkv_proj.weight is off by nan"),
        ("nvfp4", _split_a_global_scale, "gate_up_proj.weight_global_scale differs"),
    ],
)
def test_the_judge_sees_damage_that_vllm_loads_without_an_error(vllm, source, preset, damage, fault):
    output = convert(source("llama"), f"compressed {preset}").output
    rewrite(output, damage)
    (found,) = vllm.faults(output, source("llama"))
    assert fault in found
