"""The planner, on real models' headers and on tiny checkpoints."""

import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hubquant
from hubquant.plugin import Architecture, Module, Part, Role
from hubquant.text import parse_size
from support.outputs import weight_files
from support.published_recipes import optiq_122b
from support.real_headers import real_checkpoint
from support.tiny import write_tiny
from support.tiny_deepseek import write_deepseek

WIDTHS = (2, 3, 4, 5, 6, 8)


def linears(report):
    return {name: v for name, v in report.modules.items() if "embed_tokens" not in name and not name.startswith("mtp.")}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("moe"), "qwen3_5_moe")


def test_the_rule_gives_the_published_122b_recipe(tmp_path):
    recipe = optiq_122b()
    report = hubquant.plan(real_checkpoint(tmp_path / "122b", "Qwen3.5-122B-A10B"), preset="2.5bpw")
    assert linears(report) == recipe["per_layer"]
    assert len(recipe["per_layer"]) == 613
    assert report.bpw == 2.500170325457317
    assert report.disk_bpw == pytest.approx(3.009762, abs=1e-6)
    assert report.dropped == {}
    assert [artifact.folder for artifact in report.artifacts] == ["", "mtp"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "bpw"),
    [("35B-A3B", 2.506547432000979), ("9B", pytest.approx(2.626, abs=5e-4)), ("0.8B", pytest.approx(2.573, abs=5e-4))],
)
def test_the_rule_and_its_guard_agree_with_optiq_on_other_sizes(tmp_path, model, bpw):
    assert hubquant.plan(real_checkpoint(tmp_path / "model", f"Qwen3.5-{model}"), preset="2.5bpw").bpw == bpw


def experts(layers):
    return [Module(f"layers.{n}.experts", Role.ROUTED_EXPERT, Part.TEXT, n, 100) for n in range(layers)]


def test_the_rule_walks_in_from_both_ends_and_breaks_ties_by_name():
    bits = Architecture().bits(experts(14), 2.7, WIDTHS)
    # Layers 0, 13, 1 and 12, then "11" before "2". The guard takes every third layer of the rest.
    assert [layer for layer in range(14) if bits[f"layers.{layer}.experts"] == 4] == [0, 1, 2, 5, 8, 11, 12, 13]


@given(st.lists(st.integers(1, 10**9), min_size=1, max_size=3), st.floats(2, 8))
def test_a_mean_is_reached_and_passed_by_less_than_one_step(sizes, bpw):
    """With three layers at most, the guard has no run to break."""
    modules = [Module(f"m{n}", Role.FEED_FORWARD, Part.TEXT, n, size) for n, size in enumerate(sizes)]
    bits = Architecture().bits(modules, bpw, WIDTHS)
    mean = sum(bits[module.name] * module.size for module in modules) / sum(sizes)
    assert bpw <= mean < bpw + 2 * max(sizes) / sum(sizes)
    assert set(bits.values()) <= set(WIDTHS)
    assert len(set(bits.values())) <= 2


@pytest.mark.parametrize(
    ("preset", "widths"), [("2.5bpw", {2, 4}), ("3bpw", {3}), ("3.5bpw", {3, 4}), ("4.5bpw", {4, 5}), ("7bpw", {6, 8})]
)
def test_a_mean_mixes_the_widths_around_it(moe, preset, widths):
    assert {packing["bits"] for packing in linears(hubquant.plan(moe, preset=preset)).values()} == widths


def test_one_width_leaves_routers_and_gates_precise(moe):
    modules = hubquant.plan(moe, preset="3bit", drop=["mtp"]).modules
    assert all((v["bits"] == 8) == name.endswith(("mlp.gate", "shared_expert_gate")) for name, v in modules.items())
    assert Counter(packing["bits"] for packing in modules.values()).keys() == {3, 8}


def test_embedding_and_drafter_never_fall_to_two_bits(moe):
    report = hubquant.plan(moe, preset="2bpw")
    assert report.bpw == 2
    assert min(v["bits"] for name, v in report.modules.items() if name not in linears(report)) == 4
    assert min(v["bits"] for name, v in hubquant.plan(moe, preset="2bit").modules.items() if "mtp." in name) == 4


@pytest.mark.slow
@settings(max_examples=12)
@given(share=st.floats(0, 1))
def test_a_size_is_a_ceiling_that_is_nearly_filled(moe, share):
    options = {"set": ["*lm_head=8"]}
    least, most = (hubquant.plan(moe, preset=p, **options).artifacts[0].weight_bytes for p in ("2bpw", "8bpw"))
    size = int(least + share * (most - least))
    assert 0.95 * size < hubquant.plan(moe, size=size, **options).artifacts[0].weight_bytes <= size


def test_the_smallest_size_that_is_offered_can_be_had(moe, cli):
    outcome = cli("plan", moe, "--size", "1kB")
    outcome.refused("cannot be reached", "from", " to ")
    least = re.search(r"\((\d+) bytes\)", outcome.err)[1]
    assert cli("plan", moe, "--size", least, "--json").json["bpw"] == 2


def test_later_sets_win_and_the_drafter_has_its_own_names(moe):
    modules = hubquant.plan(moe, set=["*down_proj=6", "*layers.1.*=3", "mtp.*=5", "*lm_head=float"]).modules
    assert modules["language_model.model.layers.0.mlp.switch_mlp.down_proj"]["bits"] == 6
    assert modules["language_model.model.layers.1.mlp.switch_mlp.down_proj"]["bits"] == 3
    assert modules["mtp.layers.0.mlp.switch_mlp.down_proj"]["bits"] == 5
    assert "language_model.lm_head" not in modules


def test_a_width_that_the_group_does_not_divide_gets_a_smaller_group_or_stays_float(tiny):
    report = hubquant.plan(tiny(intermediate_size=96), group_size=128)
    assert report.modules["model.layers.0.mlp.down_proj"]["group_size"] == 32
    assert report.modules["model.layers.0.mlp.up_proj"]["group_size"] == 128
    assert any("96" in note and "groups of 32" in note and "down_proj" in note for note in report.notes)
    report = hubquant.plan(tiny(intermediate_size=80))
    assert "model.layers.0.mlp.down_proj" not in report.modules
    assert any("stay float" in note for note in report.notes)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--preset 1.5bpw", "2bpw to 8bpw"),
        ("--preset 9bpw", "2bpw to 8bpw"),
        ("--preset 7bit", "2, 3, 4, 5, 6, 8"),
        ("--preset q4_k_m --format mlx", "--format gguf"),
        ("--preset small", "2.5bpw"),
        ("--preset 4bit --size 1GB", "only one"),
        ("--size lots", "40GB"),
        ("--shard-size 0", "positive"),
        ("--group-size 48", "32, 64 or 128"),
        ("--set down_proj=4", "matches no module"),
        ("--set *down_proj=7", "2, 3, 4, 5, 6, 8"),
        ("--set *down_proj", "PATTERN=BITS"),
        ("--set vision_tower.*=4", "must stay float"),
        ("--drop nothing.*", "matches no tensor"),
        ("--drop *layers.0.mlp*", "cannot load without"),
        ("--revision main", "is a folder"),
    ],
)
def test_an_impossible_choice_is_answered_with_what_is_possible(moe, cli, arguments, words):
    cli("plan", moe, *arguments.split()).refused(words)


@pytest.mark.parametrize("drop", [["vision", "mtp"], ["model.visual.*", "mtp.*"]])
def test_dropped_parts_are_listed_and_not_written(moe, drop):
    result = hubquant.convert(moe, drop=drop)
    (names,) = result.plan.dropped.values()
    assert {name.split(".")[0] if name.startswith("mtp") else name.split(".")[1] for name in names} == {"mtp", "visual"}
    assert list(weight_files(result.output)) == ["model.safetensors"]
    assert b"vision_tower" not in weight_files(result.output)["model.safetensors"]


@pytest.mark.slow
@settings(max_examples=10)
@given(bpw=st.floats(2, 8), shard=st.integers(1, 600_000), group=st.sampled_from([32, 64, 128]))
def test_every_file_has_exactly_its_planned_size(moe, tmp_path_factory, bpw, shard, group):
    options = {"preset": f"{bpw:.2f}bpw", "shard_size": shard, "group_size": group}
    planned = hubquant.plan(moe, **options)
    files = weight_files(hubquant.convert(moe, output=tmp_path_factory.mktemp("out"), **options).output)
    sizes = {f"{a.folder}/{file}".lstrip("/"): size for a in planned.artifacts for file, size in a.shards.items()}
    assert {file: len(data) for file, data in files.items()} == sizes
    assert sum(sizes.values()) == planned.weight_bytes


@pytest.mark.parametrize(("text", "size"), [("40GB", 40 * 10**9), ("1.5 gib", 3 << 29), ("512M", 512 * 10**6), (7, 7)])
def test_sizes_read_as_people_write_them(text, size):
    assert parse_size(text, "--size") == size


def widths(report, ending):
    return {packing["bits"] for name, packing in report.modules.items() if name.endswith(ending)}


def test_set_takes_the_names_of_the_sources_fused_tensors(moe, tmp_path):
    report = hubquant.plan(moe, set=["*.gate_up_proj=6"], drop=["mtp"])
    assert [widths(report, f"switch_mlp.{name}_proj") for name in ("gate", "up", "down")] == [{6}, {6}, {4}]
    assert widths(hubquant.plan(moe, set=["*up_proj=6"]), "switch_mlp.gate_proj") == {4}
    report = hubquant.plan(write_deepseek(tmp_path / "v3", "V3"), set=["*.kv_b_proj=6"])
    assert widths(report, ("embed_q", "unembed_out")) == {6}


@pytest.mark.parametrize(
    ("settings", "format", "words"),
    [
        ({"tied": True}, "mlx", ["ties to its embedding", "--set 'model.embed_tokens=8'"]),
        ({"tied": True}, "auto-round", ["ties to its embedding", "stays float"]),
        ({"vocab_size": 321}, "auto-round", ["multiples of 32"]),
    ],
)
def test_a_head_that_cannot_be_set_says_why(tiny, cli, settings, format, words):
    cli("plan", tiny(**settings), "--format", format, "--set", "lm_head=8").refused(*words)


def test_a_header_that_would_pass_the_formats_limit_is_spread_over_shards(moe, monkeypatch):
    monkeypatch.setattr("hubquant.checkpoints.safetensors_container.MAX_HEADER_BYTES", 20_000)
    monkeypatch.setattr("hubquant.checkpoints.safetensors_container._HEADER_BYTES_ON_THE_HUB", 5_000)
    files = weight_files(hubquant.convert(moe, format="auto-round").output)
    assert len(files) > 1
    assert max(int.from_bytes(data[:8], "little") for data in files.values()) <= 5_000


def test_many_shards_do_not_each_list_the_folder(moe, monkeypatch):
    listed, iterdir = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda folder: listed.append(folder) or iterdir(folder))
    assert len(weight_files(hubquant.convert(moe, shard_size=1).output)) > 100
    assert len(listed) < 30
