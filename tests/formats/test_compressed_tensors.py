"""The files, plans and claims of the compressed-tensors format, without its loaders."""

import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import hubquant
from support.compressed_judges import dequantized
from support.outputs import edit_json, edit_shard, span, weight_files
from support.patches import set_block_size
from support.real_headers import real_checkpoint
from support.scaled import scale_down
from support.tiny import read_tensors, rewrite
from support.tiny_deepseek import write_deepseek

FORMAT = "compressed-tensors"
PRESETS = ["3bit", "fp8", "fp8-block", "nvfp4", "mxfp4"]
TILED = {"intermediate_size": 256}
UP = "model.layers.0.mlp.up_proj"


def convert(source, **choices):
    return hubquant.convert(source, format=FORMAT, **choices)


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_blocks_shards_and_backends_do_not_change_the_tensors(tiny, monkeypatch, preset):
    source = tiny("mixtral", **TILED)
    usual = read_tensors(convert(source, preset=preset, output="usual").output)
    set_block_size(monkeypatch, 3000)
    for backend in ("cpu", "torch", "mlx"):
        result = convert(source, preset=preset, output=backend, shard_size="40kB", backend=backend, device="cpu")
        assert sum(map(len, weight_files(result.output).values())) == result.plan.weight_bytes
        tensors = read_tensors(result.output)
        assert tensors.keys() == usual.keys()
        assert [n for n in usual if not tensors[n].view(torch.uint8).equal(usual[n].view(torch.uint8))] == []


@pytest.mark.slow
@pytest.mark.parametrize("method", ["rtn", "gptq"])
@pytest.mark.parametrize("kind", ["llama", "mixtral", "qwen3_5_moe", "V3"])
def test_what_a_server_fuses_has_one_global_scale(tiny, tmp_path, kind, method):
    source = write_deepseek(tmp_path / "v3", kind) if kind == "V3" else tiny(kind)
    tensors = read_tensors(
        convert(source, preset="nvfp4", method=method, samples=2, seq_len=32, shard_size="30kB").output
    )
    fused = {r"[qkv]_proj$": "qkv", r"(gate_proj|up_proj|w1|w3)$": "gate_up", r"in_proj_(qkv|z)$": "qkvz"}
    fused |= {r"in_proj_[ab]$": "ba", r"(q_a_proj|kv_a_proj_with_mqa)$": "latent"}
    scales = defaultdict(list)
    for name in (name for name in tensors if name.endswith(".weight_global_scale")):
        unit = name.removesuffix(".weight_global_scale")
        for pattern, whole in fused.items():
            unit = re.sub(rf"\.{pattern}", f".{whole}", unit)
        scales[unit].append(tensors[name].item())
    assert sum(len(each) > 1 for each in scales.values()) >= 4
    assert [unit for unit, each in scales.items() if len(set(each)) > 1] == []
    assert len({each[0] for each in scales.values()}) > len(scales) / 3  # And it is not one for the whole model.


def test_the_largest_weight_of_a_fused_set_is_not_clipped(tiny):
    source = tiny()
    rewrite(source, lambda tensors: tensors[f"{UP}.weight"][-1].fill_(-50.0))
    values = dequantized(convert(source, preset="nvfp4").output)[f"{UP}.weight"]
    assert values[-1].tolist() == pytest.approx([-50.0] * values.shape[1], rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "storage"),
    [
        ("fp8-block", {"tile": (128, 128), "dtype": "F32", "declared": True}),
        ("fp8-block", {"tile": (128, 128), "dtype": "F8_E8M0", "declared": True}),
        ("fp8", {"tile": (1, 1024), "dtype": "BF16", "suffix": "_scale"}),
        ("fp8", {"tile": (1024, 1024), "dtype": "F32"}),
        ("mxfp4", {"tile": (1, 32), "dtype": "F8_E8M0", "suffix": ".scale", "bits": 4}),
    ],
)
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_source_in_the_same_scheme_keeps_its_values(tiny, cli, kind, preset, storage):
    source = tiny(kind, num_key_value_heads=4, **TILED)
    values = scale_down(source, **storage)
    result = convert(source, preset=preset)
    written = dequantized(result.output)
    assert [name for name, value in values.items() if not written[name].equal(value.float())] == []
    assert f"{preset} (lossless)" in (result.output / "README.md").read_text()
    assert cli("verify", result.output, "--source", source).status == 0


def test_a_source_in_another_scheme_is_rounded_anew(tiny):
    source = tiny(**TILED)
    values = scale_down(source, (128, 128), "F32", declared=True)
    result = convert(source, preset="fp8")
    name = "model.layers.0.mlp.down_proj.weight"  # It is two tiles wide, so no row has one scale.
    assert not dequantized(result.output)[name].equal(values[name])
    torch.testing.assert_close(dequantized(result.output)[name], values[name], rtol=0.07, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["4bit", "fp8-block", "nvfp4"])
def test_a_streamed_and_relayed_run_resumes_and_gives_the_local_bytes(hub, tiny, preset):
    hub.add_repo("org/model", source := tiny("mixtral", shards=2, **TILED))
    choices = {"preset": preset, "shard_size": "200kB"}
    remote = {"push": True, "repo": "me/copy", "stream": True, "max_disk": "1MB", **choices}
    hub.fail("POST", "copy/commit/main", status=403)
    with pytest.raises(hubquant.HubquantError):
        convert("org/model", **remote)
    hub.log.clear()
    assert not convert("org/model", **remote).kept
    assert not [path for _, path, _ in hub.log if "/commit/hubquant-partial" in path]
    published = {name: data for name, data in hub.files("me/copy").items() if name.endswith(".safetensors")}
    assert published == weight_files(convert(source, **choices).output)


def test_a_mirror_keeps_copies_in_this_format(hub, tiny):
    source = tiny()
    (source / "LICENSE").write_text("Free.")
    hub.add_repo("org/model", source)
    entry = f'[[model]]\nsource = "org/model"\nformat = "{FORMAT}"\npresets = ["nvfp4", "FP8", "4bit"]\n'
    Path("mirror.toml").write_text('namespace = "me"\n' + entry)
    for status in ("converted", "up-to-date"):
        results = {result.repo: result.status for result in hubquant.mirror("mirror.toml").results}
        assert results == {f"me/model-{preset}-{FORMAT}": status for preset in ("nvfp4", "fp8", "4bit")}


@pytest.mark.parametrize(
    ("choices", "runtimes", "reason"),
    [
        ({"preset": "4bit"}, ["transformers", "vLLM"], None),
        ({"preset": "nvfp4"}, ["vLLM"], "global scales"),
        ({"preset": "fp8-block"}, ["vLLM"], "FP8 tiles"),
        ({"set": ["*.1.*.experts.*=8"]}, ["vLLM"], "one scheme"),
        ({"set": ["*.1.*.experts.*=float"]}, ["vLLM"], "one scheme"),
        ({"set": ["*.q_proj=8"]}, ["transformers"], "qkv_proj"),
    ],
)
def test_only_the_runtimes_that_load_this_very_output_are_claimed(tiny, cli, choices, runtimes, reason):
    result = convert(tiny("mixtral", **TILED), **choices)
    artifact, card = result.plan.artifacts[0], (result.output / "README.md").read_text()
    assert artifact.runtimes == runtimes
    assert [reason in why for why in artifact.unfit_runtimes.values()] == ([True] if reason else [])
    assert ("vllm serve" in card) == ("vLLM" in runtimes)
    assert ("import pipeline" in card) == ("transformers" in runtimes)


def test_what_no_loader_can_hold_is_refused_at_planning_time(tiny, cli):
    def plan(source, *flags):
        return cli("plan", source, "--format", FORMAT, *flags)

    source = tiny("mixtral")
    plan(source, "--preset", "mxfp8").refused("--format mlx")
    plan(source, "--preset", "9bit").refused("2, 3, 4, 5, 6, 7, 8")
    plan(source, "--preset", "fp8", "--method", "gptq").refused("nothing to calibrate", "--method rtn")
    plan(source, "--preset", "nvfp4", "--set", "*.q_proj=8").refused("No runtime", "global scales", "qkv_proj")
    plan(source, "--set", "*=float").refused("nothing packed")
    plan(tiny("granitemoe", "granite")).refused("granitemoe", "--format mlx or gptq or auto-round")
    cli("plan", source, "--format", "mlx", "--preset", "nvfp4").refused(f"--format {FORMAT}")


def test_tiles_that_do_not_fit_become_rows_with_a_note(tiny):
    report = hubquant.plan(tiny(), format=FORMAT, preset="fp8-block")
    assert report.modules["model.layers.0.mlp.down_proj"]["mode"] == "fp8"
    assert report.modules["model.layers.0.self_attn.o_proj"]["mode"] == "fp8-block"
    assert [note for note in report.notes if "Tiles of 128 × 128 do not fit" in note]


@pytest.mark.slow
@pytest.mark.parametrize(
    "choices", [{"preset": p} for p in ("3.5bpw", *PRESETS)] + [{"set": ["*.1.*=float", "lm_head=8"]}]
)
@pytest.mark.parametrize("kind", ["llama", "mixtral", "qwen3_5_moe"])
def test_its_config_is_a_recipe_in_and_out(tiny, tmp_path, kind, choices):
    source = tiny(kind)
    result = convert(source, **choices)
    exported = hubquant.plan(source, format=FORMAT, export=FORMAT, **choices)
    assert not [note for note in exported.notes if "cannot express" in note]
    Path("recipe.json").write_text(json.dumps(exported.exported))
    for recipe in (tmp_path / "recipe.json", result.output / "config.json", result.output / "hubquant.json"):
        again = hubquant.plan(source, recipe=recipe)
        assert (again.format, again.modules) == (FORMAT, result.plan.modules), recipe.name


def test_a_config_of_another_tool_is_read_with_notes(tiny):
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 64}
    floats = {"num_bits": 8, "type": "float", "strategy": "channel", "group_size": None}
    groups = {
        "group_0": {"targets": ["Linear"], "weights": weights},
        "attention": {"targets": ["re:.*self_attn.*"], "weights": floats, "input_activations": floats},
    }
    settings = {"quant_method": FORMAT, "config_groups": groups, "ignore": ["lm_head", "model.layers.1.mlp.down_proj"]}
    Path("config.json").write_text(json.dumps({"quantization_config": settings}))
    report = hubquant.plan(tiny(), recipe="config.json")
    assert report.modules[UP] == {"bits": 4, "group_size": 64}
    assert report.modules["model.layers.1.self_attn.q_proj"]["mode"] == "fp8"
    assert not {"lm_head", "model.embed_tokens", "model.layers.1.mlp.down_proj"} & report.modules.keys()
    assert [note for note in report.notes if "activation scheme is not applied" in note]
    assert (
        hubquant.plan("tiny", recipe="config.json", format="mlx").modules["model.layers.1.self_attn.q_proj"]["bits"]
        == 8
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_verify_names_a_changed_scale_and_a_config_that_disagrees(tiny, cli, preset):
    output = convert(source := tiny(**TILED), preset=preset).output
    assert cli("verify", output, "--source", source).status == 0
    edit_json(output / "config.json", lambda config: config["quantization_config"]["ignore"].append(UP))
    cli("verify", output).refused(UP, status=1)
    output = convert(source, preset=preset, output="again").output

    def flip(header, data):
        data[span(header, f"{UP}.weight_scale").start] ^= 1

    edit_shard(output / "model.safetensors", flip)
    cli("verify", output).refused(f"{UP}.weight_scale", status=1)


@pytest.mark.slow
def test_eval_ranks_the_schemes_and_leaves_no_activations_unrounded(tiny):
    source = tiny(max_position_embeddings=64, **TILED)
    results = {preset: convert(source, preset=preset, eval=True) for preset in ("fp8-block", "nvfp4", "3bit")}
    assert 0 < results["fp8-block"].evaluation.kl < results["nvfp4"].evaluation.kl < results["3bit"].evaluation.kl
    cards = {preset: (result.output / "README.md").read_text() for preset, result in results.items()}
    assert [preset for preset, card in cards.items() if "activations" in card] == []


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["4bit", "fp8-block", "nvfp4"])
def test_a_real_mixture_plans_with_a_short_config(tmp_path, preset):
    source = real_checkpoint(tmp_path / "real", "Qwen3.5-35B-A3B")
    report = hubquant.plan(source, format=FORMAT, preset=preset, export=FORMAT)
    assert "vLLM" in report.artifacts[0].runtimes
    assert len(json.dumps(report.exported)) < 10_000


def test_a_packed_head_is_named_even_in_the_base_scheme(tiny):
    settings = hubquant.plan(tiny(), format=FORMAT, preset="8bit", set=["lm_head=8"], export=FORMAT).exported
    assert settings["config_groups"]["group_0"]["targets"] == ["Linear", "re:.*lm_head$"]


def test_the_hub_is_not_told_to_offer_a_loader_that_would_be_wrong(tiny):
    assert "library_name: vllm" in (convert(tiny("mixtral"), preset="nvfp4").output / "README.md").read_text()


@pytest.mark.parametrize("preset", ["fp8", "nvfp4", "8bit"])
def test_a_config_as_a_recipe_gives_its_name_and_no_warning(tiny, preset):
    source = tiny(tied=True, intermediate_size=256)
    result = convert(source, preset=preset)
    again = hubquant.plan(source, recipe=result.output / "config.json")
    assert (again.name, again.notes) == (result.plan.name, result.plan.notes)


@pytest.mark.parametrize(
    ("choices", "words"),
    [
        ({"preset": "4bit"}, "cannot split this model"),
        ({"preset": "fp8-block"}, "--preset fp8."),
        ({"preset": "mxfp4"}, "Blackwell"),
        ({"preset": "3bit", "set": ["*.o_proj=5", "*.[qkv]_proj=6"]}, "3, 5 and 6 bits"),
    ],
)
def test_the_plan_says_what_limits_vllm(tiny, choices, words):
    notes = hubquant.plan(tiny("qwen3_moe", moe_intermediate_size=384), format=FORMAT, **choices).notes
    assert [note for note in notes if words in note]


def test_measuring_keeps_a_plan_that_some_runtime_loads(tiny):
    report = hubquant.plan(tiny("qwen3_moe"), format=FORMAT, measure=True, set=["*q_proj=8"], samples=2, seq_len=32)
    assert report.artifacts[0].runtimes == ["transformers"]


def test_a_dialect_without_the_number_type_is_refused(tiny, cli):
    cli("plan", tiny(), "--format", FORMAT, "--preset", "fp8", "--export", "optiq").refused("optiq", "number types")
