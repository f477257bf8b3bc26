"""Which type each tensor of a GGUF file gets, and what llama.cpp computes with it."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import hubquant
from hubquant.formats.gguf.mixes import MIXES, WIDENED_MIXES
from hubquant.quants.codebook_types import CODEBOOK_TYPES
from support.gguf_judges import decoded, distance_from, first_file, keys_in, run, tensors_in, types_in
from support.judges import load_in_transformers, relative_error
from support.packed_sources import pack_source
from support.tiny import write_tiny

WIDE = {"hidden_size": 256, "intermediate_size": 256}
CALIBRATION = {"samples": 8, "seq_len": 64}
SHAPES = {
    "deep": ("llama", {**WIDE, "num_hidden_layers": 17, "num_key_value_heads": 1}),
    "tied and narrow": ("granitemoe", {"num_hidden_layers": 8}),
    "eight experts": ("mixtral", {**WIDE, "num_local_experts": 8}),
    "fused": ("phi3", {**WIDE, "num_hidden_layers": 3, "rope_scaling": None}),
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A checkpoint whose rows the blocks of 256 divide."""
    return write_tiny(tmp_path_factory.mktemp("models") / "wide", "llama", **WIDE)


@pytest.fixture(scope="module", params=SHAPES)
def source_and_floats(request, tmp_path_factory):
    (kind, settings), folder = SHAPES[request.param], tmp_path_factory.mktemp("models")
    source = write_tiny(folder / "model", kind, **settings)
    return source, first_file(hubquant.convert(source, format="gguf", preset="bf16", output=folder / "floats"))


def convert(source, **choices):
    return first_file(hubquant.convert(source, format="gguf", **choices))


def matrix_types(file):
    return Counter(kind for kind in types_in(file).values() if kind != "F32")


def errors_in(file, floats):
    """Each tensor's relative distance from the same one in a file of floats."""
    exact = {name: decoded(tensor) for name, tensor in tensors_in(floats).items()}
    return {name: relative_error(decoded(tensor), exact[name]) for name, tensor in tensors_in(file).items()}


@pytest.mark.slow
@pytest.mark.parametrize("label", [label for label, mix in MIXES.items() if mix.base not in CODEBOOK_TYPES])
def test_a_label_has_the_types_that_llama_quantize_gives_it(source_and_floats, label):
    source, floats = source_and_floats
    widening = ("--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0") if label in WIDENED_MIXES else ()
    run("llama-quantize", *widening, floats, "peer.gguf", WIDENED_MIXES.get(label, label), 1)
    file = convert(source, preset=label)
    assert types_in(file) == types_in("peer.gguf")
    assert keys_in(file)["general.file_type"] == keys_in("peer.gguf")["general.file_type"]
    assert file.stat().st_size <= Path("peer.gguf").stat().st_size
    ours, peers = errors_in(file, floats), errors_in("peer.gguf", floats)
    assert [name for name in ours if ours[name] > 1.1 * peers[name]] == []


@pytest.mark.parametrize(("preset", "most"), [("Q8_0", 0.04), ("Q5_K_M", 0.2), ("IQ4_XS", 0.35)])
def test_llama_cpp_runs_the_packed_file(wide, preset, most):
    assert distance_from(load_in_transformers(wide), wide, convert(wide, preset=preset)) < most


@pytest.mark.slow
@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_value_heads_are_reordered_in_packed_matrices_too(tiny, method):
    source = tiny("qwen3_5_text", **WIDE, linear_key_head_dim=64)
    file = convert(source, preset="Q6_K", method=method, **CALIBRATION)
    assert types_in(file)["blk.0.ssm_out.weight"] == "Q6_K"
    assert max(errors_in(file, convert(source, preset="bf16")).values()) < 0.05


def test_the_default_is_q4_k_m_and_a_label_may_have_any_case(wide):
    assert convert(wide) == Path("wide-GGUF/wide-Q4_K_M.gguf") == convert(wide, preset="q4_k_m")
    assert matrix_types(convert(wide, preset="bf16")).keys() == {"BF16"}
    assert Path("wide-GGUF/README.md").read_text().count("Plain rounding") == 1


@pytest.mark.parametrize(("preset", "kinds"), [("3bit", {"Q3_K"}), ("6bit", {"Q6_K"}), ("4.5bpw", {"Q4_K", "Q5_K"})])
def test_widths_choose_among_the_types(wide, preset, kinds):
    assert matrix_types(convert(wide, preset=preset)).keys() == kinds


@pytest.mark.parametrize("size", [450_000, 600_000])
def test_a_size_counts_the_whole_file(wide, size):
    assert 0.9 * size < convert(wide, size=f"{size // 1000}kB").stat().st_size <= size


def test_set_takes_a_type_a_width_or_float_by_either_name(wide):
    found = types_in(convert(wide, set=["*.attn_q=iq4_xs", "*.gate_proj=2", "blk.1.ffn_up=float"]))
    names = ("blk.0.attn_q", "blk.0.ffn_gate", "blk.1.ffn_up", "blk.0.ffn_up")
    assert [found[f"{name}.weight"] for name in names] == ["IQ4_XS", "Q2_K", "BF16", "Q4_K"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--format", "gguf", "--preset", "TQ2_0"], ["TQ2_0", "Q2_K"]),
        (["--format", "gguf", "--set", "*.attn_q=Q9_K"], ["Q9_K", "Q4_K"]),
        (["--format", "gguf", "--group-size", "64"], ["--group-size"]),
        (["--format", "gguf", "--preset", "bf16", "--dtype", "float16"], ["two float types"]),
        (["--format", "mlx", "--preset", "Q4_K_M"], ["gguf"]),
        (["--set", "*.q_proj=Q4_K"], ["The mlx format has the bit widths"]),
    ],
)
def test_a_choice_that_the_format_lacks_is_refused(wide, cli, flags, words):
    cli("plan", wide, *flags).refused(*words)


def test_the_plan_says_what_narrow_rows_cost(tiny):
    report = hubquant.plan(tiny(), format="gguf", preset="Q4_K_M")
    (note,) = (note for note in report.notes if note.startswith("Q4_K (4.5 bits)"))
    assert "get Q5_0 (5.5 bits)" in note
    assert "kB" in note


def test_a_file_is_a_recipe_for_its_own_types(wide):
    first = convert(wide, preset="Q3_K_M", set=["*.attn_k=IQ4_NL"])
    convert(wide, preset="Q8_0")
    assert types_in(convert(wide, recipe=first, output="again")) == types_in(first)


def test_mxfp4_experts_keep_their_values(tiny):
    source = tiny("gpt_oss-mxfp4")
    stored = tensors_in(convert(source))["blk.1.ffn_down_exps.weight"]
    expected = load_in_transformers(source).model.layers[1].mlp.experts.down_proj.mT
    assert stored.tensor_type.name == "MXFP4"
    assert torch.equal(torch.tensor(decoded(stored)), expected.float())


def test_a_release_in_four_bit_integers_keeps_its_values_as_q4_0(tiny):
    values = pack_source(source := tiny())
    stored = tensors_in(convert(source, preset="Q4_0"))["blk.1.ffn_up.weight"]
    assert np.array_equal(decoded(stored), values["model.layers.1.mlp.up_proj.weight"])


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["Q2_K", "IQ4_XS"])
def test_calibration_loses_less_in_the_same_bytes(wide, preset):
    methods = ("rtn", "imatrix", "gptq")
    results = [
        hubquant.convert(wide, format="gguf", preset=preset, method=method, output=method, **CALIBRATION)
        for method in methods
    ]
    plain, weighted, corrected = (
        hubquant.evaluate(method, source=wide, samples=4, seq_len=64).kl for method in methods
    )
    assert corrected < min(plain, weighted)
    assert weighted < 1.05 * plain  # Random weights have no channels that stand out.
    assert len({first_file(result).stat().st_size for result in results}) == 1
    assert len({first_file(result).read_bytes() for result in results}) == len(methods)


def test_measuring_chooses_other_types_in_no_more_bytes(wide):
    plain = convert(wide, preset="Q3_K_M", output="plain")
    measured = convert(wide, preset="Q3_K_M", measure=True, **CALIBRATION)
    assert types_in(measured) != types_in(plain)
    assert 0.95 * plain.stat().st_size < measured.stat().st_size <= plain.stat().st_size
