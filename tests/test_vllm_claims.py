"""What the plan says of vLLM, which cannot run here. The expectations follow the source of vLLM 0.35."""

import pytest

import hubquant
from support.outputs import read_json

either_format = pytest.mark.parametrize("format", ["gptq", "auto-round"])


def vllm_notes(source, **choices):
    return [note for note in hubquant.plan(source, **choices).notes if "vLLM" in note]


@pytest.mark.parametrize(("kind", "floats"), [("llama", ["*.o_proj=float"]), ("qwen3_5", [])])
def test_a_packed_head_comes_without_the_list_that_would_hide_it_from_vllm(tiny, kind, floats):
    source = tiny(kind, tied=False)
    plain = hubquant.convert(source, format="gptq", output="plain", set=floats)
    assert "modules_in_block_to_quantize" in read_json(plain.output / "quantize_config.json")

    result = hubquant.convert(source, format="gptq", set=[*floats, "lm_head=8"])
    settings = read_json(result.output / "config.json")["quantization_config"]
    assert result.plan.artifacts[0].runtimes == ["GPTQModel", "vLLM"]
    assert settings["lm_head"]
    assert "modules_in_block_to_quantize" not in settings
    assert hubquant.plan(source, format="gptq", recipe=result.output / "config.json").modules == result.plan.modules


def test_a_packed_head_is_not_claimed_for_qwen3_next(tiny):
    (model, *_) = hubquant.plan(tiny("qwen3_next", tied=False), format="gptq", set=["lm_head=8"]).artifacts
    assert "lm_head" in model.unfit_runtimes["vLLM"]


@pytest.mark.parametrize(("preset", "words"), [("2bit", "of 2 bits"), ("3bit", "of 3 bits"), ("2.5bpw", "of 2")])
def test_two_and_three_bits_need_an_nvidia_gpu(tiny, preset, words):
    (note,) = vllm_notes(tiny(intermediate_size=512), format="auto-round", preset=preset)
    assert "NVIDIA" in note
    assert words in note


@either_format
@pytest.mark.parametrize("inputs", [384, 29568])
def test_groups_that_forbid_splitting_get_a_note_whose_remedy_works(tiny, format, inputs):
    source = tiny(intermediate_size=inputs, num_hidden_layers=1)
    (note,) = vllm_notes(source, format=format)
    assert "cannot split" in note
    assert f"{inputs} inputs of model.layers.0.mlp.down_proj" in note
    assert "--group-size 64" in note
    assert vllm_notes(source, format=format, group_size=64) == []


def test_pipeline_parallelism_is_the_remedy_where_no_group_size_helps(tiny):
    (note,) = vllm_notes(tiny(intermediate_size=96), format="gptq")
    assert "--pipeline-parallel-size 2" in note


def test_experts_can_be_split_all_the_same_by_a_slower_kernel(tiny):
    (note,) = vllm_notes(tiny("qwen3_moe", moe_intermediate_size=384), format="auto-round")
    assert "slower kernel" in note
    assert "--group-size 64" in note


def test_the_notes_reach_the_card(tiny):
    output = hubquant.convert(tiny(intermediate_size=384), format="auto-round", preset="3bit").output
    card = (output / "README.md").read_text()
    assert "NVIDIA GPU" in card
    assert "two GPUs" in card


@pytest.mark.parametrize(
    ("kind", "settings", "choices"),
    [
        pytest.param("llama", {"intermediate_size": 512}, {"format": "gptq"}, id="ordinary gptq"),
        pytest.param("llama", {"intermediate_size": 512}, {"format": "auto-round"}, id="ordinary auto-round"),
        pytest.param("llama", {}, {"preset": "3bit"}, id="mlx"),
        pytest.param("llama", {}, {"format": "gptq", "preset": "3bit"}, id="a width that vLLM refuses"),
        pytest.param("mixtral", {}, {"format": "auto-round", "preset": "3bit"}, id="a family without vLLM"),
        pytest.param("llama", {}, {"format": "gptq", "set": ["*.down_proj=float"]}, id="uneven but float"),
        pytest.param("llama", {"num_attention_heads": 1, "num_key_value_heads": 1}, {"format": "gptq"}, id="one head"),
    ],
)
def test_nothing_is_said_of_vllm_where_it_is_not_claimed_or_nothing_applies(tiny, kind, settings, choices):
    assert vllm_notes(tiny(kind, **settings), **choices) == []
