"""The reference pages list exactly the flags, keys and fields that the code has."""

import dataclasses
import re
import runpy
from typing import get_args, get_type_hints, is_typeddict

import msgspec
import pytest

import hubquant
from hubquant.mirroring.config import MirrorConfig, ModelEntry, WatchEntry, keys_of
from hubquant.records.manifest import Manifest
from hubquant.records.results import Status
from support.paths import ROOT

PAGES = ROOT / "docs/reference"


def names_by_section(page, first_column):
    """Return the names in the first column of the tables that have this column, by the heading above them."""
    sections = {}
    for section in re.split(r"^#+ ", (PAGES / page).read_text(), flags=re.MULTILINE):
        rows = "".join(re.findall(rf"^\| {first_column} \|.*\n((?:\|.*\n)+)", section, re.MULTILINE))
        if cells := re.findall(r"^\|([^|]*)", rows, re.MULTILINE):
            sections[section.partition("\n")[0]] = set(re.findall(r"`([\w-]+)`", "".join(cells)))
    return sections


def records_in(annotation, found):
    """Add each record type that an annotation leads to, with the names of its fields."""
    is_struct = isinstance(annotation, type) and issubclass(annotation, msgspec.Struct)
    if not (is_struct or dataclasses.is_dataclass(annotation) or is_typeddict(annotation)):
        inner = get_args(annotation)
    elif annotation in found:
        inner = ()
    else:
        fields = {name: hint for name, hint in get_type_hints(annotation).items() if not name.startswith("__")}
        found[annotation], inner = set(fields), fields.values()
    for hint in inner:
        records_in(hint, found)
    return found


def test_the_page_of_commands_is_not_stale():
    script = runpy.run_path(ROOT / "scripts/generate_commands_page.py")
    page = script["PAGE"].read_text()
    assert page == script["generate"](page), "Run `make reference`."


def test_the_fields_of_results_and_of_the_manifest_are_listed():
    records = records_in(Manifest, {})
    for name in hubquant.__all__:
        records_in(getattr(hubquant, name), records)
    records[Manifest].add("format_version")
    for record, fields in records.items():
        fields.update(name for name in ("ok", "counts") if hasattr(record, name))  # `--json` has these properties too.

    listed = names_by_section("python.md", "Field") | names_by_section("manifest.md", "Field")
    assert [record.__name__ for record, fields in records.items() if fields not in listed.values()] == []
    assert [heading for heading, fields in listed.items() if fields not in records.values()] == []


@pytest.mark.parametrize("name", hubquant.__all__)
def test_the_python_page_has_every_public_name(name):
    assert re.search(rf"`{name}[`(]", (PAGES / "python.md").read_text())


def test_the_mirror_page_lists_every_key_and_status():
    keys = names_by_section("mirror.md", "Key")
    common = keys["Keys of both kinds of entry"]
    assert keys["Top-level keys"] == keys_of(MirrorConfig).keys() - {"model", "watch"}
    assert keys["Keys of a model entry"] | common == keys_of(ModelEntry).keys()
    assert keys["Keys of a watch entry"] | common == keys_of(WatchEntry).keys()
    assert names_by_section("mirror.md", "Status") == {"The summary": set(get_args(Status))}
