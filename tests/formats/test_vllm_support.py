"""What the plan chooses for vLLM and says of it. test_vllm_loader.py holds that against vLLM itself."""

import json
import re
from collections import defaultdict
from pathlib import Path

import pytest

import hubquant
from hubquant.pipeline import calibrating
from support.differences import refused_then_accepted
from support.mirroring import wipe_disk
from support.outputs import read_json
from support.packed_sources import pack_source
from support.tiny import edit_config, read_tensors, rewrite
from support.tiny_hybrids import write_hybrid

EIGHT_HEADS = {"num_attention_heads": 8, "head_dim": 128}
ORDINARY = {"intermediate_size": 512, "head_dim": 128}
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
    (note,) = vllm_notes(tiny(**ORDINARY), format="auto-round", preset=preset)
    assert "NVIDIA" in note
    assert words in note


@either_format
@pytest.mark.parametrize("inputs", [384, 29568])
def test_groups_that_forbid_splitting_get_a_note_whose_remedy_works(tiny, format, inputs):
    source = tiny(intermediate_size=inputs, head_dim=128, num_hidden_layers=1)
    (note,) = vllm_notes(source, format=format)
    assert "cannot split" in note
    assert f"{inputs} inputs of model.layers.0.mlp.down_proj" in note
    assert "For 4 GPUs, convert with --group-size 32" in note
    assert vllm_notes(source, format=format, group_size=32) == []


def test_pipeline_parallelism_is_the_remedy_where_no_group_size_helps(tiny):
    (note,) = vllm_notes(tiny(intermediate_size=96), format="gptq")
    assert "--pipeline-parallel-size" in note


def groups_and_split(source, **choices):
    plan = hubquant.plan(source, **choices)
    return {packing["group_size"] for packing in plan.modules.values()}, plan.artifacts[0].largest_splits.get("vLLM")


@pytest.mark.parametrize("format", ["gptq", "auto-round", "compressed-tensors"])
@pytest.mark.parametrize(
    ("settings", "group", "split"),
    [
        ({"intermediate_size": 1024}, 128, 8),
        ({"intermediate_size": 512}, 64, 8),
        ({"intermediate_size": 768}, 32, 8),
        ({"intermediate_size": 384}, 32, 4),
        ({"intermediate_size": 256, "num_attention_heads": 12, "hidden_size": 384}, 128, 2),
        ({"intermediate_size": 1024, "num_attention_heads": 24, "num_key_value_heads": 6, "hidden_size": 384}, 128, 2),
    ],
    ids=str,
)
def test_default_groups_split_over_eight_where_the_heads_allow_it(tiny, format, settings, group, split):
    assert groups_and_split(tiny(**EIGHT_HEADS | settings), format=format) == ({group}, split)


@pytest.mark.parametrize(
    ("kind", "choices", "split"),
    [
        ("llama", {"format": "gptq", "preset": "3bit"}, None),
        ("mixtral", {"format": "auto-round"}, None),
        ("llama", {"format": "gptq", "group_size": 128}, 2),
    ],
)
def test_groups_stay_large_on_request_or_if_vllm_cannot_load_the_output(tiny, kind, choices, split):
    assert groups_and_split(tiny(kind, **EIGHT_HEADS, intermediate_size=768), **choices) == ({128}, split)


def test_the_split_is_no_larger_than_the_number_of_experts(tiny):
    source = tiny("qwen3_moe", **EIGHT_HEADS, moe_intermediate_size=512, num_experts=6)
    assert groups_and_split(source, format="gptq") == ({128}, 4)


@pytest.mark.slow
def test_measuring_keeps_the_split(tiny):
    source = tiny(**EIGHT_HEADS, intermediate_size=256)
    assert groups_and_split(source, format="auto-round", measure=True, samples=2, seq_len=16)[1] == 8


def test_the_plan_and_the_card_state_the_split(tiny, cli):
    source = tiny(**ORDINARY)
    assert "vLLM (split over up to 4 GPUs)" in " ".join(cli("plan", source, "--format", "gptq").out.split())
    card = (hubquant.convert(source, format="gptq").output / "README.md").read_text()
    assert "| GPUs in vLLM | `--tensor-parallel-size` up to 4. The tests run its loader, but not" in card


@pytest.mark.parametrize("format", ["auto-round", "compressed-tensors"])
def test_a_copy_with_the_earlier_default_groups_is_kept_and_refreshed(tiny, monkeypatch, format):
    source = tiny(**EIGHT_HEADS, intermediate_size=768)
    with monkeypatch.context() as patch:
        patch.setattr("hubquant.formats.served.splitting_group", lambda *arguments: arguments[-1])
        output = hubquant.convert(source, format=format).output
    settings = read_json(output / "config.json")["quantization_config"]
    for _ in ("kept", "refreshed"):
        assert hubquant.convert(source, format=format, preset="4bit,").conversions[0].reused
        edit_config(source, lambda config: config.update(eos_token_id=257))
    config = read_json(output / "config.json")
    assert (config["eos_token_id"], config["quantization_config"]) == (257, settings)
    assert "`--tensor-parallel-size` up to 2" in (output / "README.md").read_text()
    assert hubquant.verify(output, source=source).notes == []


def test_a_mirror_keeps_and_refreshes_a_copy_with_the_earlier_default_groups(tiny, hub, monkeypatch):
    source = tiny(**EIGHT_HEADS, intermediate_size=768)
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    Path("mirror.toml").write_text('namespace = "me"\n[[model]]\nsource = "org/a"\nformat = "gptq"\n')

    def status():
        wipe_disk()
        return hubquant.mirror("mirror.toml", threads=1).results[0].status

    hub.add_repo("org/a", source)
    with monkeypatch.context() as patch:
        patch.setattr("hubquant.formats.served.splitting_group", lambda *arguments: arguments[-1])
        assert status() == "converted"
    assert status() == "up-to-date"
    edit_config(source, lambda config: config.update(eos_token_id=257))
    hub.add_repo("org/a", source)
    assert status() == "refreshed"
    assert json.loads(hub.files("me/a-4bit-gptq")["config.json"])["quantization_config"]["group_size"] == 128


@pytest.mark.parametrize(("preset", "group_size"), [("4bit", 128), ("8bit", 128), ("3bit", 32)])
def test_where_a_sources_groups_are_kept_the_other_modules_get_no_smaller_ones(tiny, preset, group_size):
    pack_source(source := tiny(**EIGHT_HEADS, intermediate_size=768), "down_proj.weight", group=128)
    plan = hubquant.plan(source, format="auto-round", preset=preset)
    assert {packing["group_size"] for packing in plan.modules.values()} == {group_size}
    assert not [note for note in plan.notes if "--group-size" in note]  # That would not change the source's groups.


def test_the_notes_reach_the_card(tiny):
    output = hubquant.convert(tiny(intermediate_size=384), format="auto-round", preset="3bit").output
    card = (output / "README.md").read_text()
    assert "NVIDIA GPU" in card
    assert "over 2 GPUs" in card


@pytest.mark.parametrize(
    ("kind", "settings", "choices"),
    [
        pytest.param("llama", ORDINARY, {"format": "gptq"}, id="ordinary gptq"),
        pytest.param("llama", ORDINARY, {"format": "auto-round"}, id="ordinary auto-round"),
        pytest.param("llama", {}, {"preset": "3bit"}, id="mlx"),
        pytest.param("llama", {}, {"format": "gptq", "preset": "3bit"}, id="a width that vLLM refuses"),
        pytest.param("mixtral", {}, {"format": "auto-round", "preset": "3bit"}, id="a family without vLLM"),
        pytest.param("llama", {}, {"format": "gptq", "set": ["*.down_proj=float"]}, id="uneven but float"),
        pytest.param("llama", {"num_attention_heads": 1, "num_key_value_heads": 1}, {"format": "gptq"}, id="one head"),
    ],
)
def test_nothing_is_said_of_vllm_where_it_is_not_claimed_or_nothing_applies(tiny, kind, settings, choices):
    assert vllm_notes(tiny(kind, **settings), **choices) == []


@pytest.mark.parametrize("kind", ["lfm2", "lfm2_moe", "minimax_m2", "glm4_moe_lite", "kimi_k2"])
def test_gate_and_up_share_their_nvfp4_global_scale_under_any_names(kind):
    def give_each_its_own_peak(tensors):
        for number, name in enumerate(sorted(tensors)):
            tensors[name] = tensors[name] * (1 + number / 64)

    write_hybrid("source", kind)
    rewrite("source", give_each_its_own_peak)
    pairs = defaultdict(list)
    for name, tensor in read_tensors(
        hubquant.convert("source", format="compressed-tensors", preset="nvfp4").output
    ).items():
        if found := re.fullmatch(r"(.*)\.(w1|w3|gate_proj|up_proj)\.weight_global_scale", name):
            pairs[found[1]].append(tensor.item())
    assert kind == "lfm2" or any(".experts." in block for block in pairs)
    assert [block for block, (gate, up) in pairs.items() if gate != up] == []
    assert len({gate for gate, _ in pairs.values()}) == len(pairs) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "choices",
    [
        {"preset": "5.5bpw"},
        {"set": ["*.0.mlp.experts*=8"]},
        {"recipe": "groups.json"},
    ],
    ids=str,
)
def test_gptq_experts_in_several_schemes_are_refused_and_the_remedy_is_claimed(tiny, tmp_path, choices):
    """MoeWNA16 would read all of them in the config's top-level scheme."""
    rule = '{"bits": 4, "group_size": 64, "dynamic": {"+:.*layers.0.mlp.experts.*": {"group_size": 32}}}'
    (tmp_path / "groups.json").write_text(rule)
    source = tiny("qwen3_moe", moe_intermediate_size=384, num_hidden_layers=4)
    result = refused_then_accepted(source, "misread experts", format="gptq", **choices)
    (model,) = result.plan.artifacts
    assert model.runtimes == ["GPTQModel"]
    assert "auto-round" in model.unfit_runtimes["vLLM"]
    assert "--tensor-parallel-size" not in (result.output / "README.md").read_text()
    assert "vLLM" in hubquant.plan(source, format="auto-round", **choices).artifacts[0].runtimes


@pytest.mark.slow
@pytest.mark.parametrize(("format", "expected"), [("gptq", 1), ("auto-round", 2)])
def test_measuring_gives_gptq_experts_one_scheme_where_vllm_would_misread_several(tiny, monkeypatch, format, expected):
    def costs_that_favour_the_first_layer(planned, table):
        def cost(name, scheme):
            if scheme.bits < 4:
                return 1e9
            return (1e3 if ".0.mlp.experts" in name or ".0.mlp.switch" in name else 1.0) * (scheme.bits == 4)

        return {name: {each: cost(name, each) for each in row} for name, row in measured(planned, table).items()}

    measured = calibrating.costs_by_scheme
    monkeypatch.setattr(calibrating, "costs_by_scheme", costs_that_favour_the_first_layer)
    source = tiny("qwen3_moe", moe_intermediate_size=384, num_hidden_layers=4)
    choices = {"preset": "5.5bpw", "group_size": 64, "accept_differences": True}
    plan = hubquant.plan(source, format=format, measure=True, samples=2, seq_len=16, **choices)
    assert len({packing["bits"] for name, packing in plan.modules.items() if ".experts." in name}) == expected
    assert "vLLM" in plan.artifacts[0].runtimes


@pytest.mark.parametrize(
    ("overrides", "bits"), [([], 4), (["*experts*=8"], 8), (["*experts*=float", "*.0.mlp.experts*=8"], 8)]
)
def test_gptq_experts_in_one_scheme_have_it_at_the_top_level(tiny, overrides, bits):
    result = hubquant.convert(tiny("qwen3_moe", num_hidden_layers=4), format="gptq", set=overrides)
    assert "vLLM" in result.plan.artifacts[0].runtimes
    assert read_json(result.output / "config.json")["quantization_config"]["bits"] == bits
