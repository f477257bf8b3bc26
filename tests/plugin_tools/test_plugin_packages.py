"""What `plugins new` writes, the tutorial and the example, each installed into a folder of its own."""

import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest

import hubquant.plugin
import hubquant.testing
import hubquant_deepseek
import hubquant_glm
import hubquant_llama
import hubquant_qwen
from hubquant.hooks import Hooks
from hubquant.plugin_tools import loading
from hubquant.plugin_tools.shrinking import TOKENS
from hubquant.testing import check
from support.any_family import write_family
from support.gguf_judges import require_llama_cpp
from support.judges import load_in_transformers
from support.manual import read_blocks, shows, shows_failure
from support.paths import ROOT
from support.real_headers import real_checkpoint
from support.tiny import edit_config, rewrite

MANUAL = (ROOT / "docs/reference/plugin-api.md").read_text()
PYTHON_BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
HOST_ONLY = ("parts", "named", "companion_parts")  # The members of `GgufBinding` that no plugin overrides.
RESULTS = ("Conversion", "MirrorReport", "PlanReport")  # python.md has their fields.
EXAMPLE = ROOT / "examples/hubquant-olmoe"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Returns a function that installs a package's folder. After that, it only takes over the edited module."""
    folder, modules = tmp_path / "site", set()

    def install(package, with_pip=True):
        (module,) = Path(package).glob("*.py")
        if module.stem in modules:
            shutil.copy(module, folder)
        elif with_pip:
            flags = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check", "--quiet"]
            subprocess.run([sys.executable, "-m", "pip", "install", *flags, "--target", folder, package], check=True)
        else:  # pip takes seconds.
            (record := folder / f"{module.stem}-1.dist-info").mkdir(parents=True)
            (record / "METADATA").write_text(f"Name: {Path(package).name}\nVersion: 1\n")
            (record / "entry_points.txt").write_text(f"[hubquant]\nplugin = {module.stem}\n")
            shutil.copy(module, folder)
        modules.add(module.stem)
        sys.modules.pop(module.stem, None)
        monkeypatch.syspath_prepend(folder)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def example(word):
    """Returns the manual's one block of Python that has this word."""
    (block,) = (block for block in re.findall(PYTHON_BLOCK, MANUAL) if word in block)
    return block


def olmoe_with(site, code):
    """Installs the example package with more code, and returns a checkpoint of its family."""
    Path("bound").mkdir()
    Path("bound/bound_olmoe.py").write_text((EXAMPLE / "hubquant_olmoe.py").read_text() + code)
    site("bound", with_pip=False)
    return write_family(Path("source"), "olmoe")


def outcomes_of_pytest(folder):
    """Run in this process, which has imported the runtimes already."""
    outcomes = []

    class Recorder:
        def pytest_runtest_logreport(self, report):
            outcomes.extend([report.outcome] * (report.when == "call" or not report.passed))

    flags = ["-qs", "--import-mode=importlib", "--assert=plain", f"--basetemp={Path('inner').absolute()}"]
    pytest.main([*flags, "--disable-plugin-autoload", str(Path(folder).absolute())], plugins=[Recorder()])
    sys.modules.pop("tests.test_olmoe", None)
    return outcomes


@pytest.mark.slow
def test_a_new_package_installs_and_passes_its_tests(cli, site):
    assert cli("plugins", "new", "My-Family").status == 0
    site("./hubquant-my-family")
    assert outcomes_of_pytest("hubquant-my-family") == ["passed"] * 4
    assert cli("plugins", "--json").json["plugins"][-1]["model_types"] == ["my_family"]


def test_names_that_cannot_work_are_refused(cli):
    cli("plugins", "new", "../up").refused("letter")
    cli("plugins", "new", "llama").refused("hubquant_llama")
    Path("hubquant-mine").mkdir()
    cli("plugins", "new", "mine").refused("exists")
    cli("plugins", "new", "other", "--from", "./absent").refused("absent")
    assert not Path("hubquant-other").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen2", "granitemoe", "mixtral", "qwen3_moe", "phi3", "olmo3", "starcoder2"])
def test_a_draft_passes_as_it_is(tiny, cli, site, kind):
    source = write_family(Path("source"), kind) if kind in ("olmo3", "starcoder2") else tiny(kind)
    assert cli("plugins", "new", "drafted", "--from", source).status == 0
    site("hubquant-drafted", with_pip=False)
    report = cli("plugins", "check", source, "--json").json
    assert (report["package"], report["ok"], report["complete"]) == ("hubquant-drafted", True, True), report


def test_a_draft_of_a_release_is_short_and_places_every_tensor(tmp_path, cli, site):
    source = real_checkpoint(tmp_path / "real", "Qwen3.5-35B-A3B")
    cli("plugins", "new", "drafted", "--from", source)
    code = Path("hubquant-drafted/hubquant_drafted.py").read_text()
    assert len(code.splitlines()) < 120
    assert "# GUESS: only" in code
    site("hubquant-drafted", with_pip=False)
    assert [result.status for result in check(source, only=["tensors"])] == ["passed"]


@pytest.mark.parametrize("depth", ["two", 10**6])
def test_a_draft_counts_the_layers_if_the_config_does_not(tiny, cli, depth):
    source = tiny(num_hidden_layers=2)
    edit_config(source, lambda config: config.update(num_hidden_layers=depth))
    assert cli("plugins", "new", "drafted", "--from", source).status == 0
    assert "for layer in range(2):" in Path("hubquant-drafted/hubquant_drafted.py").read_text()


def test_a_draft_runs_if_transformers_assumes_infinity_for_a_key(cli, site):
    source = write_family(Path("source"), "mamba2")
    edit_config(source, lambda config: config.pop("time_step_limit"))
    assert cli("plugins", "new", "drafted", "--from", source).status == 0
    assert '"time_step_limit": [0.0, float("inf")]' in Path("hubquant-drafted/hubquant_drafted.py").read_text()
    site("hubquant-drafted", with_pip=False)
    assert [result.status for result in check(source, only=["presets"])] == ["passed"]


def test_odd_tensor_names_stay_text_in_a_draft(tiny, cli, site):
    source = tiny()
    odd = ['model.layers.0.a"{b}\\\n.weight', 'top"{c}']
    rewrite(source, lambda tensors: tensors.update(dict.fromkeys(odd, tensors["model.norm.weight"])))
    cli("plugins", "new", "drafted", "--from", source)
    site("hubquant-drafted", with_pip=False)
    assert [result.status for result in check(source, only=["tensors"])] == ["passed"]


@pytest.mark.slow
def test_the_tutorial_does_what_it_says_and_ends_in_the_example(cli, site):
    module = Path("hubquant-olmoe/hubquant_olmoe.py")

    def run(line, shown):
        program, *arguments = shlex.split(line)
        if program == "hubquant":
            outcome = cli(*arguments)
            assert outcome.status == shows_failure(shown), outcome.err
            assert shows(shown, outcome.err + outcome.out), f"$ {line}\n{outcome.err}{outcome.out}"
        elif program == "pip":
            site(arguments[-1])
        else:
            assert program == "pytest"
            outcomes = outcomes_of_pytest(arguments[-1])
            assert set(outcomes) == {"passed"}
            assert shows(shown, f"{len(outcomes)} passed in 1 s")

    def edited(code, addition):
        """Return the module's code with a block of the page: methods, attributes, or a whole new module."""
        if methods := addition.partition("    ...\n")[2]:
            return code.replace("\n\n@hookimpl", f"{methods}\n\n@hookimpl")
        if addition.startswith("    "):
            return re.sub(r"    runtimes.*\n", rf"\g<0>{addition}", code)
        return addition

    for block in read_blocks(ROOT / "docs/guides/write-a-plugin.md"):
        if block.commands:
            for line, shown in block.commands:
                run(line, shown)
        elif "save_pretrained" in block.text:
            exec(block.text)
        else:
            module.write_text(edited(module.read_text(), block.text))
            site(module.parent)
    assert module.read_text() == (EXAMPLE / module.name).read_text()


@pytest.mark.slow
def test_the_example_is_short_installs_and_passes_its_tests(site):
    assert len((EXAMPLE / "hubquant_olmoe.py").read_text().splitlines()) < 40
    site(shutil.copytree(EXAMPLE, Path("copy").absolute(), ignore=shutil.ignore_patterns("build", "*.egg-info")))
    assert outcomes_of_pytest("copy") == ["passed"] * 4


@pytest.mark.parametrize(
    ("mistake", "status", "words"),
    [
        (("", ""), "passed", "within"),
        (("rotates_neighbours = False", "rotates_neighbours = True"), "failed", "differ from transformers'"),
        (("super().keys(config) | experts", "super().keys(config)"), "failed", "cannot run the output"),
    ],
)
def test_the_check_tells_the_manuals_gguf_binding_from_a_faulty_one(site, mistake, status, words):
    require_llama_cpp()
    (result,) = check(olmoe_with(site, example("OlmoeGguf").replace(*mistake)), only=["llama.cpp"])
    assert (result.status, words in result.detail) == (status, True), result


@pytest.mark.parametrize("signature", ["part=Part.TEXT", "part"])
def test_the_manuals_binding_without_llama_passes(site, signature):
    require_llama_cpp()
    source = olmoe_with(site, example("PlainGguf").replace("part=Part.TEXT", signature))
    assert [result.status for result in check(source, only=["presets", "llama.cpp"])] == ["passed"] * 2


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (('"attention.head_count_kv"', '"olmoe.attention.head_count_kv"'), "lacks attention.head_count_kv"),
        (("def family", "def architecture_name"), "PlainGguf must define `family`"),
        (("= LlamaGguf.layer_names", "= {}"), 'Add "input_layernorm" to its `layer_names`'),
        (('"lm_head"', '"head"'), 'Add "lm_head" to its `outer_names`'),
    ],
)
def test_the_check_says_what_a_gguf_binding_lacks(site, mistake, words):
    results = check(olmoe_with(site, example("PlainGguf").replace(*mistake)), only=["presets"])
    (failure,) = (result.detail for result in results if result.status == "failed")
    assert words in failure


def test_the_manual_has_the_default_names_of_tensors():
    table = MANUAL[MANUAL.index("| The entry's name |") :].partition("\n\n")[0]
    rows = [[re.findall("`(.*?)`", cell) for cell in row.split(" | ")] for row in table.splitlines()[2:]]
    assert {name: new for row in rows for name, new in zip(*row, strict=True)} == hubquant_llama.LlamaGguf.layer_names


@pytest.mark.slow
def test_the_manuals_compressed_tensors_binding_loads(site):
    source = olmoe_with(site, example("import compressed_tensors"))
    output = hubquant.convert(source, format="compressed-tensors", preset="8bit").output
    found, expected = (loading.run_in_torch(load_in_transformers(each), TOKENS) for each in (output, source))
    assert loading.relative_error(found, expected) < 0.05


def test_every_example_of_the_manual_has_a_test():
    tested = [example(word) for word in ("import compressed_tensors", "OlmoeGguf", "PlainGguf", "hubquant_presets")]
    assert re.findall(PYTHON_BLOCK, MANUAL) == tested


@pytest.mark.parametrize("format", ["mlx", "gguf"])
def test_a_card_names_the_package_that_its_command_needs(site, tiny, format):
    made = hubquant.convert(olmoe_with(site, example("OlmoeGguf")), format=format)
    assert " with the plugin bound 1, which must be installed too:" in (made.output / "README.md").read_text()
    assert "plugin" not in (hubquant.convert(tiny(), format=format).output / "README.md").read_text()


def test_a_card_names_a_package_that_gave_only_the_binding(site, tiny):
    Path("rebound").mkdir()
    Path("rebound/rebound.py").write_text(
        "from hubquant.plugin import hookimpl\n"
        "from hubquant_llama import Llama, LlamaGguf, in_gguf\n"
        "class Mine(LlamaGguf): ...\n"
        "hubquant_bindings = hookimpl(lambda architecture: in_gguf(architecture, {Llama: Mine}))\n"
    )
    site("rebound", with_pip=False)
    cards = {
        format: hubquant.convert(tiny(name=format), format=format).output / "README.md" for format in ("gguf", "mlx")
    }
    assert [format for format, card in cards.items() if "the plugin rebound 1" in card.read_text()] == ["gguf"]


def test_the_manuals_hooks_work(tiny, cli, site):
    Path("hooks").mkdir()
    Path("hooks/manual_hooks.py").write_text(example("hubquant_presets"))
    site("hooks", with_pip=False)
    source = tiny()
    assert "tiny-edge-mlx is ready" in cli("convert", source, "--preset", "edge").err
    assert "## Support" in Path("tiny-edge-mlx/README.md").read_text()


def test_the_manual_names_the_whole_api():
    api = hubquant.plugin
    modules = (api, hubquant.testing, hubquant_llama, hubquant_deepseek, hubquant_glm, hubquant_qwen)
    names = [name for module in modules for name in module.__all__]
    names += [*api.Role.__members__, *api.Part.__members__]
    for kind in (api.Architecture, api.GgufBinding, api.Checkpoint, api.Module, hubquant_llama.Llama, Hooks):
        names += [name for name in vars(kind) if name[0] != "_" and name not in HOST_ONLY]
    for kind in filter(is_dataclass, (getattr(api, name) for name in api.__all__ if name not in RESULTS)):
        names += [field.name for field in fields(kind)]
    code = " ".join(re.findall(r"`[^`\n]+`", re.sub(PYTHON_BLOCK, "", MANUAL)))
    assert sorted({*names} - {*re.findall(r"\w+", code)}) == []


@pytest.mark.slow
def test_the_example_method_installs_and_beats_the_range_search_that_it_starts_from(tiny, cli, site):
    package = shutil.copytree(ROOT / "examples/hubquant-descent", "package")
    assert len(Path(package, "hubquant_descent.py").read_text().splitlines()) < 80
    site("./package")
    source, settings = tiny(), {"preset": "3bit", "samples": 16, "seq_len": 128, "eval": True}
    ours, searched = (hubquant.convert(source, output=name, method=name, **settings) for name in ("descent", "imatrix"))
    assert ours.evaluation.kl < 0.9 * searched.evaluation.kl
    card = (ours.output / "README.md").read_text()
    assert "| Coordinate descent, calibrated on 16 × 128" in card
    assert "hubquant-descent 0.1.0" in card
    assert cli("plugins", "--json").json["plugins"][-1]["methods"] == ["descent"]
    for format, preset in (("gptq", "4bit"), ("compressed-tensors", "nvfp4")):
        result = hubquant.convert(source, format=format, preset=preset, method="descent", samples=2, seq_len=32)
        assert result.plan.method == "descent"
