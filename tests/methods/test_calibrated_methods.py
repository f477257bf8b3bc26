"""Calibrated methods and measured widths, on tiny models."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hubquant
from hubquant.calibration.batching import Batching
from hubquant.calibration.grids import Grids, Rounded
from hubquant.calibration.method import MethodSettings
from hubquant.calibration.moments import Moments
from hubquant.methods.gptq_solver import factorize, sweep
from hubquant.planning.allocation import Candidate, allocate
from hubquant.quants.integers import Affine
from hubquant.quants.scheme import Scheme
from support import judges
from support.calibrating import QUICK, convert, evaluate, write_texts
from support.outputs import edit_json, read_json, weight_files
from support.patches import set_calibration_dtype
from support.tiny import rewrite
from support.tiny_deepseek import write_deepseek

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _texts(_in_a_fresh_folder):
    write_texts()


def says(result, *words):
    return any(all(word in note for word in words) for note in result.plan.notes)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["mlx", "gptq", "auto-round"])
def test_every_method_beats_plain_rounding_in_the_same_bytes_and_says_that_it_ran(tiny, format):
    source = tiny()
    results = {method: convert(source, method, format=format) for method in ("rtn", "imatrix", "gptq", "autoround")}
    kl = {method: evaluate(result, source).kl for method, result in results.items()}
    assert max(kl["gptq"], kl["autoround"]) < 0.85 * kl["imatrix"]
    assert kl["imatrix"] < kl["rtn"]
    assert len({result.plan.weight_bytes for result in results.values()}) == 1
    for method, result in results.items():
        card = (result.output / "README.md").read_text()
        assert ("calibrated on 8 × 64 tokens of seen.txt" in card) == (method != "rtn") != ("Plain rounding" in card)
        if format != "mlx":
            assert read_json(result.output / "config.json")["quantization_config"]["meta"]["method"] == method


@pytest.mark.parametrize(("dtype", "agreement"), [(torch.float32, 0.99), (torch.bfloat16, 0.9)])
def test_the_sweep_is_textbook_gptq(monkeypatch, dtype, agreement):
    """Against the usual form with the inverse Hessian, given the same ranges. The last block is a short one."""
    monkeypatch.setattr("hubquant.methods.gptq_solver.fastest_dtype", lambda _: dtype)
    rng = torch.Generator().manual_seed(0)
    inputs = torch.randn(1200, 288, generator=rng) @ torch.randn(288, 288, generator=rng)
    weights, hessian = torch.randn(16, 288, generator=rng), inputs.T @ inputs
    (factor,) = factorize([Moments(hessian, 10**9)], 32, MethodSettings())
    ours = sweep(weights[None], [factor], Grids([Affine(Scheme(3, 32), "F32")], CPU))[0]

    order, damped = factor.order, hessian + torch.diag(0.01 * hessian.diagonal() + 0.05 * hessian.diagonal().mean())
    assert (order.view(9, 32) // 32).unique(dim=1).shape == (9, 1)
    assert order[0] == hessian.diagonal().argmax()
    upper = torch.linalg.cholesky(torch.linalg.inv(damped[order][:, order].double()), upper=True)
    left, codes = weights[:, order].double(), torch.zeros(16, 288)
    for k, column in enumerate(order):
        scale, bias = ours.scales[:, column // 32, 0], ours.biases[:, column // 32, 0]
        codes[:, column] = ((left[:, k] - bias) / scale).round().clamp(0, 7)
        left[:, k:] -= ((left[:, k] - codes[:, column] * scale - bias) / upper[k, k])[:, None] * upper[k, k:]
    assert (codes == ours.codes.flatten(1)).float().mean() > agreement


def test_damping_rises_until_a_hessian_can_be_factored_and_leaves_the_others_alone():
    singular = torch.ones(32, 32) + 0.1 * (torch.ones(32, 32) - torch.eye(32))
    moments = [Moments(hessian, 10**9) for hessian in (singular, -torch.eye(32), singular + torch.eye(32))]
    mended, hopeless, sound = factorize(moments, 32, MethodSettings())
    (alone,) = factorize(moments[2:], 32, MethodSettings())
    assert mended.damping == pytest.approx(0.1, abs=0.011)
    assert hopeless is None
    assert sound.damping == MethodSettings().damping
    torch.testing.assert_close(sound.L, alone.L)


@pytest.mark.parametrize("method", ["imatrix", "gptq", "autoround"])
def test_idle_experts_dead_channels_and_singular_hessians_give_finite_output(tiny, method):
    def starve(tensors):
        tensors["model.layers.0.block_sparse_moe.gate.weight"].zero_()  # Every token picks the same experts.
        tensors["model.layers.1.input_layernorm.weight"][:40] = 0
        tensors["model.layers.0.input_layernorm.weight"].zero_()

    source = tiny("mixtral")
    rewrite(source, starve)
    result = convert(source, method, samples=1)
    assert np.isfinite(judges.mlx_logits(result.output, range(9))).all()
    # autoround tunes a layer's experts together, and has no shared moments for the idle ones.
    assert says(result, "Rounded plainly", "expert") == (method == "autoround")
    assert says(result, "Rounded plainly", "singular Hessian", "layers.0.self_attn") == (method == "gptq")
    assert says(result, "Rounded plainly") == ("Rounded plainly" in (result.output / "README.md").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gptq", "autoround"])
def test_the_manifest_and_the_cards_command_repeat_a_calibration(tiny, cli, method):
    source = tiny("granitemoe", name="path/to/tiny")
    first = convert(source, method).output
    command = next(line for line in (first / "README.md").read_text().splitlines() if line.startswith("hubquant conv"))
    assert cli(*shlex.split(command)[1:], "-o", "by-card").status == 0
    hubquant.convert(source, output="by-recipe", recipe=first, calibration="seen.txt")
    assert weight_files("by-card") == weight_files("by-recipe") == weight_files(first)
    assert (first / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["imatrix", "gptq", "autoround", "best"])
def test_the_batches_of_experts_and_the_place_of_the_states_change_nothing(tiny, monkeypatch, method):
    source, results = tiny("qwen3_moe"), []
    for batching in (Batching(8, 99, holds_states=True, holds_layers=True), Batching(8, 3)):
        monkeypatch.setattr("hubquant.calibration.devices.Budget.batching", lambda *_, fixed=batching: fixed)
        results.append(weight_files(convert(source, method).output))
    assert results[0] == results[1]


def test_a_recipes_method_and_settings_become_the_defaults(tiny):
    source = tiny()
    recipe = {"quant_method": "auto-round", "bits": 4, "nsamples": 6, "batch_size": 2, "gradient_accumulate_steps": 3}
    Path("r.json").write_text(json.dumps(recipe))
    settings = read_json(hubquant.convert(source, recipe="r.json", iters=2, seq_len=32).output / "hubquant.json")[
        "settings"
    ]
    assert settings.items() >= {"method": "autoround", "samples": 6, "batch_size": 2, "accumulation": 3}.items()
    assert says(hubquant.convert(source, recipe="r.json", method="rtn"), "asks for calibration (autoround)")

    meta = {"damp_percent": 0.2, "act_group_aware": False, "fallback": {"threshold": "2%"}}
    Path("r.json").write_text(json.dumps({"quant_method": "gptq", "bits": 3, "meta": meta}))
    settings = read_json(hubquant.convert(source, recipe="r.json", **QUICK).output / "hubquant.json")["settings"]
    assert settings.items() >= {"method": "gptq", "damping": 0.2, "group_aware": False, "fewest_tokens": 0.02}.items()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "format"), [("granitemoe", "mlx"), ("qwen3_5", "mlx"), ("mixtral", "auto-round")])
def test_measured_widths_lose_less_in_no_more_bytes(tiny, kind, format):
    source, options = tiny(kind), {"preset": "2.5bpw", "format": format, "set": ["*.0.*up_proj=8"] * (format == "mlx")}
    by_rule, measured = (
        convert(source, "imatrix", **options),
        convert(source, "imatrix", measure=True, output="m", **options),
    )
    assert 0.97 * by_rule.plan.weight_bytes < measured.plan.weight_bytes <= by_rule.plan.weight_bytes
    assert evaluate(measured, source).kl < 0.95 * evaluate(by_rule, source).kl
    assert measured.plan.artifacts[0].runtimes == by_rule.plan.artifacts[0].runtimes
    assert sum(map(len, weight_files("m").values())) == measured.plan.weight_bytes
    assert all(
        v["bits"] == 8
        for n, v in measured.plan.modules.items()
        if format == "mlx" and "layers.0." in n and "up_proj" in n
    )


def test_a_ladder_of_presets_costs_one_measurement(tiny, cli):
    source = tiny()
    flags = ["--measure", "--calibration", "seen.txt", "--samples", 8, "--seq-len", 64]
    first, second = cli("plan", source, "--size", "300kB", "--json", *flags), cli("convert", source, "--json", *flags)
    assert "Measuring on 8 × 64 tokens needs about" in first.err
    assert "cached" not in first.err
    assert "cached" in second.err
    assert "Measuring" not in second.err
    assert "2 layers" in second.err
    assert 290_000 < first.json["weight_bytes"] <= 300_000
    assert second.json["method"] == "imatrix"
    assert "cached" not in cli("plan", tiny(seed=1), *flags).err


@given(
    st.lists(st.lists(st.tuples(st.integers(1, 99), st.floats(0, 9)), min_size=1, max_size=5), max_size=5),
    st.integers(0, 300),
)
def test_allocation_keeps_to_its_budget_and_takes_the_best_when_it_can(fused_groups, spare):
    options = [[Candidate(*pair, scheme=pair) for pair in group] for group in fused_groups]
    budget = sum(min(group)[0] for group in fused_groups) + spare
    assert sum(size for size, _ in allocate(options, budget)) <= budget
    assert [cost for _, cost in allocate(options, 999)] == [min(cost for _, cost in group) for group in fused_groups]


@pytest.mark.slow
def test_an_fp8_source_is_calibrated_and_evaluated(tmp_path):
    source = write_deepseek(tmp_path / "v3", "V3")
    plain, calibrated = convert(source, "rtn"), convert(source, "gptq")
    assert evaluate(calibrated, source).kl < evaluate(plain, source).kl
    assert says(calibrated, "Rounded plainly", "embed_q")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"method": "gptq"}, torch.float32),
        ({"method": "autoround", "format": "auto-round"}, torch.float32),
        ({"method": "imatrix", "measure": True}, torch.bfloat16),
        ({"method": "best"}, torch.bfloat16),
    ],
)
def test_deepseek_v4_calibrates(tmp_path, monkeypatch, options, dtype):
    set_calibration_dtype(monkeypatch, dtype)
    source = write_deepseek(tmp_path / "v4", "V4-Flash")
    plain, calibrated = convert(source, "rtn", format=options.get("format", "mlx")), convert(source, **options)
    assert evaluate(calibrated, source).kl < 0.9 * evaluate(plain, source).kl
    assert not says(calibrated, "as modules")


@pytest.mark.parametrize("flags", ["--method gptq", "--measure", "--eval"])
def test_what_transformers_cannot_run_is_refused_at_once(tmp_path, cli, flags):
    outcome = cli("convert", write_deepseek(tmp_path / "v41", "V4.1-Flash"), "-o", "out", *flags.split())
    outcome.refused("transformers cannot run deepseek_v41", "--method rtn")
    assert not Path("out").exists()


def test_plan_refuses_a_calibration_that_convert_would(tmp_path, cli):
    cli("plan", write_deepseek(tmp_path / "source", "V4.1-Flash"), "--method", "gptq").refused("transformers cannot")


def every_row_but_the_last(scales):
    return torch.cat([scales[:, :-1] * 0, scales[:, -1:]], 1)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["mlx", "gptq"])
@pytest.mark.parametrize("damage", [lambda x: x * 1000, lambda x: x / 100, lambda x: -x, every_row_but_the_last])
def test_wrong_calibrated_weights_end_the_conversion(tiny, monkeypatch, format, damage):
    pack = Grids.start_packing

    def damaged(grid, rounded):
        return pack(grid, Rounded(rounded.codes, damage(rounded.scales), damage(rounded.biases)))

    monkeypatch.setattr(Grids, "start_packing", damaged)
    with pytest.raises(hubquant.VerificationError, match="differs from the source"):
        convert(tiny(), "gptq", format=format)


def test_the_solver_gets_no_strided_view(tiny, monkeypatch):
    solve, contiguous = torch.linalg.solve_triangular, set()

    def watched(*tensors, **settings):
        contiguous.update(tensor.is_contiguous() for tensor in tensors)
        return solve(*tensors, **settings)

    monkeypatch.setattr(torch.linalg, "solve_triangular", watched)
    convert(tiny(), "gptq")
    assert contiguous == {True}


@pytest.mark.parametrize(("backend", "device"), [("cpu", "cuda:0"), ("mlx", "mps"), ("torch", "gpu")])
def test_the_model_runs_on_a_device_that_the_kernels_lack(tiny, monkeypatch, backend, device):
    asked = []
    monkeypatch.setattr("hubquant.calibration.session.pick_device", lambda name, _: asked.append(name) or CPU)
    monkeypatch.setattr("hubquant.calibration.devices.pick_device", lambda *_: CPU)  # The check before any work.
    assert convert(tiny(), "imatrix", backend=backend, device=device).verification.compared
    assert asked == [device]


def test_a_model_whose_layers_were_removed_calibrates(tiny):
    source = tiny("qwen3")
    edit_json(source / "config.json", lambda config: config.update(layer_types=["full_attention"] * 5))
    assert convert(source, "imatrix").plan.method == "imatrix"


def test_gpt_oss_is_not_said_to_be_unknown_to_transformers(tiny):
    source = tiny("gpt_oss")
    notes = hubquant.plan(source, method="gptq").notes + convert(source, "gptq").plan.notes
    assert [note for note in notes if "transformers, which" in note] == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--method awq", "rtn, imatrix, gptq, autoround"),
        ("--method rtn --measure", "--method imatrix"),
        ("--method gptq --preset mxfp4", "no integer grid"),
        ("--method gptq --samples 0", "1 or more"),
        ("--method gptq --calibration absent.txt", "not a file"),
        ("--method gptq --calibration seen.txt", "needs 65,536 tokens"),
    ],
)
def test_an_impossible_calibration_is_refused(tiny, cli, flags, words):
    cli("convert", tiny(), *flags.split()).refused(words)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["4bit", "8bit"])
def test_a_short_tuning_is_no_worse_than_plain_rounding(tiny, preset):
    source = tiny()
    plain, tuned = convert(source, "rtn", preset=preset), convert(source, "autoround", preset=preset, iters=2)
    assert evaluate(tuned, source).kl < evaluate(plain, source).kl


@pytest.mark.slow
def test_no_method_is_claimed_that_had_nothing_to_do(tiny):
    result = convert(tiny(), "gptq", set=["*_proj=float", "lm_head=float"])
    assert result.plan.method == "rtn"
    assert "Plain rounding" in (result.output / "README.md").read_text()
    result = convert(tiny("qwen3_5"), "imatrix", measure=True, set=["*=4"])
    assert says(result, "nothing to choose")
    assert "measured cost" not in (result.output / "README.md").read_text()
    assert read_json(result.output / "mtp/hubquant.json")["settings"]["method"] == "rtn"
    assert says(hubquant.convert(tiny("qwen3_5"), recipe=result.output), "seen.txt", "bundled text takes its place")


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "lm_head.weight"])
@pytest.mark.parametrize("flags", ["--method gptq", "--measure"])
def test_a_weight_that_is_not_finite_is_named(tiny, cli, name, flags):
    source = tiny()
    rewrite(source, lambda tensors: tensors[name][3, 3].fill_(float("nan")))
    cli("convert", source, "--samples", 2, "--seq-len", 32, *flags.split()).refused(name, "NaN")


def test_what_is_not_text_or_has_no_tokenizer_is_refused(tiny, cli):
    source = tiny("qwen2")
    Path("ids.jsonl").write_text('{"id": 1, "source": "web"}\n' * 99)
    cli("convert", source, "--measure", "--calibration", "ids.jsonl", "--samples", 4, "--seq-len", 32).refused(
        "same few"
    )
    for file in source.glob("tokenizer*"):
        file.unlink()
    cli("convert", source, "--measure").refused("tokenizer did not load")


def test_a_kernel_that_the_config_names_is_neither_fetched_nor_passed_on(hub, tiny):
    source = tiny(cache_implementation="static")
    edit_json(source / "config.json", lambda config: config.update(attn_implementation="me/kernel"))
    output = hubquant.convert(source, method="imatrix", samples=2, seq_len=16).output
    assert hub.log == []
    assert "me/kernel" not in (config := (output / "config.json").read_text())
    assert "static" in config
