"""A folder that a release wrote must open, whole, in every later one. Never make these folders again."""

import json
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from xxhash import xxh3_64_hexdigest

import hubquant
from hubquant.records.manifest import FORMAT_VERSION, parse_manifest
from support.outputs import edit_json, read_json, weight_files
from support.paths import RELEASED
from support.tiny import rewrite

pytestmark = pytest.mark.defaults  # Whoever upgrades gets the new defaults, with unchanged commands and configs.

CALIBRATED = {"method": "imatrix", "samples": 2, "seq_len": 32}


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
    text = Path(hubquant.__file__).parent / "checkpoints" / "corpus" / "evaluation.jsonl"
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


def stored(name):
    """A copy of a released folder, written after its source as the release's was."""
    return shutil.copytree(RELEASED / name, Path(name), copy_function=shutil.copyfile)


def cards_in(folder):
    return {card: card.read_bytes() for card in Path(folder).glob("*/README.md")}


@pytest.mark.parametrize("name", ["ladder/tiny-3bit-mlx", "ladder/tiny-4bit-mlx", "gguf", "compressed-tensors"])
def test_each_kind_of_folder_verifies_is_evaluated_and_is_published_whole(hub, name):
    folder = stored(name)
    assert hubquant.verify(folder, source=RELEASED / "tiny").compared
    (published,) = {each.repo for each in hubquant.push(folder)}
    own = {file.name for file in folder.glob("[!.]*")} - {"sizes.svg", "tiny-other.gguf"}
    assert hub.files(published).keys() - {".gitattributes"} == own
    assert hubquant.evaluate(folder, source=RELEASED / "tiny", samples=3, seq_len=32).kl > 0
    assert hubquant.verify(folder).tensors


def test_no_field_of_format_1_is_dropped_when_a_manifest_is_written_again():
    moved = {"format_version", "source_rows", "source_config", "source_config_file", "source_tokenizer", "mirror"}

    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new.get(key), value) for key, value in old.items() if key not in moved and value)
        if isinstance(old, list):
            return all(holds(*pair) for pair in zip(new, old, strict=True))
        return new == old

    files = sorted(RELEASED.rglob("hubquant.json"))
    assert len(files) > 12
    for file in files:
        manifest = parse_manifest(file.read_bytes(), str(file))
        assert holds(json.loads(manifest.to_bytes()), read_json(file)), file
        assert parse_manifest(manifest.to_bytes(), "") == manifest


def test_a_ladder_keeps_its_rungs_and_their_edited_cards_and_gets_a_new_one():
    before = cards_in(stored("ladder"))
    ladder = hubquant.convert(RELEASED / "tiny", preset="3bit,4bit,8bit", output="ladder", eval=True, **CALIBRATED)
    assert [each.reused for each in ladder.conversions] == [True, True, False]
    with_marks, without = (Path(f"ladder/tiny-{preset}-mlx/README.md") for preset in ("3bit", "4bit"))
    assert with_marks.read_text().endswith("A remark of the publisher's.\n")
    assert "[8bit](../tiny-8bit-mlx)" in with_marks.read_text()
    assert without.read_bytes() == before[without]


def test_a_table_of_sizes_is_not_written_again_for_its_wording_alone():
    before = cards_in(stored("ladder"))
    hubquant.convert(RELEASED / "tiny", preset="3bit,4bit", output="ladder")
    assert cards_in("ladder") == before
    hubquant.evaluate("ladder/tiny-4bit-mlx", source=RELEASED / "tiny", samples=3, seq_len=32)
    hubquant.convert(RELEASED / "tiny", preset="3bit,4bit", output="ladder")
    assert "†" in Path("ladder/tiny-3bit-mlx/README.md").read_text()


def test_any_rung_satisfies_the_default_method(hub, without_the_model):
    stored("ladder")
    ladder = hubquant.convert(RELEASED / "tiny", preset="3bit,4bit", output="ladder")
    assert [(each.reused, each.plan.method) for each in ladder.conversions] == [(True, "imatrix")] * 2
    assert not list(Path("ladder").glob("*/README.old.md"))
    stored("gguf").rename("tiny-GGUF")
    ladder = hubquant.convert(RELEASED / "tiny", preset="Q4_0,Q8_0", format="gguf")
    assert [each.reused for each in ladder.conversions] == [True, True]


def test_a_published_rung_satisfies_the_defaults_and_keeps_its_card(hub, without_the_model):
    hub.add_repo("org/tiny", RELEASED / "tiny")
    commits = hub.repos["org/tiny"].commits
    commits[0] = replace(commits[0], sha=read_json(RELEASED / "pushed/hubquant.json")["source"]["commit"])
    hub.add_repo("me/tiny-5bit-mlx", RELEASED / "pushed")
    before = hub.files("me/tiny-5bit-mlx")
    assert hubquant.convert("org/tiny", preset="5bit,", push=True).conversions[0].reused
    assert hub.files("me/tiny-5bit-mlx") == before


@pytest.mark.parametrize(
    ("copy", "keys"),
    [
        ("tiny-4bit-mlx", 'calibration = "text.txt"\nsamples = 4'),  # These had no effect without a method.
        ("tiny-4bit-mlx", 'method = "rtn"\neval = false'),
        ("trained", 'presets = ["3.5bpw"]\nmeasure = true\ncalibration = "text.txt"\nsamples = 2\nseq_len = 32'),
    ],
)
def test_a_mirrors_config_that_names_no_method_converts_nothing_again(hub, without_the_model, copy, keys):
    source = read_json(RELEASED / f"mirror/repos/{copy}/hubquant.json")["source"]["repo"]
    hub.add_repo(source, RELEASED / "tiny")
    hub.add_repo("me/copy", RELEASED / "mirror/repos" / copy)
    shutil.copy(RELEASED / "mirror/text.txt", "text.txt")
    Path("mirror.toml").write_text(f'namespace = "me"\n[[model]]\nsource = "{source}"\nrepo = "copy"\n{keys}')
    assert hubquant.mirror("mirror.toml").results[0].status in ("up-to-date", "refreshed")
    hub.add_repo(source, hub.files(source) | {"NOTICE": b"New."})
    assert [hubquant.mirror("mirror.toml").counts for _ in range(2)] == [{"refreshed": 1}, {"up-to-date": 1}]


def test_a_rung_without_a_hash_of_its_source_is_made_again_if_the_source_is_newer():
    stored("ladder")
    os.utime(stored("tiny") / "model.safetensors", (time.time() + 60,) * 2)
    assert not hubquant.convert("tiny", preset="3bit,", output="ladder", **CALIBRATED).conversions[0].reused


@pytest.mark.parametrize("change", ["README.md", "model.safetensors"])
def test_a_published_rung_is_compared_with_the_commit_that_it_was_made_from(hub, change):
    hub.add_repo("org/tiny", RELEASED / "tiny")
    commits = hub.repos["org/tiny"].commits
    commits[0] = replace(commits[0], sha=read_json(RELEASED / "pushed/hubquant.json")["source"]["commit"])
    hub.add_repo("org/tiny", hub.files("org/tiny") | {change: hub.files("org/tiny")[change][:-2] + b"!!"})
    hub.add_repo("me/tiny-5bit-mlx", RELEASED / "pushed")
    (rung,) = hubquant.convert("org/tiny", preset="5bit,", push=True, **CALIBRATED).conversions
    assert rung.reused == (change == "README.md")


@pytest.mark.parametrize("change", ["README.md", "NOTICE"])
def test_a_refresh_states_the_split_but_does_not_call_a_releases_weights_tested_in_vllm(change):
    source, settings = stored("tiny"), read_json(RELEASED / "compressed-tensors/hubquant.json")["settings"]
    folder = stored("compressed-tensors")
    (source / change).write_text("---\nlicense: cc0-1.0\n---\n")
    assert hubquant.convert(source, output=folder, format=settings["format"], preset=settings["preset"]).reused
    card = (folder / "README.md").read_text()
    assert "| Should load in (by its source code; not run) | vLLM |" in card
    assert "| GPUs in vLLM |" in card


def test_a_gguf_folder_gets_a_preset_and_keeps_all_that_it_had():
    folder, old = stored("gguf"), read_json(RELEASED / "gguf/hubquant.json")
    hubquant.convert(RELEASED / "tiny", format="gguf", preset="Q5_0", output=folder)
    card, kl = (folder / "README.md").read_text(), old["siblings"][0]["measurements"]["evaluation"]["kl"]
    assert [
        words for words in ("- story", f"{kl:.4f} ±", "tiny-Q8_0.gguf", "tiny-other.gguf") if words not in card
    ] == []
    assert "outdated" not in card
    assert hubquant.verify(folder, source=RELEASED / "tiny").notes == []


def test_a_gguf_file_is_marked_when_its_sources_end_token_changes():
    folder, source = stored("gguf"), stored("tiny")
    edit_json(source / "config.json", lambda config: config.update(eos_token_id=256))
    hubquant.convert(source, format="gguf", preset="Q5_0", output=folder)
    assert (folder / "README.md").read_text().count("(outdated)") == 2


def test_a_mirror_converts_nothing_again_and_removes_the_training_data_that_it_had_published(hub):
    corpus, config = "tokenizer_train_corpus.json", RELEASED / "mirror/mirror.toml"
    for folder in (RELEASED / "mirror/repos").iterdir():
        hub.add_repo(f"me/{folder.name}", folder)
    hub.add_repo("org/tiny", RELEASED / "tiny")
    hub.add_repo("org/trained", hub.files("org/tiny") | {corpus: hub.files("me/trained")[corpus]})
    hub.add_repo("me/held-back", RELEASED / "mirror/held-back-branch")
    hub.repos["me/held-back"].branches["hubquant-partial"] = list(hub.repos["me/held-back"].commits)
    hub.add_repo("me/held-back", {})

    assert hubquant.mirror(config).counts == {"up-to-date": 5, "skipped": 1, "refreshed": 1}
    assert corpus not in hub.files("me/trained")
    hub.add_repo("org/tiny", hub.files("org/tiny") | {"NOTICE": b"New."})
    assert hubquant.mirror(config).counts == {"refreshed": 5, "skipped": 1, "up-to-date": 1}
    assert hubquant.mirror(config).counts == {"up-to-date": 6, "skipped": 1}
    assert [path for method, path, _ in hub.log if method == "PUT" and "/lfs/" in path] == []
    for folder in (RELEASED / "mirror/repos").iterdir():
        assert hubquant.verify(snapshot_download(f"me/{folder.name}")).tensors


def test_a_mirrors_copy_of_an_adapter_is_up_to_date(hub):
    hub.add_repo("org/tiny", RELEASED / "tiny")
    hub.add_repo("org/tuned", RELEASED / "adapter-mirror/adapter")
    hub.add_repo("me/tuned-4bit-mlx", RELEASED / "adapter-mirror/copy")
    assert hubquant.mirror(RELEASED / "adapter-mirror/mirror.toml").counts == {"up-to-date": 1}


def test_a_push_leaves_out_the_training_data_that_a_release_had_copied(hub, cli):
    outcome = cli("push", stored("mirror/repos/trained"), "--repo", "copy", "--private")
    assert "leaves out tokenizer_train_corpus.json" in outcome.err
    assert "tokenizer_train_corpus.json" not in hub.files("me/copy")
    assert hubquant.verify(snapshot_download("me/copy")).tensors


def test_a_mirror_removes_a_token_that_a_release_had_copied(hub):
    hub.add_repo("org/tiny", RELEASED / "tiny")
    copy, file = stored("mirrored"), "tokenizer_config.json"
    edit_json(copy / file, lambda settings: settings.update(token="hf_" + "a1B2" * 9))
    leaked = (copy / file).read_bytes()
    edit_json(copy / "hubquant.json", lambda each: each["file_checksums"].update({file: xxh3_64_hexdigest(leaked)}))
    hub.add_repo("me/tiny-3bit-mlx", copy)
    assert hubquant.mirror(RELEASED / "mirror.toml").counts == {"refreshed": 1}
    assert b"hf_a1B2" not in hub.files("me/tiny-3bit-mlx")[file]
