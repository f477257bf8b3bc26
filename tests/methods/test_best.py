"""`--method best`: the two steps that it adds to GPTQ, and that it works wherever GPTQ does."""

from pathlib import Path

import pytest
import torch

import hubquant
from hubquant.calibration.grids import Grids
from hubquant.calibration.method import MethodSettings
from hubquant.calibration.moments import Moments
from hubquant.methods import best_layer
from hubquant.methods.best_solver import CrossCovariance, FitMoments, Problem, RowFeedback, solve
from hubquant.methods.gptq_solver import factorize
from hubquant.quants.integers import Affine
from hubquant.quants.scheme import Scheme
from support.outputs import read_json, weight_files
from support.tiny import rewrite

CPU = torch.device("cpu")
GRIDS = Grids([Affine(Scheme(3, 32), "F32")], CPU)
QUICK = {"samples": 16, "seq_len": 64}


def correlated(tokens, width, seed):
    """A few directions have most of the variance."""
    rng = torch.Generator().manual_seed(seed)
    common = torch.randn(tokens, 4, generator=rng) @ torch.randn(4, width, generator=rng)
    return common + torch.randn(tokens, width, generator=rng)


def moments_of(vectors):
    moments = Moments.empty(vectors.shape[1], True, CPU)
    moments.add(vectors)
    return moments


def problem(inputs, missed, of_outputs=True, rows=None):
    moments, misses = moments_of(inputs), CrossCovariance.empty(inputs.shape[1], missed.shape[1], of_outputs, CPU)
    for start in range(0, len(inputs), 300):
        misses.add(inputs[start : start + 300], missed[start : start + 300], len(inputs) // 2 - start)
    evidence = [FitMoments(moments.sums, moments.tokens, misses, rows)]
    return Problem.all_of(factorize(evidence, 32, MethodSettings()), evidence)[0]


@pytest.mark.parametrize("of_outputs", [True, False])
def test_a_matrix_makes_up_for_what_its_inputs_have_lost(of_outputs):
    exact, weights = correlated(2000, 64, 0), correlated(48, 64, 1)
    ours = exact @ (torch.eye(64) + 0.01 * correlated(64, 64, 2))
    missed = (exact - ours) @ weights.T if of_outputs else exact - ours
    corrected = problem(ours, missed, of_outputs).corrected(weights)
    before, after = ((ours @ each.T - exact @ weights.T).square().sum() for each in (weights, corrected))
    assert after < 0.3 * before


def test_a_matrix_is_not_fitted_to_chance():
    inputs, noise = correlated(256, 64, 0), torch.randn(256, 48, generator=torch.Generator().manual_seed(1))
    plain_fit = torch.linalg.lstsq(inputs, noise).solution
    assert (inputs @ problem(inputs, noise).fit).square().sum() < 0.05 * (inputs @ plain_fit).square().sum()


def test_later_rows_make_up_for_earlier_ones():
    inputs, gradients = correlated(2000, 64, 0), correlated(2000, 60, 1)
    weights, losses = torch.randn(60, 64, generator=torch.Generator().manual_seed(2)), []
    for rows in (None, RowFeedback.of(moments_of(gradients))):
        errors = solve(weights[None], [problem(inputs, torch.zeros(2000, 60), rows=rows)], GRIDS).values()[0] - weights
        losses.append((gradients @ errors @ inputs.T).square().sum())
    assert losses[1] < 0.6 * losses[0]


@pytest.mark.parametrize("value", [0.0, float("inf"), float("nan")])
def test_gradients_that_say_nothing_give_no_feedback(value):
    assert RowFeedback.of(moments_of(torch.full((8, 16), value))) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"preset": "3bit"}),
        ("granitemoe", {"preset": "3bit"}),
        ("qwen3_5_moe", {"preset": "3bit", "format": "auto-round"}),
        ("llama", {"preset": "Q4_0", "format": "gguf"}),
        ("mixtral", {"preset": "nvfp4", "format": "compressed-tensors"}),
    ],
)
def test_best_loses_less_than_measured_gptq_in_no_more_bytes(tiny, kind, options):
    source, kl = tiny(kind), {}
    plain = hubquant.plan(source, **options).weight_bytes
    for method in ("gptq", "best"):
        result = hubquant.convert(source, output=method, method=method, measure=method == "gptq", **QUICK, **options)
        kl[method] = hubquant.evaluate(method, source=source, samples=8, seq_len=64).kl
        assert result.plan.weight_bytes <= plain
    assert kl["best"] < kl["gptq"]
    assert not [note for note in result.plan.notes if "--measure" in note]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "config", "expected"),
    [
        ("llama", {}, [1, 1]),
        ("granitemoe", {"residual_multiplier": 0.25}, [0.25, 0.25]),
        ("qwen3_5_moe", {}, [1, 1]),  # Its shared expert is gated.
        ("gemma3_text", {}, []),  # A norm follows each sublayer.
    ],
)
def test_only_what_is_added_to_the_hidden_state_corrects_its_residual_error(tiny, monkeypatch, kind, config, expected):
    found, gains = [], best_layer.residual_gains
    monkeypatch.setattr(best_layer, "residual_gains", lambda *given: found.append(gains(*given)) or found[-1])
    hubquant.convert(tiny(kind, **config), method="best", samples=2, seq_len=32)
    assert list(found[0].values()) == pytest.approx(expected, rel=0.01)


def test_rows_that_are_almost_zero_stay_so(tiny):
    source = tiny()
    rewrite(source, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].mul_(0.01))
    output = hubquant.convert(source, method="best", preset="2bit", **QUICK).output
    assert hubquant.verify(output, source=source).compared


@pytest.mark.slow
def test_the_manifest_and_the_card_name_the_steps_and_the_manifest_repeats_them(tiny):
    source = tiny()
    hubquant.convert(source, output="first", method="best", preset="3bpw", samples=4, seq_len=32)
    settings, card = read_json(Path("first/hubquant.json"))["settings"], Path("first/README.md").read_text()
    assert settings["measure"]
    assert len(settings["steps"]) == 3
    assert all(step.replace("'", "") in card.replace("'", "").replace("\\", "") for step in settings["steps"])
    assert weight_files(hubquant.convert(source, output="again", recipe="first").output) == weight_files("first")
