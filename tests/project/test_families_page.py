"""The manual's tables of families and of GGUF presets agree with the code, and with each other."""

import re

import pytest

from hubquant.formats.gguf.gguf_format import Gguf
from hubquant.progress import Progress
from hubquant.registry import load_plugins
from support.paths import ROOT

PAGE = (ROOT / "docs/reference/families.md").read_text()


def rows_under(heading):
    """Returns the rows of the first table under a heading, each as its cells by column."""
    table = re.search(r"^\|.*?\n\n", PAGE.partition(f"\n## {heading}\n")[2], re.DOTALL | re.MULTILINE)[0]
    columns, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.strip().splitlines())
    return [dict(zip((column.strip("`") for column in columns), row, strict=True)) for row in rows]


def types_under(heading):
    return [(name, row) for row in rows_under(heading) for name in re.findall(r"`(\w+)`", row["model_type"])]


def names_under(heading):
    return [name for name, _ in types_under(heading)]


def test_each_built_in_type_is_listed_once():
    registry = load_plugins()
    described = {model_type for plugin in registry.plugins for model_type in plugin.architectures}
    assert sorted(names_under("Built-in families")) == sorted(registry.providers)
    assert sorted(names_under("GGUF only")) == sorted(described - registry.providers.keys())


@pytest.mark.parametrize("format", ["mlx", "gptq", "auto-round", "compressed-tensors", "gguf"])
def test_a_family_has_the_formats_and_no_more_runtimes_than_its_plugin_gives_it(format):
    registry = load_plugins()
    for model_type, row in types_under("Built-in families"):
        architecture = registry.provider({"model_type": model_type})[1]
        binding = registry.bindings(architecture, Progress()).get(format)
        assert (row[format] == "refused") == (binding is None), model_type
        if binding:
            runtimes = registry.formats[format].runtimes_for(binding)
            claimable = {("recent " if runtime.is_too_old else "") + runtime.name for runtime in runtimes}
            assert {*row[format].split(", ")} <= claimable, model_type


def test_no_type_is_listed_as_both_supported_and_refused():
    listed = names_under("Built-in families") + names_under("Derived families")
    assert {name for name in listed if listed.count(name) > 1} == set()
    results = {name: row["Result"] for name, row in types_under("Derived families")}
    assert [name for name in names_under("GGUF only") if not results[name].startswith("converted")] == []


def test_the_gguf_page_names_every_preset_and_type():
    page = (ROOT / "docs/reference/gguf.md").read_text().upper()
    assert [name for name in (*Gguf.presets, *Gguf.types) if f"`{name}`" not in page] == []
