"""Conversions to GGUF's codebook types: their mixes, where their importances come from, and what is refused."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hubquant
from hubquant.formats.gguf.mixes import MIXES
from hubquant.pipeline import defaults
from hubquant.pipeline.preparing import prepare
from hubquant.pipeline.writing.resources import Resources
from hubquant.quants.codebook_types import CODEBOOK_TYPES
from support.gguf_judges import (
    decoded,
    distance_from,
    first_file,
    keys_in,
    require_llama_cpp,
    run,
    tensors_in,
    types_in,
)
from support.imatrices import made_up_entries, write_gguf
from support.judges import load_in_transformers, relative_error
from support.plugins import install_module
from support.tiny import rewrite, write_tiny
from support.tiny_hybrids import CONFIGS, write_hybrid

LABELS = [label for label, mix in MIXES.items() if mix.base in CODEBOOK_TYPES]
WIDE = {"hidden_size": 256, "intermediate_size": 256}
SHORT = {"samples": 2, "seq_len": 32}
SHAPES = {
    "deep": ("llama", {**WIDE, "num_hidden_layers": 17, "num_key_value_heads": 1}),
    "tied and narrow": ("granitemoe", {"num_hidden_layers": 8}),
    "eight experts": ("mixtral", {**WIDE, "num_local_experts": 8, "num_hidden_layers": 3}),
    "fused": ("phi3", {**WIDE, "num_hidden_layers": 3, "rope_scaling": None}),
    "shared experts": (
        "qwen3_5_moe_text",
        {"hidden_size": 256, "num_hidden_layers": 16, "linear_key_head_dim": 64, "moe_intermediate_size": 256},
    ),
}


def prepared(folder, kind, **settings):
    """Returns a source, its file in floats, and a matrix for it."""
    (write_hybrid if kind in CONFIGS else write_tiny)(source := folder / "model", kind, **settings)
    floats = first_file(hubquant.convert(source, format="gguf", preset="bf16", output=folder / "floats"))
    return source, floats, write_gguf(folder / "matrix.gguf", made_up_entries(floats))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("models"), "llama", **WIDE)


@pytest.fixture(scope="module", params=SHAPES)
def shaped(request, tmp_path_factory):
    kind, settings = SHAPES[request.param]
    return prepared(tmp_path_factory.mktemp("models"), kind, **settings)


def convert(source, **choices):
    return hubquant.convert(source, format="gguf", **choices)


@pytest.mark.slow
@pytest.mark.parametrize("label", LABELS)
def test_a_label_has_the_types_that_llama_quantize_gives_it(shaped, label):
    source, floats, matrix = shaped
    require_llama_cpp()
    command = ["llama-quantize", "--dry-run", "--imatrix", matrix, floats, label]  # A real run takes far longer.
    log = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stderr
    theirs = {name: kind.upper() for name, kind in re.findall(r"\] (\S+) +- \[.*-> .*\((\w+)\)", log)}
    file = first_file(convert(source, preset=label, imatrix=matrix))
    assert {name: kind for name, kind in types_in(file).items() if kind not in ("F32", "BF16")} == theirs
    usage = subprocess.run(["llama-quantize", "--help"], capture_output=True, text=True).stdout
    assert re.search(rf" {keys_in(file)['general.file_type']} +or +{label} ", usage)


@pytest.mark.parametrize("kind", CODEBOOK_TYPES)
def test_llama_cpp_checks_and_runs_each_type_and_verify_accepts_it(wide, kind):
    source, _, matrix = wide
    file = first_file(convert(source, preset="Q8_0", set=[f"blk.1.ffn_down={kind}"], imatrix=matrix))
    assert types_in(file)["blk.1.ffn_down.weight"] == kind
    hubquant.verify(file, source=source)
    run("llama-debug", "--model", file, "--prompt", "a", "--check-tensors", "--threads", 1)
    model = load_in_transformers(source)
    weight = model.model.layers[1].mlp.down_proj.weight
    weight.data = weight.new_tensor(decoded(tensors_in(file)["blk.1.ffn_down.weight"]))
    assert distance_from(model, source, file) < 0.04


def test_value_heads_are_reordered():
    source, floats, matrix = prepared(Path(), "qwen3_5_text", **WIDE, linear_key_head_dim=64)
    stored = tensors_in(first_file(convert(source, preset="IQ3_XXS", imatrix=matrix)))["blk.0.ssm_out.weight"]
    assert stored.tensor_type.name == "IQ3_XXS"
    assert relative_error(decoded(stored), decoded(tensors_in(floats)["blk.0.ssm_out.weight"])) < 0.4


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--preset", "IQ2_M", "--method", "rtn"], ["IQ2_S needs importances", "Leave --method out", "--imatrix"]),
        (["--set", "*.attn_q=IQ1_S", "--method", "rtn"], ["IQ1_S needs importances"]),
        (["--preset", "IQ3_M", "--method", "autoround"], ["autoround cannot work on codebooks", "IQ3_S", "gptq"]),
        (["--preset", "1.5bpw", "--method", "autoround", "--measure"], ["autoround cannot work on codebooks"]),
        (["--preset", "1bpw"], ["Choose from 1.1bpw to 8bpw."]),
        (["--preset", "1.5bpw", "--format", "mlx"], ["Choose from 2bpw to 8bpw, or use --format gguf."]),
        (["--size", "300kB", "--method", "rtn"], ["needs importances", "allow more than --size 300kB"]),
    ],
)
@pytest.mark.parametrize("command", ["plan", "convert"])
def test_a_method_that_does_not_suit_is_refused_before_any_work(wide, cli, without_the_model, command, flags, words):
    cli(command, wide[0], "--format", "gguf", *flags).refused(*words)
    assert not Path("model-GGUF").exists()


TUNED_GPTQ = """
from hubquant.methods.gptq import Gptq
from hubquant.plugin import Method, hookimpl

class Renamed(Gptq):
    name = "renamed"

class Tuned(Gptq):
    name = "tuned"
    round_stack = Method.round_stack

@hookimpl
def hubquant_methods():
    return [Renamed(), Tuned()]
"""


def test_a_subclass_that_rounds_in_its_own_way_is_kept_from_codebooks(wide, cli, tmp_path, monkeypatch):
    install_module(tmp_path / "site", monkeypatch, "tuned", TUNED_GPTQ)
    cli("plan", wide[0], "--preset", "IQ2_M", "--method", "tuned").refused("tuned cannot work on codebooks")
    assert cli("plan", wide[0], "--preset", "Q2_K", "--method", "tuned").status == 0
    assert cli("plan", wide[0], "--preset", "IQ2_M", "--method", "renamed").status == 0


def test_iq3_s_needs_no_importances(wide):
    result = convert(wide[0], preset="IQ3_S", method="rtn")
    assert "IQ3_S" in types_in(first_file(result)).values()
    assert any("--method best loses far less" in note for note in result.plan.notes)


def test_narrow_rows_fall_back_and_then_need_no_importances(tiny):
    report = hubquant.plan(
        tiny(hidden_size=128, head_dim=32, intermediate_size=64), format="gguf", preset="IQ2_XS", method="rtn"
    )
    (note,) = (note for note in report.notes if note.startswith("IQ2_XS (2.3125 bits)"))
    assert "get IQ4_NL (4.5 bits), which adds" in note


def test_matrices_without_importances_are_rounded_soundly_with_a_note(wide):
    source, floats, _ = wide
    entries = made_up_entries(floats)
    entries["blk.0.ffn_up.weight"][0][:] = 0
    result = convert(source, preset="IQ2_XS", set=["token_embd=IQ2_XS"], imatrix=write_gguf("x.gguf", entries))
    for name in ("token_embd", "blk.0.ffn_up"):
        assert any(note.startswith("Rounded plainly") and name in note for note in result.plan.notes)
        stored, exact = (decoded(tensors_in(file)[f"{name}.weight"]) for file in (first_file(result), floats))
        assert relative_error(stored, exact) < 0.35


def test_a_matrix_without_any_data_is_refused(wide):
    source, floats, _ = wide
    entries = {name: (sums * np.nan, counts) for name, (sums, counts) in made_up_entries(floats).items()}
    with pytest.raises(hubquant.InputError, match=r"needs importances, and all those in x\.gguf"):
        convert(source, preset="IQ2_XS", imatrix=write_gguf("x.gguf", entries))


@pytest.mark.parametrize(("factor", "words"), [(1e12, "too large"), (1e-12, "too small")])
def test_weights_out_of_range_are_refused(wide, tiny, factor, words):
    rewrite(source := tiny(**WIDE), lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].mul_(factor))
    with pytest.raises(hubquant.InputError, match=rf"layers\.1\.mlp\.up_proj.*{words}"):
        convert(source, preset="IQ1_S", imatrix=wide[2])


def test_a_file_is_a_recipe_for_its_own_types(wide):
    source, _, matrix = wide
    first = first_file(convert(source, preset="IQ1_M", imatrix=matrix))
    assert types_in(first_file(convert(source, recipe=first, imatrix=matrix, output="again"))) == types_in(first)


def codebooks_in(result):
    return set(types_in(first_file(result)).values()) & set(CODEBOOK_TYPES)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    write_tiny(source := tmp_path_factory.mktemp("models") / "deep", "llama", **WIDE, num_hidden_layers=40)
    return source


class TestUnderTwoBits:
    def plan(self, source, **choices):
        return hubquant.plan(source, format="gguf", method="imatrix", **choices)

    def test_the_size_rises_with_the_bpw_and_only_there_are_codebooks(self, deep):
        presets = [1.1, 1.3, 1.5, 1.7, 1.95, 2, 2.5]
        plans = [self.plan(deep, preset=f"{bpw}bpw") for bpw in presets]
        assert [plan.weight_bytes for plan in plans] == sorted({plan.weight_bytes for plan in plans})
        for bpw, plan in zip(presets, plans, strict=True):
            assert bpw <= plan.bpw < bpw + 0.2
            types = {scheme for role in plan.artifacts[0].roles for scheme in role.schemes}
            assert bool(types & set(CODEBOOK_TYPES)) == (bpw < 2)

    def test_a_large_head_gets_no_codebook(self, tiny):
        plan = self.plan(tiny(**WIDE, vocab_size=4096, tie_word_embeddings=False), preset="1.1bpw")
        assert [list(role.schemes) for role in plan.artifacts[0].roles if role.role == "head"] == [["Q2_K"]]

    @pytest.mark.parametrize("share", [0.75, 0.85, 0.99])
    def test_a_size_is_nearly_filled(self, deep, share):
        size = int(share * self.plan(deep, preset="2bpw").weight_bytes)
        assert 0.93 * size < self.plan(deep, size=size).weight_bytes <= size


@pytest.mark.slow
class TestWithErrorFeedback:
    @pytest.mark.parametrize("method", ["gptq", "best"])
    def test_llama_cpp_runs_a_label_that_keeps_its_mix_and_loses_less_than_by_importances(self, wide, method):
        Path("text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 60)
        Path("other.txt").write_text("The lazy dog jumps over the quick brown fox. " * 20)
        options = {"preset": "IQ2_M", "calibration": "text.txt", "eval": "other.txt", "samples": 8, "seq_len": 32}
        searched, fed = (convert(wide[0], method=name, output=name, **options) for name in ("imatrix", method))
        assert types_in(first_file(fed)) == types_in(first_file(searched))
        assert fed.evaluation.kl < 0.7 * searched.evaluation.kl
        hubquant.verify(first_file(fed), source=wide[0])
        run("llama-debug", "--model", first_file(fed), "--prompt", "a", "--check-tensors", "--threads", 1)

    def test_value_heads_are_reordered(self):
        source, floats, _ = prepared(Path(), "qwen3_5_text", **WIDE, linear_key_head_dim=64)
        stored = tensors_in(first_file(convert(source, preset="IQ3_XXS", method="gptq", **SHORT)))
        exact = tensors_in(floats)["blk.0.ssm_out.weight"]
        assert relative_error(decoded(stored["blk.0.ssm_out.weight"]), decoded(exact)) < 0.4

    @pytest.mark.parametrize(
        ("preset", "method", "has_codebooks"),
        [
            ("2.2bpw", "gptq", True),
            ("2.2bpw", "imatrix", True),
            ("2.2bpw", "autoround", False),
            ("Q2_K", "gptq", False),
        ],
    )
    def test_measuring_chooses_codebooks_unless_the_label_or_the_method_has_none(
        self, wide, preset, method, has_codebooks
    ):
        tuning = {"iters": 1, "batch_size": 2} if method == "autoround" else {}
        result = convert(wide[0], preset=preset, method=method, measure=True, **SHORT, **tuning)
        assert bool(codebooks_in(result)) == has_codebooks
        assert result.plan.weight_bytes <= hubquant.plan(wide[0], format="gguf", preset=preset).weight_bytes

    def test_a_search_for_a_loose_limit_ends_below_two_bits(self, wide):
        result = convert(wide[0], max_kl=1.9, **SHORT)
        assert result.plan.bpw < 2
        assert codebooks_in(result)


@pytest.mark.slow
@pytest.mark.defaults
class TestTheDefault:
    @pytest.mark.parametrize(("allowed", "method"), [(1e9, "gptq"), (0, "imatrix")])
    def test_calibrates_however_long_that_takes(self, wide, monkeypatch, allowed, method):
        monkeypatch.setattr(defaults, "seconds_allowed", lambda *_: allowed)
        assert hubquant.plan(wide[0], format="gguf", preset="IQ2_M").method == method

    def test_on_a_given_text_has_a_loss_that_grows_as_the_size_falls(self, wide):
        Path("text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 9)
        losses = []
        for preset in ("IQ3_XXS", "IQ2_XS", "IQ1_S"):
            result = convert(wide[0], preset=preset, calibration="text.txt", **SHORT)
            assert result.plan.method == "gptq"
            losses.append(hubquant.evaluate(first_file(result), source=wide[0], **SHORT).kl)
        assert 0 < losses[0] < losses[1] < losses[2]

    def test_is_refused_where_the_model_cannot_run_and_a_ladder_makes_its_other_rungs(self, wide, cli, monkeypatch):
        monkeypatch.setattr(defaults, "find_spec", lambda name: None)
        cli("convert", wide[0], "--format", "gguf", "--preset", "IQ2_M").refused("--imatrix", "torch is not installed")
        assert not Path("model-GGUF").exists()
        assert cli("convert", wide[0], "--format", "gguf", "--preset", "IQ2_M,IQ3_M").status
        assert [file.name for file in Path("model-GGUF").glob("*.gguf")] == ["model-IQ3_M.gguf"]

    def test_keeps_to_importances_when_the_disk_makes_other_rungs_round_plainly(self, wide):
        resources = Resources()
        plans = [prepare(wide[0], None, {"preset": preset}, hubquant.Progress()) for preset in ("IQ2_M", "Q2_K")]
        *_, last = defaults.alternatives_with_less_disk(
            [defaults.with_defaults(each, resources) for each in plans], "", resources
        )
        assert [planned.method.name for planned in last] == ["imatrix", "rtn"]

    def test_uses_importances_if_gptq_fails(self, wide, monkeypatch):
        monkeypatch.setattr("hubquant.methods.gptq_solver.sweep", lambda *_, **__: 1 / 0)
        assert convert(wide[0], preset="IQ2_M", samples=3, seq_len=32).plan.method == "imatrix"

    def test_fails_with_its_calibration_and_does_not_round_plainly(self, wide, monkeypatch):
        monkeypatch.setattr("hubquant.calibration.runner.Runner.layer", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            convert(wide[0], preset="IQ2_M", samples=5, seq_len=32)  # No other test has cached these importances.
        assert not list(Path().glob("model-GGUF/*.gguf"))

    def test_in_a_mirror_fails_only_the_copy_that_needs_importances(self, wide, hub, monkeypatch):
        monkeypatch.setattr(defaults, "find_spec", lambda name: None)
        hub.add_repo("org/a", {file.name: file.read_bytes() for file in wide[0].iterdir()} | {"LICENSE": b"Free."})
        model = 'source = "org/a"\nformat = "gguf"\npresets = ["IQ2_M", "Q4_0"]'
        Path("mirror.toml").write_text(f'namespace = "me"\n[[model]]\n{model}')
        statuses = [result.status for result in hubquant.mirror("mirror.toml").results]
        assert statuses.count("converted") == 1
        assert [name for name in hub.files("me/a-GGUF") if name.endswith(".gguf")] == ["a-Q4_0.gguf"]
