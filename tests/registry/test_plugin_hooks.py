"""What an installed plugin can add, and that a faulty one stops nothing."""

import json
import shlex
import sys
import textwrap
from pathlib import Path

import pytest

import hubquant
from support.plugins import install_module
from support.tiny import edit_config

ALPACA = """
class Alpaca(Llama):
    model_types = ("alpaca", "mistral")

    def bits(self, modules, bpw, widths):
        return {module.name: 6 for module in modules}

@hookimpl
def hubquant_architectures():
    return [Alpaca()]
"""
EDGE = """
@hookimpl
def hubquant_presets():
    widths = {Role.ATTENTION: 8, "*.0.self_attn.o_proj": 16, Role.ROUTER: 8, "*.absent": 2}
    return [Preset("edge_v2", base="3bit", widths=widths, group_size=32)]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def plugin(name, code):
        imports = "from hubquant.plugin import *\nfrom hubquant_llama import Llama\n"
        install_module(tmp_path / "site", monkeypatch, name, imports + textwrap.dedent(code))

    return plugin


def test_an_installed_plugin_adds_a_family_and_wins_over_a_built_in_one(tiny, cli, install):
    install("alpaca", ALPACA)
    source = tiny("mistral")
    assert hubquant.plan(source, preset="3bpw").bpw == 6
    edit_config(source, lambda config: config.update(model_type="alpaca"))
    assert hubquant.convert(source).plan.model_type == "alpaca"
    assert "mistral (overridden by alpaca)" in " ".join(cli("plugins").out.split())


@pytest.mark.parametrize("preset", ["4bit", "edge_v2"])
def test_a_card_claims_our_tests_only_for_a_built_in_family(tiny, install, preset):
    install("alpaca", ALPACA + EDGE)
    ours, theirs = tiny(), tiny("mistral", name="other")
    assert "run in hubquant's tests" in (hubquant.convert(ours).output / "README.md").read_text()
    card = (hubquant.convert(theirs, preset=preset).output / "README.md").read_text()
    assert "hubquant's tests" not in card
    assert "|\n| Loads in (according to the architecture's plugin) | mlx-lm |" in card


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import absent_module", "absent_module"),
        ("raise SystemExit(3)", "SystemExit(3)"),
        (f"HUBQUANT_API = 2\n{ALPACA}", "written for plugin API 2"),
        (ALPACA.replace("[Alpaca()]", "[Alpaca]"), "not an instance of Architecture"),
        (ALPACA.replace("hubquant_architectures", "hubquant_architecture"), "not a hook"),
        (EDGE.replace("edge_v2", "lossless"), "built in"),
        (EDGE.replace("edge_v2", "4bit"), "'4bit' is not a letter"),
        (EDGE.replace("3bit", "tiny"), "'tiny' is not a preset"),
        ("@hookimpl\ndef hubquant_card_sections(plan):\n    return {'Title': 1}", "hubquant_card_sections"),
        ("@hookimpl\ndef hubquant_after_conversion():\n    print('noise')\n    exit(1)", "hubquant_after_conversion"),
    ],
)
def test_a_faulty_plugin_is_named_once_and_stops_nothing(tiny, cli, install, code, cause):
    install("broken", code)
    install("sound", EDGE.replace("edge_v2", "sound"))
    outcome = cli("convert", tiny("mistral"), "--preset", "sound", "--json")
    assert outcome.json["name"] == "tiny-sound-mlx"
    assert outcome.err.count("warning: The plugin 'broken'") == 1
    assert cause in " ".join(outcome.err.split())


def test_a_preset_changes_its_base_and_yields_to_set(tiny, cli, install):
    install("edge", EDGE)
    source = tiny()
    modules = hubquant.plan(source, preset="EDGE_v2", set=["*.1.self_attn.q_proj=5"]).modules
    bits = {name.removeprefix("model.layers."): packing["bits"] for name, packing in modules.items()}
    assert (bits["0.mlp.up_proj"], bits["0.self_attn.q_proj"], bits["1.self_attn.q_proj"]) == (3, 8, 5)
    assert "0.self_attn.o_proj" not in bits
    assert {packing["group_size"] for packing in modules.values()} == {32}
    assert hubquant.plan(source, preset="edge_v2", format="gptq").name == "tiny-edge_v2-gptq"
    cli("plan", source, "--preset", "edgy").refused("nvfp4", ", edge_v2")
    assert cli("plugins", "list", "--json").json["plugins"][-1]["presets"] == ["edge_v2"]


def test_the_card_repeats_a_preset_without_its_plugin(tiny, cli, install, monkeypatch):
    source, path = tiny(), list(sys.path)
    install("edge", EDGE)
    first = hubquant.convert(source, preset="edge_v2").output
    card = (first / "README.md").read_text()
    assert "| Preset | edge_v2, of the plugin edge 1.0 |" in card
    monkeypatch.setattr(sys, "path", path)
    command = next(line for line in card.splitlines() if line.startswith("hubquant convert"))
    again = cli(*shlex.split(command.replace("path/to/", ""))[1:], "-o", "again", "--json").json
    assert again["name"] == first.name == "tiny-edge_v2-mlx"
    assert (first / "model.safetensors").read_bytes() == (first.parent / "again/model.safetensors").read_bytes()


def test_card_sections_outlive_their_plugin(tiny, install, monkeypatch):
    source, path = tiny(), list(sys.path)
    code = "@hookimpl\ndef hubquant_card_sections(plan):\n    return {'Terms': f'For *{plan.format}*.', 'Also': 'Yes.'}"
    install("terms", code)
    folder = hubquant.convert(source).output
    monkeypatch.setattr(sys, "path", path)
    hubquant.evaluate(folder, source=source, samples=2, seq_len=16)
    card = (folder / "README.md").read_text()
    assert "## Quality" in card
    assert "\n\n## Terms\n\nFor *mlx*.\n\n## Also\n\nYes.\n\n## Repeat" in card
    assert "sections" not in json.loads((hubquant.convert(source, output="plain").output / "hubquant.json").read_text())


def test_the_step_after_conversion_sees_the_published_result(tiny, cli, install, hub):
    code = """
        @hookimpl
        def hubquant_after_conversion(conversion, progress):
            progress.warn(f"{conversion.published[-1].repo} {(conversion.output / 'config.json').exists()}")
    """
    install("announcer", code)
    outcome = cli("convert", tiny(), "--push", "--json")
    assert f"{outcome.json['published'][0]['repo']} True" in outcome.err
    assert "after conversion" in " ".join(cli("plugins").out.split())


def test_a_mirror_announces_each_conversion_and_its_whole_report(tiny, cli, install, hub, tmp_path):
    code = """
        @hookimpl
        def hubquant_after_conversion(conversion, progress):
            progress.say(f"Made {conversion.published[-1].repo}")

        @hookimpl
        def hubquant_after_mirror(report, progress):
            progress.say(f"Alert: {report.counts} {report.notes[-1]}")
    """
    install("announcer", code)
    hub.add_repo("org/a", tiny())
    entries = (f'[[model]]\nsource = "org/{name}"\nallow = ["unlicensed"]\n' for name in "ab")
    (tmp_path / "mirror.toml").write_text('namespace = "me"\n' + "".join(entries))
    assert "Alert" not in cli("mirror", "mirror.toml", "--dry-run").err
    log = cli("mirror", "mirror.toml").err
    assert "Made me/a-4bit-mlx" in log
    assert "Alert: {'converted': 1, 'failed': 1} me/b-4bit-mlx failed" in log


def test_a_check_sets_off_no_step_after_conversion(tiny, cli, install, tmp_path):
    install("marker", "@hookimpl\ndef hubquant_after_conversion():\n    open('ran', 'w').close()")
    source = tiny()
    assert cli("plugins", "check", source, "--only", "conversion").status == 0
    assert not (tmp_path / "ran").exists()
    assert cli("convert", source).status == 0
    assert (tmp_path / "ran").exists()


FAMILY = """
class Alpaca({base}):
    model_types = ("{kind}",)
    {member}

@hookimpl
def hubquant_architectures():
    return [Alpaca()]
"""


@pytest.mark.parametrize(
    ("member", "words"),
    [
        ("def query_rows(self, inner): return self.rwos", "AttributeError"),
        ("def query_rows(self, inner): return iner", "NameError"),
        ("def has_bias(self, config, letter): return config['atention_bias']", "atention_bias"),
        ("def mlx_config(self, checkpoint): return dict(1, 2)", "TypeError"),
        ("def bits(self, modules, bpw, widths): return modules.nmae", "nmae"),
    ],
)
def test_a_typo_in_a_plugin_is_reported_as_the_plugins(tiny, cli, install, member, words):
    install("alpaca", FAMILY.format(base="Llama", kind="llama", member=member))
    outcome = cli("plan", tiny(), "--preset", "3.5bpw")
    outcome.refused("The plugin 'alpaca'", words, "alpaca.py, line 6")
    assert "wrong kind" not in outcome.err


def test_a_drafter_that_no_runtime_loads_is_written_and_claimed_for_none(tiny, cli, install):
    code = FAMILY.format(base="Qwen3Next", kind="qwen3_next", member='runtimes = {"mlx-lm": ()}')
    install("alpaca", f"from hubquant_qwen import Qwen3Next\n{code}")
    outcome = cli("convert", tiny("qwen3_next"), "-o", "out")
    assert outcome.status == 0
    assert "for no known runtime" in outcome.out
    assert (
        "--draft-model" not in outcome.out + Path("out/README.md").read_text() + Path("out/mtp/README.md").read_text()
    )


BROKEN = {
    "a format that raises": "@hookimpl\ndef hubquant_formats():\n    raise ImportError('no libgguf')",
    "a format of the wrong kind": "@hookimpl\ndef hubquant_formats():\n    return ['gguf']",
    "a method that raises": "@hookimpl\ndef hubquant_methods():\n    raise ImportError('no triton')",
    "a method without a name": "@hookimpl\ndef hubquant_methods():\n    return [Method()]",
    "a binding that raises": "@hookimpl\ndef hubquant_bindings(architecture):\n    return architecture.absent",
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_format_or_method_that_does_not_load_is_named_and_stops_nothing(tiny, cli, install, fault):
    install("faulty", BROKEN[fault] + EDGE)
    outcome = cli("convert", tiny(), "--preset", "edge_v2")
    assert outcome.status == 0, outcome.err
    assert outcome.err.count("warning: The plugin 'faulty' of faulty failed in hubquant_") == 1, outcome.err


CARELESS = """
class Careless(Method):
    name = "careless"

    def round_matrix(self, weights, inputs, grid):
        {body}

@hookimpl
def hubquant_methods():
    return [Careless()]
"""


@pytest.mark.parametrize(
    ("body", "words", "status"),
    [
        ("return weights.absent", ["'careless'", "AttributeError", "round_matrix"], 2),
        ("return grid.plain(weights.flip(0))", ["differs from the source"], 1),
        ("r = grid.plain(weights); r.codes[0, 0, 0] = 99; return r", ["'careless'", "outside 0 to 15"], 2),
    ],
)
def test_a_faulty_method_gives_no_output(tiny, cli, install, body, words, status):
    install("careless", CARELESS.format(body=body))
    outcome = cli("convert", tiny(), "--method", "careless", "--samples", 2, "--seq-len", 32, "-o", "out")
    outcome.refused(*words, status=status)
    assert not Path("out/config.json").exists()


def test_a_subclass_does_not_inherit_a_claim_to_compressed_tensors(tiny, cli, install):
    install("alpaca", ALPACA)
    cli("plan", tiny("mistral"), "--format", "compressed-tensors").refused("mistral", "Use --format mlx or gptq")
