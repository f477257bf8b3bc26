"""The pages for contributors name only files that exist, and list the packages in their enforced order."""

import re
import tomllib

import pytest

from support.paths import ROOT


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_every_named_file_exists(page):
    paths = re.findall(r"[` ]([\w.-]+/(?:[\w.-]+/)*(?:[\w-]+\.\w+)?)`", (ROOT / "docs" / page).read_text())
    assert len(paths) > 10
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "hubquant" / path).exists())] == []


def test_the_packages_are_listed_in_the_order_of_their_imports():
    section = (ROOT / "docs/architecture.md").read_text().partition("| Package | Holds |")[2].partition("\n\n")[0]
    listed = [name for row in section.splitlines() for name in re.findall(r"`(\w+)", "".join(row.split("|")[1:2]))]
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layers = [layer.partition(" ")[0] for layer in contracts[0]["layers"]]
    assert listed == layers[: layers.index("model") + 1]
