"""A folder that a release wrote must open, whole, in every later one. Never make these folders again."""

import shutil
from pathlib import Path

import pytest

import hubquant
from hubquant.records.manifest import FORMAT_VERSION
from support.outputs import read_json, weight_files
from support.tiny import rewrite

RELEASED = Path(__file__).with_name("released")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_folder_verifies_publishes_and_serves_as_a_recipe(tiny, hub, version):
    folder = shutil.copytree(RELEASED / f"format-{version}", Path("stored"))
    assert hubquant.verify(folder).tensors > 0
    assert hubquant.push(folder)[0].repo == "me/tiny-2.5bpw-mlx"
    assert hub.files("me/tiny-2.5bpw-mlx").keys() - {".gitattributes"} == {file.name for file in folder.iterdir()}
    report = hubquant.plan(tiny(num_hidden_layers=1, hidden_size=64, intermediate_size=64, tied=True), recipe=folder)
    assert report.modules == read_json(folder / "hubquant.json")["plan"]["modules"]
    assert report.method == "imatrix"


@pytest.fixture
def calibrated():
    return shutil.copytree(RELEASED / "calibrated", Path("stored"))


def test_a_calibrated_folder_verifies_against_its_source_and_against_no_other(calibrated, cli):
    assert hubquant.verify(calibrated, source=RELEASED / "tiny").compared == 11
    other = shutil.copytree(RELEASED / "tiny", Path("tiny"))
    rewrite(other, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].mul_(1.03))
    cli("verify", calibrated, "--source", other).refused("was made from", status=1)


def test_evaluating_it_again_gives_its_figures_and_loses_no_card(calibrated):
    card, old = (calibrated / "README.md").read_text(), read_json(calibrated / "hubquant.json")["measurements"]
    # As a file, the bundled text is read in consecutive windows, as that release read it.
    text = Path(hubquant.__file__).parent / "sources" / "corpus" / "evaluation.jsonl"
    result = hubquant.evaluate(calibrated, source=RELEASED / "tiny", text=text, samples=16)
    assert result.kl == pytest.approx(old["evaluation"]["kl"], rel=1e-3)
    assert (calibrated / "README.old.md").read_text() == card
    shorter = hubquant.evaluate(calibrated, source=RELEASED / "tiny", samples=2)
    assert f"{shorter.kl:.4f} ±" in (calibrated / "README.md").read_text()
    assert shorter.notes == []


def test_converting_over_it_keeps_it(calibrated):
    hubquant.convert(RELEASED / "tiny", output=calibrated)
    assert weight_files("stored.old") == weight_files(RELEASED / "calibrated")
    assert hubquant.verify("stored.old").tensors > 0


def test_a_mirrors_copy_is_up_to_date_and_can_be_refreshed(hub):
    hub.add_repo("org/tiny", RELEASED / "tiny")
    hub.add_repo("me/tiny-3bit-mlx", RELEASED / "mirrored")
    assert hubquant.mirror(RELEASED / "mirror.toml").counts == {"up-to-date": 1}
    hub.add_repo("org/tiny", hub.files("org/tiny") | {"NOTICE": b"New."})
    (result,) = hubquant.mirror(RELEASED / "mirror.toml").results
    assert (result.status, result.reason) == ("refreshed", "The source changed NOTICE.")
    assert hub.files(result.repo)["model.safetensors"] == (RELEASED / "mirrored/model.safetensors").read_bytes()


def test_a_copy_of_a_hub_source_says_that_it_has_no_hashes_of_it():
    assert "no hashes of its source" in hubquant.verify(RELEASED / "mirrored", source=RELEASED / "tiny").notes[-1]
