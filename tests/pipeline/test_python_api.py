"""`hubquant.convert` and `hubquant.plan` from Python: their keywords, their default backend and what they import."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import hubquant
from hubquant.cli.app import app
from support.outputs import weight_files


def test_a_misspelt_keyword_is_not_ignored(tiny):
    with pytest.raises(TypeError, match="groupsize"):
        hubquant.plan(tiny(), groupsize=32)


def test_the_cpu_backend_imports_neither_torch_nor_mlx(tiny):
    script = "import sys, hubquant; hubquant.convert(sys.argv[1], backend='cpu', method='rtn'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script, tiny()], capture_output=True, text=True).stdout.split()
    assert "numpy" in modules
    assert not {"torch", "mlx", "transformers", "huggingface_hub"} & set(modules)


def test_apple_silicon_gets_the_cpu_backend_too(tiny, monkeypatch):
    source = tiny()
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert json.loads((hubquant.convert(source).output / "hubquant.json").read_text())["settings"]["backend"] == "cpu"


def test_python_takes_values_as_people_write_them(tiny):
    source = tiny()
    assert hubquant.plan(source, group_size="32") == hubquant.plan(source, group_size=32)
    assert hubquant.plan(source, size=7e5) == hubquant.plan(source, size=700_000)
    documents = [f"Document {number} tells of {number**3} things." for number in range(40)]
    Path("texts.json").write_text(json.dumps(documents))
    quick = {"method": "imatrix", "samples": "4", "seq_len": 32}
    given, saved = (
        hubquant.convert(source, output=name, calibration=text, **quick).output
        for name, text in (("given", documents), ("saved", "texts.json"))
    )
    assert weight_files(given) == weight_files(saved)
    assert "tells of" not in (given / "hubquant.json").read_text()


@pytest.mark.parametrize("name", ["convert", "plan"])
def test_a_function_shows_every_flag_in_its_signature_and_its_docstring(name):
    function = getattr(hubquant, name)
    flags = {each.opts[0] for each in typer.main.get_command(app).commands[name].params} - {
        "--json",
        "--public",
        "--no-eval",
    }
    keywords = {flag.removeprefix("--").replace("-", "_") for flag in flags}
    assert keywords <= set(inspect.signature(function).parameters)
    assert [keyword for keyword in keywords if f"\n    {keyword}: " not in function.__doc__] == []
