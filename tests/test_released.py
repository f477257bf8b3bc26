"""A folder that a release wrote must open, whole, in every later one. Never make these folders again."""

import shutil
from pathlib import Path

import pytest

import hubquant
from hubquant.values.manifest import FORMAT_VERSION
from hubquant.verification.integrity import open_outputs
from hubquant.writing.artifact import record_measurements
from support.outputs import read_json


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_folder_verifies_publishes_and_serves_as_a_recipe(tiny, hub, version):
    folder = shutil.copytree(Path(__file__).with_name("released") / f"format-{version}", Path("stored"))
    assert hubquant.verify(folder).tensors > 0
    assert hubquant.push(folder)[0].repo == "me/tiny-2.5bpw-mlx"
    assert hub.files("me/tiny-2.5bpw-mlx").keys() - {".gitattributes"} == {file.name for file in folder.iterdir()}
    report = hubquant.plan(tiny(num_hidden_layers=1, hidden_size=64, intermediate_size=64, tied=True), recipe=folder)
    assert report.modules == read_json(folder / "hubquant.json")["plan"]["modules"] and report.method == "imatrix"


def test_a_released_card_does_not_count_as_edited(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("released") / "format-1", tmp_path / "copy")
    assert record_measurements(folder, open_outputs(folder)[0].manifest) == []
