"""The vision projector, which all presets of a GGUF folder or repo share."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import pytest

import hubquant
from hubquant.errors import InputError, VerificationError
from support.faults import run_until_killed
from support.hub_cards import card_errors
from support.tiny import rewrite, write_tiny

REPO, FOLDER, MMPROJ = "me/model-GGUF", Path("model-GGUF"), "mmproj-BF16.gguf"
Q4, Q8 = "model-Q4_K_M.gguf", "model-Q8_0.gguf"


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """A release, and the same release with a retrained tower."""
    folder = write_tiny(tmp_path_factory.mktemp("source"), "gemma3")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    first = {file.name: file.read_bytes() for file in folder.iterdir()}
    rewrite(folder, lambda tensors: [tensor.neg_() for name, tensor in tensors.items() if "fc1.bias" in name])
    return first, {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(autouse=True)
def _source(hub, versions):
    hub.add_repo("org/model", versions[0])


def convert(preset, **options):
    return hubquant.convert("org/model", format="gguf", preset=preset, **options)


def mirror(presets='["Q4_K_M", "Q8_0"]'):
    shutil.rmtree(os.environ["HF_HUB_CACHE"], ignore_errors=True)
    Path("mirror.toml").write_text(
        f'namespace = "me"\n[[model]]\nsource = "org/model"\nformat = "gguf"\npresets = {presets}'
    )
    return [result.status for result in hubquant.mirror("mirror.toml").results]


def ggufs(folder=FOLDER):
    return {file.name for file in folder.rglob("*.gguf")}


def download(hub):
    shutil.rmtree(folder := Path("download"), ignore_errors=True)
    folder.mkdir()
    for name, data in hub.files(REPO).items():
        (folder / name).write_bytes(data)
    return folder


def assert_sound(folder, *files):
    """The folder has just these GGUF files, all made by hubquant and equal to the source, and its card names them."""
    card = (folder / "README.md").read_text()
    assert ggufs(folder) == {*files}
    assert hubquant.verify(folder, source="org/model").notes == []
    assert (f"]({MMPROJ})" in card) == (MMPROJ in files)
    assert "not made by hubquant" not in card


def test_presets_share_one_projector_which_stays_while_any_has_the_tower():
    first = convert("Q8_0")
    assert first.plan.weight_bytes == sum(file.stat().st_size for file in FOLDER.glob("*.gguf"))
    assert first.plan.run_memory.weight_bytes == first.plan.weight_bytes
    written = (FOLDER / MMPROJ).stat()
    convert("Q4_K_M,F16")
    assert_sound(FOLDER, Q4, Q8, "model-F16.gguf", MMPROJ)
    convert("Q8_0,F16", drop=["vision"])
    assert (FOLDER / MMPROJ).stat().st_ino == written.st_ino
    assert "reads only text" not in (FOLDER / "README.md").read_text()
    convert("Q4_K_M", drop=["vision"])
    assert_sound(FOLDER, Q4, Q8, "model-F16.gguf")


def test_a_new_version_of_the_source_replaces_the_projector(hub, versions):
    convert("Q8_0")
    before = (FOLDER / MMPROJ).read_bytes()
    hub.add_repo("org/model", versions[1])
    convert("Q4_K_M")
    assert (FOLDER / MMPROJ).read_bytes() != before
    assert ggufs() == {Q4, Q8, MMPROJ}
    assert hubquant.verify(FOLDER / Q4, source="org/model").compared


def test_verify_checks_the_projector_if_it_was_downloaded():
    convert("Q8_0")
    data = (FOLDER / MMPROJ).read_bytes()
    for damaged in (data[:-40] + bytes(40), data[:-64], data.replace(b"gemma3", b"gemma4", 1)):
        (FOLDER / MMPROJ).write_bytes(damaged)
        with pytest.raises(VerificationError, match=MMPROJ):
            hubquant.verify(FOLDER)
    with pytest.raises(InputError, match="no model by itself"):
        hubquant.verify(FOLDER / MMPROJ)
    (FOLDER / MMPROJ).unlink()
    assert any(MMPROJ in note for note in hubquant.verify(FOLDER).notes)


def test_a_ladder_writes_only_a_lost_projector_again():
    convert("Q4_K_M,Q8_0")
    assert all(result.reused for result in convert("Q4_K_M,Q8_0").conversions)
    before = (FOLDER / MMPROJ).read_bytes()
    (FOLDER / MMPROJ).unlink()
    assert all(result.reused for result in convert("Q4_K_M,Q8_0").conversions)
    assert (FOLDER / MMPROJ).read_bytes() == before
    assert_sound(FOLDER, Q4, Q8, MMPROJ)


@pytest.mark.parametrize("changed", ["tower", "processor"])
def test_a_source_that_changes_back_gets_its_own_projector_back(hub, versions, changed):
    convert("Q8_0", push=True, output="first")
    before, processor = hub.files(REPO)[MMPROJ], {"preprocessor_config.json": b'{"image_mean": 0.1}'}
    hub.add_repo("org/model", versions[1] if changed == "tower" else versions[0] | processor)
    convert("Q4_K_M", push=True, output="second")
    assert hub.files(REPO)[MMPROJ] != before
    hub.add_repo("org/model", versions[0])
    assert convert("Q8_0,", push=True, output="third").conversions[0].reused
    assert hub.files(REPO)[MMPROJ] == before


def test_another_tools_projector_is_set_aside_and_never_deleted():
    convert("Q8_0", drop=["vision"])
    (FOLDER / MMPROJ).write_bytes(b"theirs")
    convert("Q4_K_M")
    assert (FOLDER / "replaced" / MMPROJ).read_bytes() == b"theirs"
    assert hubquant.verify(FOLDER).tensors


def test_another_format_takes_the_projector_away_with_the_presets():
    convert("Q8_0")
    hubquant.convert("org/model", output=FOLDER, force=True)
    assert ggufs() == set()


def test_fit_leaves_room_for_the_projector():
    roomy = hubquant.plan("org/model", format="gguf", preset="5bit", context=16).run_memory.total_bytes
    assert hubquant.plan("org/model", format="gguf", fit=str(roomy), context=16).run_memory.total_bytes <= roomy
    with pytest.raises(InputError, match="--drop vision"):
        hubquant.plan("org/model", format="gguf", fit="300kB", context=16)


@pytest.mark.parametrize("options", [{}, {"max_disk": "10MB", "stream": True}], ids=["from a folder", "relayed"])
def test_pushes_from_two_machines_share_one_projector(hub, options):
    convert("Q8_0", push=True, output="here", **options)
    convert("Q4_K_M", push=True, output="there", **options)
    assert_sound(download(hub), Q4, Q8, MMPROJ)
    assert card_errors(hub.files(REPO)["README.md"].decode()) == []
    assert all(each.reused for each in convert("Q4_K_M,Q8_0", push=True, output="elsewhere", **options).conversions)
    assert_sound(download(hub), Q4, Q8, MMPROJ)


def test_pushing_one_file_brings_the_projector_and_an_older_folder_does_not_replace_it(hub, versions):
    convert("Q4_K_M,Q8_0")
    hubquant.push(FOLDER / Q8)
    assert_sound(download(hub), Q8, MMPROJ)
    hub.add_repo("org/model", versions[1])
    newer = (convert("Q8_0", push=True, output="newer").output / MMPROJ).read_bytes()
    hubquant.push(FOLDER / Q4)
    assert Q4 in hub.files(REPO)
    assert hub.files(REPO)[MMPROJ] == newer


def test_a_mirror_keeps_the_projector_current(hub, versions):
    assert mirror() == ["converted"] * 2
    assert mirror() == ["up-to-date"] * 2
    hub.add_repo("org/model", versions[0] | {"LICENSE": b"New terms."})
    assert mirror() == ["refreshed"] * 2
    before = hub.files(REPO)[MMPROJ]
    hub.add_repo(REPO, {name: data for name, data in hub.files(REPO).items() if name != MMPROJ})
    assert mirror() == ["refreshed"] * 2
    assert hub.files(REPO)[MMPROJ] == before
    hub.add_repo("org/model", versions[1])
    assert mirror() == ["converted"] * 2
    assert hub.files(REPO)[MMPROJ] != before
    assert_sound(download(hub), Q4, Q8, MMPROJ)
    hub.add_repo(REPO, hub.files(REPO) | {MMPROJ: b"the owner's"})
    mirror()
    assert mirror() == ["up-to-date"] * 2
    assert hub.files(REPO)[MMPROJ] == b"the owner's"


def test_a_new_image_processor_reaches_the_projectors_header(hub, versions):
    mirror('["Q8_0"]')
    before = hub.files(REPO)[MMPROJ]
    hub.add_repo("org/model", versions[0] | {"preprocessor_config.json": json.dumps({"image_mean": 0.1}).encode()})
    mirror('["Q8_0"]')
    assert hub.files(REPO)[MMPROJ] != before
    assert_sound(download(hub), Q8, MMPROJ)


def test_a_mirrors_copy_from_before_projectors_stays_current_beside_its_owners_file(hub, versions, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("hubquant.model.binding.GgufBinding.companion_parts", ())
        mirror('["Q8_0"]')
    assert mirror('["Q8_0"]') == ["up-to-date"]
    hub.add_repo("org/model", versions[0] | {"LICENSE": b"New terms."})
    assert mirror('["Q8_0"]') == ["refreshed"]
    assert mirror('["Q8_0"]') == ["up-to-date"]
    assert_sound(download(hub), Q8)
    hub.add_repo(REPO, hub.files(REPO) | {MMPROJ: b"theirs"})
    assert sorted(mirror()) == ["converted", "up-to-date"]
    assert mirror() == ["up-to-date"] * 2
    assert hub.files(REPO)[MMPROJ] == b"theirs"


@pytest.mark.slow
def test_a_run_that_is_killed_while_it_replaces_the_projector_is_finished_by_the_next(versions):
    source = write_tiny("model", "gemma3")
    hubquant.convert(source, preset="Q8_0", output="before")
    (source / "model.safetensors").write_bytes(versions[1]["model.safetensors"])
    options = {"preset": "Q4_K_M", "output": FOLDER, "method": "rtn", "threads": 1}
    for step in count(0, 2):
        shutil.rmtree(FOLDER, ignore_errors=True)
        shutil.copytree("before", FOLDER)
        was_killed = run_until_killed("convert", [source], options, step, FOLDER.name)
        hubquant.convert(source, **options)
        assert ggufs() == {Q4, Q8, MMPROJ}
        assert hubquant.verify(FOLDER / Q4, source=source).compared
        if not was_killed:
            break
    assert step > 4
