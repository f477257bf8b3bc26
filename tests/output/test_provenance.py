"""A copy is called current exactly as long as all that it was made from is unchanged."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st

import hubquant
from hubquant.checkpoints.folder import FileHasher, Folder
from support.faults import count_shards
from support.outputs import edit_json, edit_shard, read_json, span, weight_files

QUICK = {"samples": 2, "seq_len": 32}
CALIBRATED = {"method": "imatrix", **QUICK}
RELAYED = {"push": True, "max_disk": "1GB"}
REPO, GGUF = "me/tiny-4bit-mlx", "me/tiny-GGUF"
CARD = "---\nlicense: mit\n---\nA modle.\n"


@pytest.fixture
def source(hub, tiny):
    (folder := tiny()).joinpath("README.md").write_text(CARD)
    hub.add_repo("org/tiny", folder)
    return folder


def change_rows(source):
    """In place, in a row that no sample reads, and with the file's time set back as `cp -p` would."""
    shard = source / "model.safetensors"
    before = shard.stat()

    def flip_sign(header, data):
        data[span(header, "model.embed_tokens.weight").stop - 301] ^= 0x80

    edit_shard(shard, flip_sign)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


def change_end_token(source):
    edit_json(source / "config.json", lambda config: config.update(eos_token_id=256))


def reused(source, **options):
    ladder = hubquant.convert(source, **{"preset": ["4bit"], **options})
    assert ladder.ok
    return [each.reused for each in ladder.conversions]


def published_weights(hub):
    return {file: data for file, data in hub.files(REPO).items() if file.endswith(".safetensors")}


@pytest.mark.parametrize("machine", ["the same", "another"])
def test_a_published_rung_follows_every_byte_of_a_local_source(hub, source, monkeypatch, machine):
    assert reused(source, **RELAYED) == [False]
    if machine == "another":
        monkeypatch.setenv("HUBQUANT_CACHE", str(Path("cache").resolve()))
        source = shutil.copytree(source, Path("elsewhere/tiny"), copy_function=shutil.copyfile)
    assert reused(source, **RELAYED) == [True]
    change_rows(source)
    assert reused(source, **RELAYED) == [False]
    assert published_weights(hub) == weight_files(hubquant.convert(source, output="fresh").output)


def test_a_local_source_is_hashed_while_it_is_converted_and_not_read_for_that_again(tiny, monkeypatch):
    source, read, lengths = tiny(hidden_size=1024, intermediate_size=4096), Folder.read, []

    def counted(folder, file, offset, length):
        lengths.append(length if folder.path == source else 0)
        return read(folder, file, offset, length)

    monkeypatch.setattr(Folder, "read", counted)
    size = (source / "model.safetensors").stat().st_size
    assert reused(source) == [False]
    assert size <= sum(lengths) < 1.1 * size
    lengths.clear()
    assert reused(source) == [True]
    assert sum(lengths) < 0.02 * size


@given(st.integers(0, 400_000), st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), max_size=6), st.floats(0, 0.999))
def test_a_files_hash_does_not_depend_on_how_it_was_read_and_covers_every_byte(size, reads, changed):
    def hash_of(data, reads=()):
        hasher = FileHasher(size)
        for start, stop in (sorted(int(size * share) for share in read) for read in reads):
            hasher.add(start, data[start:stop])
        return hasher.finish(lambda offset, length: data[offset : offset + length])

    data = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    expected = hash_of(data)
    assert hash_of(data, reads) == expected
    if size:
        data[int(size * changed)] ^= 1
        assert hash_of(data, reads) != expected


@pytest.mark.slow
@pytest.mark.parametrize("format", ["mlx", "gguf"])
@pytest.mark.parametrize("is_tried_first", [True, False])
def test_a_mended_config_and_template_reach_the_hub(hub, source, format, is_tried_first):
    reused(source, format=format, push=True)
    change_end_token(source)
    edit_json(source / "tokenizer_config.json", lambda settings: settings.update(chat_template="Mended."))
    if is_tried_first:
        assert reused(source, format=format) == [True]
    else:
        shutil.rmtree(f"tiny-{'GGUF' if format == 'gguf' else '4bit-mlx'}")
    reused(source, format=format, push=True)
    fresh = hubquant.convert(source, format=format, preset="4bit", output="fresh").output
    files = hub.files(GGUF if format == "gguf" else REPO)
    assert {file.name for file in fresh.iterdir() if file.read_bytes() != files[file.name]} == {
        "README.md",
        "hubquant.json",
    }


@pytest.mark.slow
@pytest.mark.parametrize("delivery", [{}, {"push": True}, RELAYED], ids=["folder", "pushed", "relayed"])
def test_a_typo_in_the_sources_card_costs_nothing_and_a_new_licence_only_a_refresh(hub, source, delivery):
    options = {"format": "mlx,gguf", **CALIBRATED, **delivery}
    reused("org/tiny", **options)
    commits = [repo.head for name, repo in hub.repos.items() if name.startswith("me/")]
    hub.add_repo("org/tiny", hub.files("org/tiny") | {"README.md": CARD.replace("modle", "model").encode()})
    assert reused("org/tiny", **options) == [True, True]
    assert [repo.head for name, repo in hub.repos.items() if name.startswith("me/")] == commits

    hub.add_repo(
        "org/tiny", hub.files("org/tiny") | {"README.md": CARD.replace("mit", "cc0-1.0").encode(), "NOTICE": b"New."}
    )
    assert reused("org/tiny", **options) == [True, True]
    for name in ("tiny-4bit-mlx", "tiny-GGUF"):
        files = hub.files(f"me/{name}") if delivery else {file.name: file.read_bytes() for file in Path(name).iterdir()}
        assert (b"license: cc0-1.0" in files["README.md"], files["NOTICE"]) == (True, b"New.")


def test_a_stopped_run_goes_on_after_a_commit_that_left_the_weights_alone(hub, source, monkeypatch):
    made = count_shards(monkeypatch, room=3)
    with pytest.raises(OSError, match="No space"):
        hubquant.convert("org/tiny", shard_size="20kB", threads=1)
    finished = len(list(Path().rglob("*.receipt")))
    hub.add_repo("org/tiny", hub.files("org/tiny") | {"README.md": b"Rewritten."})
    made.clear()
    made.room = None
    shards = hubquant.convert("org/tiny", shard_size="20kB", threads=1).plan.artifacts[0].shards
    assert 0 < finished == len(shards) - len(made)


def test_a_rung_with_measured_widths_follows_its_recipes_content(source):
    for bits, expected in ((8, False), (8, True), (6, False)):
        Path("recipe.json").write_text(json.dumps({"modules": {"model.layers.0.mlp.up_proj": {"bits": bits}}}))
        assert reused(source, preset=["3.5bpw"], recipe="recipe.json", measure=True, **QUICK) == [expected]


def test_figures_do_not_outlast_a_config_that_computes_something_else(source):
    reused(source, eval=True, **QUICK)
    change_end_token(source)
    assert hubquant.convert(source, preset=["4bit"]).conversions[0].evaluation
    edit_json(source / "config.json", lambda config: config.update(rope_theta=777.0))
    (rung,) = hubquant.convert(source, preset=["4bit"]).conversions
    assert (rung.reused, rung.evaluation) == (True, None)
    assert hubquant.verify(rung.output, source=source).notes == []


@pytest.mark.parametrize(("preset", "stays"), [("nvfp4", True), ("nvfp4-w4a4", False)])
def test_activation_scales_do_not_outlast_a_config_that_computes_something_else(source, preset, stays):
    options = {"format": "compressed-tensors", "preset": [preset], "method": "auto", **QUICK}
    assert reused(source, **options) == [False]
    change_end_token(source)
    assert reused(source, **options) == [True]
    edit_json(source / "config.json", lambda config: config.update(rope_theta=777.0))
    assert reused(source, **options) == [stays]


def test_verify_says_that_the_source_has_changed_in_rows_that_it_does_not_sample(source):
    output = hubquant.convert(source).output
    change_rows(source)
    assert "have changed since" in hubquant.verify(output, source=source).notes[0]


def suggested(card):
    return card.partition("llama-cli -hf ")[2].split()[0].rpartition(":")[2]


@pytest.mark.parametrize("change", [change_end_token, change_rows])
def test_an_outdated_gguf_file_is_marked_and_stays_so_when_it_is_evaluated_or_pushed_again(hub, source, change):
    card = Path("tiny-GGUF/README.md")
    hubquant.convert(source, format="gguf", push=True)
    shutil.copytree("tiny-GGUF", "earlier")
    change(source)
    hubquant.convert(source, format="gguf", preset="Q8_0")
    hubquant.evaluate("tiny-GGUF/tiny-Q4_K_M.gguf", source=source, **QUICK)
    hubquant.push("tiny-GGUF/tiny-Q8_0.gguf")
    hubquant.push("earlier")
    for text in (card.read_text(), hub.files(GGUF)["README.md"].decode()):
        assert "| Q4_K_M (outdated) |" in text
        assert suggested(text) == "Q8_0"
    assert "The source has changed since these presets were made: Q4_K_M" in hubquant.verify("tiny-GGUF").notes[-1]


def test_the_table_of_sizes_leaves_out_an_outdated_file(source):
    reused(source, preset="4bit,6bit", format="mlx,gguf")
    change_end_token(source)
    reused(source, format="mlx,gguf")
    assert Path("tiny-4bit-mlx/README.md").read_text().count("](../tiny-GGUF)") == 1


def test_a_file_is_current_again_once_its_source_is_changed_back(source):
    config = (source / "config.json").read_bytes()
    reused(source, format="gguf")
    change_end_token(source)
    reused(source, format="gguf", preset=["6bit"])
    (source / "config.json").write_bytes(config)
    assert reused(source, format="gguf") == [True]
    assert suggested(Path("tiny-GGUF/README.md").read_text()) == "4bit"
    assert "| 6bit (outdated) |" in Path("tiny-GGUF/README.md").read_text()


def test_a_file_on_the_hub_with_our_name_and_size_is_not_taken_for_ours(hub, source, cli):
    def patch():
        files = hub.files(GGUF)
        hub.add_repo(GGUF, files | {"tiny-4bit.gguf": files["tiny-4bit.gguf"][:-4] + b"mine"})

    reused(source, format="gguf", **RELAYED)
    patch()
    assert reused(source, format="gguf", **RELAYED) == [False]
    (tag,) = hub.repos[GGUF].tags
    assert hub.files(GGUF, tag)["tiny-4bit.gguf"].endswith(b"mine")
    patch()
    reused(source, format="gguf", preset=["6bit"], **RELAYED)
    assert json.loads(hub.files(GGUF)["hubquant.json"])["other_files"].keys() == {"tiny-4bit.gguf"}


def test_a_mirror_leaves_a_patched_file_of_the_same_size(hub, source):
    Path("mirror.toml").write_text('namespace = "me"\n[[model]]\nsource = "org/tiny"\nformat = "gguf"')
    hubquant.mirror("mirror.toml")
    patched = hub.files(GGUF)["tiny-Q4_K_M.gguf"][:-4] + b"mine"
    hub.add_repo(GGUF, hub.files(GGUF) | {"tiny-Q4_K_M.gguf": patched})
    assert "is left alone" in hubquant.mirror("mirror.toml").results[0].reason
    assert hub.files(GGUF)["tiny-Q4_K_M.gguf"] == patched


def test_a_manifest_of_a_later_release_is_never_written_over(source, cli):
    output = hubquant.convert(source).output
    edit_json(output / "hubquant.json", lambda manifest: manifest.update(format_version=99))
    cli("convert", source, "--force").refused("Update hubquant")
    assert read_json(output / "hubquant.json")["format_version"] == 99


def test_pushing_an_older_folder_does_not_put_back_an_older_licence(hub, source):
    hubquant.convert("org/tiny", format="gguf", preset="Q8_0", output="older")
    hub.add_repo(
        "org/tiny", hub.files("org/tiny") | {"README.md": CARD.replace("mit", "cc0-1.0").encode(), "LICENSE": b"New."}
    )
    hubquant.convert("org/tiny", format="gguf", preset="Q4_0", output="newer", push=True)
    hubquant.push("older")
    files = hub.files(GGUF)
    assert (files["LICENSE"], b"license: cc0-1.0" in files["README.md"]) == (b"New.", True)
    assert b"(tiny-Q8_0.gguf)" in files["README.md"]


@pytest.mark.parametrize("format", ["mlx", "gguf"])
def test_an_older_folder_replaces_a_copy_of_the_sources_newer_weights_only_with_force(hub, source, cli, format):
    hubquant.convert("org/tiny", format=format, output="older")
    change_rows(source)
    hub.add_repo("org/tiny", source)
    hubquant.convert("org/tiny", format=format, output="newer", push=True)
    cli("push", "older").refused("a newer version of org/tiny", "--force")
    assert cli("push", "older", "--force").status == 0
    assert cli("push", "newer").status == 0


def test_a_preset_that_inherited_its_licence_needs_no_refresh(source, cli):
    hubquant.convert(source, format="gguf", license="cc0-1.0")
    hubquant.convert(source, format="gguf", preset="Q8_0")
    assert "Refreshing" not in cli("convert", source, "--format", "gguf", "--preset", "Q8_0,").err


def test_a_shared_file_that_another_preset_brought_follows_the_source(hub, source):
    reused(source, format="gguf")
    (source / "NOTICE").write_text("For a while.")
    reused(source, format="gguf", preset=["6bit"])
    (source / "NOTICE").unlink()
    assert reused(source, format="gguf") == [True]
    assert not Path("tiny-GGUF/NOTICE").exists()


def test_a_snapshot_in_the_hub_cache_goes_by_its_weights_and_not_by_its_commit(hub, source):
    snapshot = Path(snapshot_download("org/tiny"))
    assert reused("org/tiny") + reused(snapshot) == [False, True]
    change_rows(source)
    (snapshot / "model.safetensors").unlink()
    shutil.copy(source / "model.safetensors", snapshot)
    assert reused(snapshot) == [False]
