"""A new conversion destroys no work: not a calibration, an evaluation, an edit or the source."""

import json
import shutil
from itertools import count
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

import hubquant
from support.faults import run_until_killed
from support.outputs import edit_shard, read_json

REPO = "me/tiny-3bit-mlx"
PLAIN = ("--preset", "3bit")
CALIBRATED = (*PLAIN, "--method", "imatrix", "--samples", 2, "--seq-len", 32)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("first", [CALIBRATED, (*PLAIN, "--eval")])
def test_a_calibrated_or_evaluated_folder_is_kept_beside_the_new_one(tiny, cli, first):
    source = tiny("qwen3_5", max_position_embeddings=64)
    assert cli("convert", source, *first, "-o", "out").status == 0
    Path("out/chat_template.jinja").write_text("Mine.")
    before = contents("out")
    Path("out/notes.txt").write_text("Not a part of the model.")

    outcome = cli("convert", source, *PLAIN, "-o", "out")
    assert "moves to out.old" in outcome.err.partition("Quantizing")[0]
    assert "kept as out.old" in outcome.err
    assert contents("out.old") == before
    fresh = contents(hubquant.convert(source, preset="3bit").output)
    assert contents("out") == fresh | {"notes.txt": b"Not a part of the model."}


def test_each_costly_folder_gets_a_name_of_its_own_and_a_repeated_one_none(tiny, cli):
    source = tiny()
    for flags in (CALIBRATED, CALIBRATED, (*CALIBRATED, "--group-size", 32), PLAIN, PLAIN):
        assert cli("convert", source, *flags, "-o", "out").status == 0
    assert sorted(path.name for path in Path().glob("out*")) == ["out", "out.old", "out.old1"]
    assert read_json("out.old1/hubquant.json")["settings"]["group_size"] == 32


def test_replacing_a_plain_conversion_of_other_settings_is_said(tiny, cli):
    source = tiny()
    cli("convert", source, "--group-size", 32)
    assert "other settings (group_size)" in cli("convert", source).err
    assert "warning" not in cli("convert", source).err


@pytest.mark.parametrize("method", ["rtn", "auto"])
def test_a_quick_run_leaves_a_stopped_calibration_for_its_own_command(tiny, cli, monkeypatch, method):
    source, calibrated = tiny(), (*PLAIN, "--method", "gptq", "--samples", 2, "--seq-len", 32)
    with monkeypatch.context() as patch:
        patch.setattr("hubquant.pipeline.execute._verify", lambda *_: 1 / 0)
        assert cli("convert", source, *calibrated).status == 1
    assert "stopped calibration" in cli("convert", source, *PLAIN, "--method", method).err
    assert "Resuming" in cli("convert", source, *calibrated).err
    assert list(Path("tiny-3bit-mlx").glob(".*")) == []


def test_a_rerun_keeps_every_file_that_is_not_as_it_was_written(tiny, cli):
    source = tiny("qwen3_5")
    (source / "generation_config.json").unlink()
    output = hubquant.convert(source, output="out").output
    clean = contents(output)
    card = clean["README.md"].replace(b"quantized", b"quantised")
    (output / "README.md").write_bytes(card)
    (output / "chat_template.jinja").write_bytes(clean["chat_template.jinja"].swapcase())
    (output / "generation_config.json").write_text("{}")
    (output / "config.json").write_text("{")
    edit_shard(output / "model.safetensors", lambda _, data: data.reverse())
    edited = ["chat_template.jinja", "config.json", "generation_config.json", "model.safetensors"]
    aside = {f"replaced/{name}": (output / name).read_bytes() for name in edited} | {"README.old.md": card}

    outcome = cli("convert", source, "-o", output)
    assert all(name in outcome.err for name in (*edited, "README.old.md"))
    assert contents(output) == clean | aside
    assert "warning" not in cli("convert", source, "-o", output).err
    assert contents(output) == clean | aside


def test_a_run_that_was_killed_while_it_moved_its_files_leaves_nothing_aside(tiny, monkeypatch):
    source, move = tiny(), Path.replace
    hubquant.convert(source, output="out", shard_size="50kB")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda old, new: 1 / 0 if new.name == "config.json" else move(old, new))
        hubquant.convert(source, output="out", preset="8bit")
    assert not Path("out/hubquant.json").exists()
    hubquant.convert(source, output="out", preset="2bit")
    assert contents("out") == contents(hubquant.convert(source, preset="2bit").output)


def test_an_edit_that_keeps_the_cards_length_survives_an_evaluation(tiny):
    source = tiny()
    card = hubquant.convert(source).output / "README.md"
    card.write_text(edited := card.read_text().replace("quantized", "quantised"))
    assert "was edited" in hubquant.evaluate(card.parent, source=source, samples=2, seq_len=16).notes[0]
    assert card.read_text() == edited


@pytest.mark.parametrize("output", ["real", "between"])
def test_the_files_that_a_source_links_to_are_never_overwritten(tiny, cli, output):
    real = tiny(name="real")
    for name, target in (("between", "real"), ("view", "between")):
        Path(name).mkdir()
        for file in real.iterdir():
            Path(name, file.name).symlink_to(Path("..", target, file.name))
    before = contents("view")
    cli("convert", "view", "-o", output, "--force").refused("the source itself")
    assert contents("view") == before


def test_the_cached_copy_of_a_hub_source_is_never_overwritten(hub, tiny, cli):
    hub.add_repo("org/model", tiny())
    cli("convert", "org/model", "-o", snapshot_download("org/model"), "--force").refused("the source itself")


@pytest.mark.parametrize("first", [CALIBRATED, (*PLAIN, "--group-size", 32)])
@pytest.mark.parametrize("relayed", [(), ("--max-disk", "9MB")])
def test_on_the_hub_a_warning_comes_before_the_work_and_the_replaced_commit_gets_a_tag(hub, tiny, cli, first, relayed):
    source = tiny()
    cli("convert", source, *first, "--push")
    old = hub.repos[REPO].head
    outcome = cli(
        "convert", source, *PLAIN, "--push", "-o", "elsewhere", *relayed, *["--force"] * (first == CALIBRATED)
    )
    assert f"warning: {REPO} holds" in outcome.err.partition("Quantizing")[0]
    assert hub.repos[REPO].tags == {f"replaced-{old[:7]}": old}
    assert f"tag replaced-{old[:7]}" in outcome.err
    assert json.loads(hub.files(REPO)["hubquant.json"])["settings"]["method"] == "rtn"


def test_a_costly_model_in_a_mounted_folder_is_kept_inside_it(tiny, cli, monkeypatch):
    source = tiny()
    cli("convert", source, *CALIBRATED, "-o", "out")
    before = contents("out")
    monkeypatch.setattr(Path, "is_mount", lambda _: True)
    assert cli("convert", source, *PLAIN, "-o", "out").status == 0
    assert contents("out/replaced.old") == before


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--max-disk", "9MB"), ("--preset", "3bit,"), ("--format", "gguf")])
def test_a_plain_push_replaces_a_calibrated_copy_only_with_force(hub, tiny, cli, flags):
    source = tiny()
    (repo,) = (
        each.repo
        for each in hubquant.convert(
            source,
            preset="3bit",
            format="gguf" if "gguf" in flags else "mlx",
            method="imatrix",
            samples=2,
            seq_len=32,
            push=True,
        ).published
    )
    before = hub.files(repo)
    outcome = cli("convert", source, *PLAIN, "--push", "-o", "elsewhere", *flags)
    outcome.refused("calibrated with imatrix", "--force")
    assert "Quantizing" not in outcome.err
    plain = hubquant.convert(source, preset="3bit", format="gguf" if "gguf" in flags else "mlx", output="plain").output
    cli("push", plain).refused("calibrated with imatrix", "--force")
    assert hub.files(repo) == before
    assert cli("push", plain, "--force").status == 0


def test_another_format_needs_force_to_take_a_gguf_repo(hub, tiny, cli):
    hubquant.convert(source := tiny(), format="gguf", push=True)
    cli("convert", source, "--push", "--repo", "me/tiny-GGUF").refused("holds something else", "--force")


def killed_at_each_step(source, **options):
    """Converts into a copy of the folder `start`, killed one step later each time. Yields after each kill."""
    options = {"output": "out", "threads": 1, "method": "rtn", **options}
    for step in count():
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("start", "out")
        if not run_until_killed("convert", [source], options, step, "out"):
            assert step > 5
            return
        yield


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["Q8_0", "Q5_0"], ids=["added", "replaced"])
def test_no_kill_makes_a_gguf_folder_forget_its_other_presets(tiny, preset):
    source = tiny()
    for each in ("Q4_0", "Q5_0"):
        hubquant.convert(source, format="gguf", preset=each, output="start", license="mit")
    options = {"format": "gguf", "preset": preset, "set": ["*.ffn_up=8"]}
    expected = contents(hubquant.convert(source, output=shutil.copytree("start", "expected"), **options).output)
    for _ in killed_at_each_step(source, **options):
        assert hubquant.verify("out").tensors
        hubquant.convert(source, output="out", **options)
        assert contents("out") == expected


@pytest.mark.slow
def test_after_no_kill_does_another_model_take_the_folder_or_an_edit_get_lost(tiny, cli):
    source, other = tiny(), tiny(name="other", seed=1)
    hubquant.convert(source, output="start", preset="8bit")
    for _ in killed_at_each_step(source):
        Path("out/tokenizer_config.json").write_text('{"edited": true}')
        cli("convert", other, "-o", "out").refused("holds something else")
        hubquant.convert(source, output="out", preset="3bit")
        assert contents("out") == contents(hubquant.convert(source, preset="3bit").output) | {
            "replaced/tokenizer_config.json": b'{"edited": true}'
        }


def test_a_download_of_a_mirrors_copy_has_none_of_the_mirrors_rights(hub, tiny, cli):
    hub.add_repo("org/tiny", tiny())
    config = 'namespace = "me"\n[[model]]\nsource = "org/tiny"\npresets = ["3bit"]\nallow = ["unlicensed"]\n'
    Path("mirror.toml").write_text(config)
    hubquant.mirror("mirror.toml")
    download = shutil.copytree(snapshot_download(REPO), "download")
    Path("mirror.toml").write_text(config + 'method = "imatrix"\nsamples = 2\nseq_len = 32')
    assert hubquant.mirror("mirror.toml").counts == {"converted": 1}
    cli("push", download).refused("calibrated with imatrix", "--force")


def test_a_calibrated_model_whose_weights_are_a_relative_link_is_kept_too(tiny, cli):
    cli("convert", source := tiny(), *CALIBRATED, "-o", "out")
    weights = Path("out/model.safetensors").rename("elsewhere.safetensors").read_bytes()
    Path("out/model.safetensors").symlink_to("../elsewhere.safetensors")
    assert cli("convert", source, *PLAIN, "-o", "out").status == 0
    assert Path("out.old/model.safetensors").read_bytes() == weights
