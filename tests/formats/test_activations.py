"""The presets whose activations a runtime rounds: their scales, their smoothing, and their evaluation."""

import os
import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

import hubquant
from hubquant.calibration import importance_pass
from hubquant.calibration.input_rounding import round_inputs
from hubquant.calibration.runner import Runner
from hubquant.model.smoothing import Smoothing, choose_steps
from hubquant.plugin_tools import loading
from hubquant.quants.scheme import INPUT_ROUNDINGS
from support import calibrating
from support.compressed_judges import dequantized, loaded_logits
from support.outputs import edit_json, read_json, weight_files
from support.tiny import edit_config, read_tensors, rewrite
from support.tiny_hybrids import write_hybrid
from support.torch_judges import TOKENS
from support.vllm_sources import write_for_vllm

pytestmark = [pytest.mark.defaults, pytest.mark.slow]

W4A4, QUICK = "nvfp4-w4a4", {"calibration": "seen.txt", "samples": 4, "seq_len": 64}
FP4_RANGE, HEADROOM = 448 * 6, 2


@pytest.fixture(autouse=True)
def _texts_and_no_cache(_in_a_fresh_folder):
    calibrating.write_texts()
    forget_importances()


def forget_importances():
    shutil.rmtree(Path(os.environ["HUBQUANT_CACHE"], "importances"), ignore_errors=True)


def convert(source, preset, **options):
    return hubquant.convert(source, preset=preset, **{"output": preset, **QUICK, **options})


def windows(folder, seed):
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(calibrating.prose(seed)).ids
    return torch.tensor(ids[: 4 * 64]).view(4, 64)


def input_scales(folder):
    tensors = read_tensors(folder).items()
    return {name.rpartition(".")[0]: each.item() for name, each in tensors if name.endswith(".input_global_scale")}


def smoothings(folder):
    return read_json(Path(folder, "hubquant.json"))["measurements"].get("smoothings", [])


def with_outliers(source):
    """Make two channels of each normed state, and of each dense MLP, forty times as large. Their readers undo that."""

    def edit(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("input_layernorm.weight", "post_attention_layernorm.weight", "up_proj.weight")):
                tensor[3:5] *= 40
            if name.endswith("proj.weight") and "o_proj" not in name:
                tensor[:, 3:5] /= 40

    rewrite(source, edit)
    return source


@pytest.mark.parametrize("scheme", INPUT_ROUNDINGS, ids=lambda scheme: scheme.mode)
def test_inputs_are_rounded_as_in_compressed_tensors(scheme):
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    name = {"fp8": "FP8_DYNAMIC", "fp8-block": "FP8_BLOCK", "int8": "W8A8", W4A4: "NVFP4"}[scheme.mode]
    arguments = preset_name_to_scheme(name, ["Linear"]).input_activations
    inputs = torch.randn(2, 40, 256, generator=torch.Generator().manual_seed(0)) ** 3
    inputs *= torch.logspace(-3, 1, 40)[:, None]  # Some groups get subnormal scales, and some are clipped.
    inputs[0, 0] = 0
    global_scale = torch.tensor([32.0]) if scheme.mode == W4A4 else None
    scales, zeros = compute_dynamic_scales_and_zp(inputs, arguments, None, global_scale)
    expected = fake_quantize(inputs, scales, zeros, arguments, global_scale=global_scale)
    rounded = round_inputs(inputs, replace(INPUT_ROUNDINGS[scheme], global_scale=32.0))
    assert not rounded.equal(inputs)
    torch.testing.assert_close(rounded, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("method", ["auto", "gptq"])
def test_an_activation_scale_is_twice_the_peak_that_a_hook_sees(tiny, method):
    source, peaks = tiny(), {}
    result = convert(source, W4A4, method=method, shard_size="30kB")
    model = loading.load_in_transformers(source)[0].float()
    for name, module in model.named_modules():
        if name.endswith("proj"):
            module.register_forward_pre_hook(lambda _, x, name=name: peaks.update({name: x[0].abs().max().item()}))
    with torch.no_grad():
        model(windows(source, 0))
    expected = {name: FP4_RANGE / HEADROOM / peak for name, peak in peaks.items()}
    assert input_scales(result.output) == pytest.approx(expected, rel=0.03)  # The pass may run in bfloat16.
    assert np.isfinite(loaded_logits(result.output, rounds_activations=True)).all()
    assert hubquant.verify(result.output, source=source).compared


def test_an_expert_that_saw_no_token_gets_its_layers_scale(tiny, monkeypatch):
    source, counts, add = tiny("qwen3_moe", num_experts=16), [], importance_pass._InputSquares.add_expert
    monkeypatch.setattr(importance_pass._InputSquares, "add_expert", lambda *a: counts.append(a[2].tokens) or add(*a))
    by_layer = defaultdict(set)
    for name, scale in input_scales(convert(source, W4A4, samples=1, seq_len=2, calibration=None).output).items():
        if ".experts." in name:
            by_layer[name.partition(".experts.")[0], "down" in name].add(scale)
    assert counts.count(0) > len(counts) / 2
    assert len(by_layer) >= 2
    for preset in (W4A4, "int8"):
        assert hubquant.plan(source, preset=preset).artifacts[0].runtimes == ["vLLM"]
    assert all(len(scales) == 1 and 0 < min(scales) < np.inf for scales in by_layer.values())


def test_a_module_outside_the_layers_keeps_float_inputs_and_an_evaluation_says_if_it_missed_one(tmp_path):
    source, name = write_for_vllm(tmp_path / "gemma", "gemma4_text"), "model.per_layer_model_projection"
    result = convert(source, W4A4)
    assert result.plan.modules[name]["mode"] == "nvfp4"
    assert input_scales(result.output)
    assert name in convert(source, "int8", eval="unseen.txt").evaluation.notes[0]


@pytest.mark.parametrize("preset", ["fp8", "int8", W4A4])
def test_evaluation_gives_the_loss_that_transformers_has_with_rounded_activations(tiny, preset):
    source = with_outliers(tiny(dtype="float32", tied=False))
    options = {"calibration": None} if preset == "fp8" else {}
    result = convert(source, preset, eval="unseen.txt", **options)
    tokens, exact = windows(source, 1), loading.load_in_transformers(source)[0]

    def kl(folder):
        copy = loading.load_in_transformers(folder, "auto")[0]
        with torch.no_grad():
            p, q = (model(tokens).logits[:, :-1].float().log_softmax(-1) for model in (exact, copy))
        return (p.exp() * (p - q)).sum(-1).mean().item()

    expected = kl(result.output)
    assert result.evaluation.kl == pytest.approx(expected, rel=0.1)
    assert "Activations were rounded too" in (result.output / "README.md").read_text()
    foreign = Path(shutil.copytree(result.output, "foreign", ignore=shutil.ignore_patterns("hubquant.json")))
    for folder in (result.output, foreign):
        again = hubquant.evaluate(folder, source=source, text="unseen.txt", samples=4, seq_len=64)
        assert again.kl == pytest.approx(result.evaluation.kl, rel=0.02)

    def make_static(config):
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"]["dynamic"] = False

    edit_json(foreign / "config.json", make_static)
    weights_only = hubquant.evaluate(foreign, source=source, text="unseen.txt", samples=4, seq_len=64)
    assert weights_only.kl < 0.85 * expected
    assert "Only the weights" in weights_only.notes[0]


def test_experts_inputs_are_rounded_whether_or_not_their_layer_is_held(tiny, monkeypatch):
    source, layer, found = tiny("qwen3_moe"), Runner.layer, []
    output = convert(source, W4A4, set=["*self_attn*=float"]).output
    for apart in (False, True):
        monkeypatch.setattr(Runner, "layer", lambda *a, apart=apart: layer(*a[:4], apart, *a[5:]))
        found.append(hubquant.evaluate(output, source=source, text="unseen.txt", samples=4, seq_len=64))
    monkeypatch.setattr("hubquant.calibration.input_rounding.round_inputs", lambda inputs, rounding: inputs)
    weights_only = hubquant.evaluate(output, source=source, text="unseen.txt", samples=4, seq_len=64)
    assert found[0].kl == pytest.approx(found[1].kl, rel=0.02)
    assert found[0].kl > 1.2 * weights_only.kl
    assert not [note for each in found for note in each.notes if "also rounds" in note]


def test_smoothing_removes_most_of_what_outliers_cost(tiny):
    source = with_outliers(tiny(dtype="float32"))
    smoothed = convert(source, "int8")
    plain = hubquant.convert(source, preset="int8", method="rtn", output="plain")
    assert calibrating.evaluate(smoothed, source).kl < calibrating.evaluate(plain, source).kl / 10
    assert "LoRA" in (smoothed.output / "README.md").read_text()
    assert not smoothings(plain.output)


def test_a_refreshed_copy_still_says_that_it_is_smoothed(tiny):
    output = convert(source := tiny(), "int8").output
    made = smoothings(output)
    edit_config(source, lambda config: config.update(eos_token_id=257))
    assert convert(source, "int8").refreshed
    assert smoothings(output) == made != []
    assert "LoRA" in (output / "README.md").read_text()


@pytest.mark.parametrize(
    ("kind", "producers"),
    [
        ("llama", {"input_layernorm", "post_attention_layernorm", "up_proj"}),
        ("phi3", {"input_layernorm", "post_attention_layernorm", "gate_up_proj"}),
        ("gemma3", {"input_layernorm", "pre_feedforward_layernorm", "up_proj"}),
        ("qwen3_moe", {"input_layernorm", "post_attention_layernorm"}),
        ("qwen3_5_moe", {"input_layernorm", "post_attention_layernorm", "up_proj"}),
    ],
)
def test_a_smoothed_model_computes_what_its_source_does(tiny, monkeypatch, kind, producers):
    def at_random(squares, limits):  # A tiny model has no outliers of its own.
        return choose_steps(np.random.default_rng(0).choice([1.0, 1.0, 1.0, 16.0], len(squares)), limits)

    monkeypatch.setattr("hubquant.calibration.smoothing_search.choose_steps", at_random)
    source = tiny(kind, dtype="float32")
    output = convert(source, "int8").output
    assert {each["producer"].removesuffix(".weight").rpartition(".")[2] for each in smoothings(output)} == producers
    expected = loading.run_in_torch(loading.load_in_transformers(source)[0], TOKENS[0])

    def error(folder):
        decoded = Path(shutil.copytree(folder, f"{folder}-decoded"))  # transformers loads no INT8 experts.
        rewrite(decoded, lambda tensors: tensors.clear() or tensors.update(dequantized(folder)))
        edit_json(decoded / "config.json", lambda config: config.pop("quantization_config"))
        logits = loading.run_in_torch(loading.load_in_transformers(decoded)[0], TOKENS[0])
        return np.median(np.linalg.norm(logits - expected, axis=-1) / np.linalg.norm(expected, axis=-1))

    plain = hubquant.convert(source, preset="int8", method="rtn", output="plain").output
    assert error(output) < 3 * error(plain)  # Needless factors of 2 make the grid up to twice as coarse.
    assert hubquant.verify(output, source=source).compared
    edit_json(output / "hubquant.json", lambda manifest: manifest["measurements"].pop("smoothings"))
    with pytest.raises(hubquant.VerificationError):
        hubquant.verify(output, source=source)


def test_what_an_indexer_may_read_is_not_smoothed(tmp_path):
    write_hybrid(source := tmp_path / "v32", "deepseek_v32")
    producers = [each["producer"] for each in smoothings(convert(source, "int8").output)]
    assert any("kv_a_layernorm" in producer or "up_proj" in producer for producer in producers)
    assert not any("input_layernorm" in producer or "q_a_layernorm" in producer for producer in producers)


def test_a_bias_or_another_grid_rules_smoothing_out(tiny):
    source = with_outliers(tiny(dtype="float32", mlp_bias=True))
    found = smoothings(convert(source, "int8", set=["*.0.self_attn.[qkv]_proj=4"]).output)
    norms = ("0.post_attention_layernorm", "1.input_layernorm", "1.post_attention_layernorm")
    assert [each["producer"] for each in found] == [f"model.layers.{norm}.weight" for norm in norms]


@pytest.mark.parametrize("is_relayed", [False, True])
@pytest.mark.parametrize("preset", [W4A4, "int8"])
def test_a_resumed_run_that_measures_otherwise_agrees_with_the_finished_shards(
    tiny, hub, monkeypatch, preset, is_relayed
):
    from hubquant.pipeline import shard_maker

    source, importance, compare = (
        with_outliers(tiny()),
        importance_pass._InputSquares.importance,
        shard_maker.compare_with_source,
    )
    options = {"shard_size": "1kB", "output": "out", "eval": False}
    options |= {"push": True, "repo": "me/out", "max_disk": "100MB"} if is_relayed else {}

    def failing_at_k(folder, format, contents, *rest):
        if any(placed.weight.id == "model.layers.1.self_attn.k_proj" for placed in contents):
            raise OSError("The disk is gone.")
        return compare(folder, format, contents, *rest)

    def otherwise(sums, weight):
        found = importance(sums, weight)
        return replace(found, peak=1.1 * found.peak, sums=found.sums * np.resize([1, 1, 50], weight.columns))

    usual = read_tensors(convert(source, preset, output="usual").output)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="is gone"):
        patch.setattr(shard_maker, "compare_with_source", failing_at_k)
        convert(source, preset, **options)
    forget_importances()
    for state in list(Path("out").rglob("1.npz")):
        state.unlink()
    monkeypatch.setattr(importance_pass._InputSquares, "importance", otherwise)
    convert(source, preset, **options)
    for name, data in hub.files("me/out").items() if is_relayed else ():
        Path("out").mkdir(exist_ok=True)
        Path("out", name).write_bytes(data)
    resumed = read_tensors(Path("out"))
    if preset == W4A4:
        names = [f"model.layers.1.self_attn.{each}_proj.input_global_scale" for each in "qkv"]
        assert {resumed[name].item() for name in names} == {usual[names[0]].item()}
    else:
        name = "model.layers.1.self_attn.k_proj.weight"
        assert dequantized(Path("out"))[name].allclose(dequantized(Path("usual"))[name], rtol=0.1, atol=0.01)
        assert not resumed[name].equal(usual[name])
        assert smoothings("out") == smoothings("usual")
    assert hubquant.verify("out", source=source).compared


def test_a_ladder_and_the_cache_give_the_bytes_of_single_conversions(tiny, monkeypatch):
    source, presets = with_outliers(tiny()), [W4A4, "int8", "4bit"]
    options = {"format": "compressed-tensors", **QUICK}
    alone = [weight_files(hubquant.convert(source, preset=each, output=each, **options).output) for each in presets]
    for folder in ("cached", "fresh"):
        with monkeypatch.context() as patch:
            if folder == "cached":
                patch.setattr(Runner, "layer", lambda *_, **__: pytest.fail("The model was run."))
            ladder = hubquant.convert(source, preset=",".join(presets), output=folder, **options)
        assert [weight_files(rung.output) for rung in ladder.conversions] == alone
        forget_importances()
    again = hubquant.convert(source, preset=",".join(presets), output="fresh", **options)
    assert all(rung.kept for rung in again.conversions)
    assert smoothings(again.conversions[1].output) == smoothings("int8") != []


def test_what_cannot_measure_activations_is_refused_before_any_work(tiny, cli):
    source = tiny()
    cli("convert", source, "--preset", W4A4, "--method", "rtn").refused("Leave --method rtn out", "--preset nvfp4")
    cli("convert", source, "--preset", "int8", "--method", "gptq").refused("Leave --method out")
    for file in source.glob("tokenizer*"):
        file.unlink()
    cli("convert", source, "--preset", W4A4, "-o", "out").refused("no tokenizer", "--preset nvfp4")
    assert not Path("out").exists()
    assert hubquant.convert(source, preset="int8").plan.method == "rtn"


@given(
    st.lists(st.floats(0, 1e30), min_size=1, max_size=40).filter(lambda squares: max(squares) > 1e-30),
    st.text("abc=/", max_size=20),
)
def test_factors_are_bounded_and_a_damaged_record_is_refused(squares, damaged):
    squares = np.where(np.array(squares) > 1e-30, squares, 0)
    factors = Smoothing("norm", (), 0, choose_steps(squares)).factors(len(squares))
    assert factors.min() == 1
    assert factors.max() <= 64
    with pytest.raises(hubquant.InputError, match="damaged"):
        Smoothing("norm", (), 0, damaged).factors(len(squares))
