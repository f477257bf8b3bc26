"""The files and plans of the GPTQ and AutoRound formats, without their loaders."""

from collections import defaultdict

import pytest

import hubquant
from hubquant.quants.integers import Symmetric
from support.outputs import edit_json, edit_shard, read_json, span, weight_files
from support.patches import set_block_size
from support.tiny import read_tensors, rewrite

SETTINGS_FILES = {"gptq": "quantize_config.json", "auto-round": "quantization_config.json"}
GATE, UP = "model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"
either_format = pytest.mark.parametrize("format", SETTINGS_FILES)


@pytest.mark.parametrize("backend", ["cpu", "torch", "mlx"])
def test_backend_and_block_size_do_not_change_the_bytes(tiny, monkeypatch, backend):
    source, choices = tiny("qwen3_moe"), {"format": "gptq", "preset": "2.5bpw", "set": ["*.q_proj=8", "*.v_proj=4"]}
    usual = hubquant.convert(source, output="usual", backend="cpu", **choices).output
    set_block_size(monkeypatch, 3000)  # 23 rows, which divide no module.
    assert weight_files(hubquant.convert(source, backend=backend, device="cpu", **choices).output) == weight_files(
        usual
    )


def test_the_formats_share_their_tensors_but_for_g_idx(tiny):
    source = tiny("mixtral")
    gptq, auto_round = (read_tensors(hubquant.convert(source, format=format).output) for format in SETTINGS_FILES)
    assert auto_round.keys() == {name for name in gptq if not name.endswith(".g_idx")}
    assert all(tensor.equal(gptq[name]) for name, tensor in auto_round.items())


@either_format
def test_the_planned_size_is_exact(tiny, format):
    source, choices = tiny("qwen3_5_moe"), {"format": format, "preset": "3.5bpw", "shard_size": "1MB"}
    files = weight_files(hubquant.convert(source, **choices).output)
    assert len(files) > 1
    assert sum(map(len, files.values())) == hubquant.plan(source, **choices).weight_bytes


@either_format
def test_the_tower_and_the_drafter_are_kept_as_they_are(tiny, format):
    source = tiny("qwen3_5_moe")
    written = read_tensors(hubquant.convert(source, format=format).output)
    kept = {name: t for name, t in read_tensors(source).items() if name.startswith(("mtp.", "model.visual."))}
    assert kept
    assert all(written[name].equal(tensor) for name, tensor in kept.items())


def test_a_tower_saved_inside_the_language_model_is_put_in_its_place(tiny):
    usual, nested = tiny("qwen3_5"), tiny("qwen3_5", "nested")
    rewrite(nested, lambda t: t.update({n.replace(".visual.", ".language_model.visual."): t.pop(n) for n in list(t)}))
    first, second = (weight_files(hubquant.convert(source, format="gptq").output) for source in (usual, nested))
    assert first == second


@either_format
def test_the_config_says_that_plain_rounding_was_used(tiny, format):
    output = hubquant.convert(tiny(), format=format).output
    settings = read_json(output / "config.json")["quantization_config"]
    assert settings["meta"]["method"] == "rtn"
    assert settings.get("iters", 0) == 0
    assert read_json(output / SETTINGS_FILES[format]) == settings


def swap(header, data):
    gate, up = span(header, f"{GATE}.qweight"), span(header, f"{UP}.qweight")
    data[gate], data[up] = data[up], data[gate]


def zero(header, data):
    where = span(header, f"{UP}.qzeros")
    data[where] = bytes(len(data[where]))


@either_format
@pytest.mark.parametrize("damage", [swap, zero])
def test_verify_names_a_changed_tensor(tiny, cli, format, damage):
    output = hubquant.convert(tiny(), format=format).output
    assert cli("verify", output).status == 0
    edit_shard(output / "model.safetensors", damage)
    cli("verify", output).refused(UP, status=1)


@pytest.mark.parametrize(
    ("format", "rules"),
    [
        ("gptq", {"dynamic": {f"+:{UP}": {"bits": 8}}}),
        ("gptq", {"dynamic": {f"-:{UP}": {}}}),
        ("auto-round", {"extra_config": {UP: {"group_size": 32}}}),
        ("auto-round", {"extra_config": {UP: {"bits": 16}}}),
    ],
)
def test_verify_names_a_module_whose_rule_disagrees_with_its_tensors(tiny, cli, format, rules):
    output = hubquant.convert(tiny(), format=format).output
    edit_json(output / SETTINGS_FILES[format], lambda settings: settings.update(rules))
    cli("verify", output).refused(SETTINGS_FILES[format], status=1)
    edit_json(output / "config.json", lambda config: config["quantization_config"].update(rules))
    cli("verify", output).refused(UP, status=1)


@pytest.mark.parametrize(("kind", "drop"), [("mixtral", []), ("granitemoe", []), ("qwen3_5", ["vision"])])
def test_verify_follows_renamed_modules_to_their_source(tiny, cli, kind, drop):
    source = tiny(kind)
    output = hubquant.convert(source, format="auto-round", drop=drop).output
    assert cli("verify", output, "--source", source, "--json").json["compared"]
    cli("verify", output, "--source", tiny(kind, "other", seed=1)).refused("differs", status=1)


@pytest.mark.parametrize(("kind", "drop"), [("mixtral", []), ("qwen3_5_moe-per-expert", ["vision"])])
def test_recipes_reach_experts_that_the_format_renames(tiny, cli, tmp_path, kind, drop):
    source, choices = tiny(kind), {"format": "auto-round", "drop": drop}
    result = hubquant.convert(source, set=["*.1.*.experts.*=8"], **choices)
    exported = cli("plan", source, "--set", "*.1.*.experts.*=8", "--set", "lm_head=float", "--export", "auto-round")
    (tmp_path / "recipe.json").write_text(exported.out)
    for recipe in (tmp_path / "recipe.json", result.output / "hubquant.json", result.output / "config.json"):
        assert hubquant.plan(source, recipe=recipe, **choices).modules == result.plan.modules, recipe.name


@pytest.mark.parametrize("fault", [lambda rows: rows[::-1].copy(), lambda rows: rows * 0])
def test_a_faulty_kernel_ends_the_conversion(tiny, cli, monkeypatch, fault):
    encode = Symmetric.encode
    monkeypatch.setattr(Symmetric, "encode", lambda self, rows, backend: encode(self, fault(rows), backend))
    cli("convert", tiny(), "--format", "gptq", "--preset", "2bit").refused("differs from the source", status=1)


@either_format
@pytest.mark.parametrize("preset", ["2.3bpw", "2.5bpw", "3.5bpw", "5bpw"])
def test_presets_give_one_scheme_to_what_a_server_fuses(tiny, format, preset):
    modules = hubquant.plan(tiny("qwen3_5_moe"), format=format, preset=preset, group_size=128).modules
    fused_groups = defaultdict(set)
    for name, scheme in modules.items():
        parent, _, leaf = name.rpartition(".")
        if ".experts." in name:
            fused_groups[name.partition(".experts.")[0]].add(str(scheme))
        elif leaf in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "in_proj_qkv", "in_proj_z"):
            fused_groups[parent].add(str(scheme))
    assert len(fused_groups) == 3 * 4
    assert all(len(schemes) == 1 for schemes in fused_groups.values())
    assert len({scheme["bits"] for scheme in modules.values()}) > 1


@pytest.mark.parametrize(
    ("kind", "format", "choices", "unfit"),
    [
        ("llama", "gptq", {}, {}),
        ("llama", "auto-round", {"preset": "2.5bpw"}, {}),
        ("llama", "gptq", {"preset": "3bit"}, {"vLLM": "not 3"}),
        ("llama", "gptq", {"set": ["*.o_proj=8"]}, {"transformers": "mixes bit widths"}),
        ("llama", "gptq", {"group_size": 128}, {"transformers": "group sizes"}),
        ("llama", "gptq", {"set": ["*.0.*.o_proj=float"]}, {"transformers": "every layer"}),
        ("llama", "gptq", {"set": ["lm_head=4"]}, {"transformers": "lm_head"}),
        ("qwen3_moe", "gptq", {}, {"transformers": "random weights"}),
        ("llama", "auto-round", {"set": ["*.k_proj=8"]}, {"vLLM": "qkv_proj"}),
        ("llama", "auto-round", {"set": ["*.up_proj=float"]}, {"vLLM": "gate_up_proj"}),
        ("qwen3_moe", "auto-round", {"set": ["*.experts.down_proj=8"]}, {"vLLM": "mlp.experts"}),
    ],
)
def test_a_runtime_that_cannot_load_the_output_is_named_with_its_reason(tiny, kind, format, choices, unfit):
    artifact = hubquant.plan(tiny(kind), format=format, **choices).artifacts[0]
    assert artifact.unfit_runtimes.keys() == unfit.keys()
    assert all(words in artifact.unfit_runtimes[name] for name, words in unfit.items())
    assert artifact.untested_runtimes == []
    assert list(artifact.largest_splits) == ([] if "vLLM" in unfit else ["vLLM"])


@either_format
def test_a_matrix_that_the_architecture_keeps_is_declared_float(tiny, cli, monkeypatch, format):
    from hubquant.plugin import Kept
    from hubquant_llama import Llama

    text = Llama.text
    kept = Kept(f"{UP}.weight", (448, 128))
    monkeypatch.setattr(
        Llama, "text", lambda *given: [kept if getattr(e, "name", "") == UP else e for e in text(*given)]
    )
    assert cli("verify", hubquant.convert(tiny(), format=format).output).status == 0


def test_a_model_that_stays_mostly_float_is_pointed_to_the_other_format(tiny):
    source = tiny("granitemoe", intermediate_size=256, hidden_size=256)
    (note,) = hubquant.plan(source, format="gptq").notes
    assert "stay float" in note
    assert "--format auto-round" in note
    assert hubquant.plan(source, format="auto-round").notes == []


def test_a_family_that_the_loader_does_not_know_is_refused_before_any_work(tiny, cli, monkeypatch, tmp_path):
    monkeypatch.setattr("hubquant_llama.Llama.runtimes", {"mlx-vlm": (), "transformers": ()})
    cli("convert", tiny(), "--format", "gptq", "-o", "out").refused("llama in the gptq format", "mlx or auto-round")
    assert not (tmp_path / "out").exists()


@either_format
def test_choices_that_pack_nothing_are_refused(tiny, cli, format):
    cli("plan", tiny(), "--format", format, "--set", "*=float").refused("nothing packed")
